"""A small transformer that turns dates in words, such as "3 May 1987", into "1987-05-03"."""

import datetime
import random
import string
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

PAD, START, IGNORED, LONGEST = 0, 1, -100, 32
IDS = {letter: n for n, letter in enumerate(string.ascii_letters + string.digits + " ,-", 2)}
FORMS = ("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0:%Y}", "{0:%a %d %b %Y}", "{0:%Y, %B} {0.day}")


def pairs(days: list[int]) -> Iterator[dict[str, list[int]]]:
    """Made-up dates. One in five has an hour, so the targets differ in length too."""
    for day in days:
        date = datetime.date(1950, 1, 1) + datetime.timedelta(day)
        words, iso = FORMS[day % 4].format(date), date.isoformat()
        if day % 5 == 0:
            words, iso = f"{words} at {day % 24}h", f"{iso}T{day % 24:02}"
        yield {"source": [IDS[c] for c in words], "target": [IDS[c] for c in iso]}


def dates(train: int, test: int) -> dict[str, list[dict[str, list[int]]]]:
    days = random.Random(0).sample(range(36_500), train + test)
    return {"train": list(pairs(days[:train])), "test": list(pairs(days[train:]))}


class Translator(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(len(IDS) + 2, width, padding_idx=PAD)
        self.places = nn.Embedding(LONGEST, width)
        self.transformer = nn.Transformer(
            width, heads, depth, depth, 2 * width, 0.0, "gelu", batch_first=True
        )
        self.head = nn.Linear(width, len(IDS) + 2)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.letters(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> dict[str, torch.Tensor]:
        earlier = functional.pad(target[:, :-1].clamp(min=PAD), (1, 0), value=START)
        later = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        states = self.transformer(
            self.embed(source),
            self.embed(earlier),
            tgt_mask=later,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        logits = self.head(states)
        loss = functional.cross_entropy(logits.transpose(1, 2), target, ignore_index=IGNORED)
        return {"loss": loss, "logits": logits}


def exact(outputs: dict[str, torch.Tensor], target: torch.Tensor) -> torch.Tensor:
    """The share of dates with every character right, which greedy decoding would also give."""
    is_right = (outputs["logits"].argmax(-1) == target) | (target == IGNORED)
    return is_right.all(1).float().mean()
