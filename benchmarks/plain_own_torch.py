"""Train `segment` or `translate` in a plain PyTorch loop, and print its losses and its score."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

STUDIES = Path(__file__).resolve().parents[1] / "config" / "studies"
sys.path.insert(0, str(STUDIES))
import segment  # noqa: E402
import translate  # noqa: E402


def padded(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    fills = {"source": translate.PAD, "target": translate.IGNORED}
    return {
        name: pad_sequence([torch.tensor(each[name]) for each in examples], True, fill)
        for name, fill in fills.items()
    }


def segmented(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    logits = model(batch["image"])
    return segment.loss(logits, batch["mask"]), segment.dice(logits, batch["mask"])


def translated(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    outputs = model(**batch)
    return outputs["loss"], translate.exact(outputs, batch["target"])


def main(name: str, settings: dict[str, Any], orders: np.ndarray) -> None:
    """`orders` has the run's order of examples for each epoch."""
    splits, make, collate, step = {
        "segment": (segment.scenes, segment.UNet, None, segmented),
        "translate": (translate.dates, translate.Translator, padded, translated),
    }[name]
    data, size, losses = splits(**settings["data"]), settings["batch_size"], []
    torch.set_num_threads(1)
    torch.manual_seed(settings["seed"])
    model, steps = make(**settings["model"]), len(orders) * math.ceil(orders.shape[1] / size)
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda n: min(1, (n + 1) / settings["warmup"]) * (1 + math.cos(math.pi * n / steps)) / 2,
    )
    for order in orders.tolist():
        for batch in DataLoader(data["train"], size, sampler=order, collate_fn=collate):
            optimizer.zero_grad()
            (loss := step(model, batch)[0]).backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        batches = DataLoader(data["test"], size, collate_fn=collate)
        total = sum(step(model, b)[1].item() * len(next(iter(b.values()))) for b in batches)
    print(json.dumps({"losses": losses, "score": total / len(data["test"])}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), np.load(sys.argv[3]))
