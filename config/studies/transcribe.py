"""A bidirectional LSTM that reads rows of MNIST digits, column by column, and learns under CTC."""

import gzip
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

BLANK, HEIGHT, MOST_DIGITS = 10, 14, 4
COLUMNS = 2
"""The columns of pixels that make one step."""


def read(root: str, name: str, header: int) -> np.ndarray:
    """Read one of MNIST's four files from `root`, or else have Paddle fetch them."""
    if not (found := sorted(Path(root).rglob(f"{name}-*.gz"))):
        fetched = paddle.vision.datasets.MNIST(mode="train" if "train" in name else "test")
        found = [Path(fetched.image_path if "images" in name else fetched.label_path)]
    return np.frombuffer(gzip.decompress(found[0].read_bytes()), np.uint8, offset=header)


def rows(root: str, train: int, test: int) -> dict[str, list[dict[str, np.ndarray]]]:
    """Made-up rows of one to four digits, each at half size and cut to its own width."""

    def split(name: str, count: int) -> list[dict[str, np.ndarray]]:
        images = read(root, f"{name}-images", 16).reshape(-1, HEIGHT, 2, HEIGHT, 2)
        labels, random = read(root, f"{name}-labels", 8), np.random.default_rng(0)
        examples = []
        for length in random.integers(1, MOST_DIGITS + 1, count):
            chosen = random.integers(len(labels), size=length)
            digits = images[chosen].mean((2, 4), np.float32).transpose(0, 2, 1) / 255
            row = np.concatenate([np.pad(x[x.any(1)], [(1, 1), (0, 0)]) for x in digits])
            row = np.pad(row, [(0, -len(row) % COLUMNS), (0, 0)]).reshape(-1, COLUMNS * HEIGHT)
            examples.append({"row": row, "digits": labels[chosen].astype(np.int64)})
        return examples

    return {"train": split("train", train), "test": split("t10k", test)}


class Reader(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(COLUMNS * HEIGHT, width), nn.LayerNorm(width), nn.Silu()
        )
        self.lstm = nn.LSTM(width, width, direction="bidirect")
        self.head = nn.Linear(2 * width, BLANK + 1)

    def forward(self, row: paddle.Tensor, length: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.lstm(self.embed(row), sequence_length=length)[0])


def loss(
    logits: paddle.Tensor, digits: paddle.Tensor, steps: paddle.Tensor, count: paddle.Tensor
) -> paddle.Tensor:
    by_step = logits.transpose([1, 0, 2])
    return functional.ctc_loss(by_step, digits.astype("int32"), steps, count, BLANK)


def exact(
    logits: paddle.Tensor, digits: paddle.Tensor, steps: paddle.Tensor, count: paddle.Tensor
) -> paddle.Tensor:
    """The share of rows that are read right, by each step's best guess less repeats and blanks."""
    best = logits.argmax(2)
    before = paddle.concat([paddle.full_like(best[:, :1], BLANK), best[:, :-1]], 1)
    is_step = functional.sequence_mask(steps, best.shape[1], "bool")
    is_new = ((best != BLANK) & (best != before) & is_step).astype("int64")
    places = (is_new.cumsum(1) - 1).clip(0, digits.shape[1] - 1)
    wrong = (is_new * (digits.take_along_axis(places, 1) != best).astype("int64")).sum(1)
    return ((wrong == 0) & (is_new.sum(1) == count)).astype(logits.dtype).mean()
