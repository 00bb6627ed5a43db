"""A study whose dataset, model and loss are the user's own, and need a package of their own."""

import numpy as np

from harness.support import tiny_study, write_study

DATA = """
from pathlib import Path

import numpy as np
from einops import rearrange


def examples(root):
    def read(file):
        label = int(file.stem.partition("-")[0])
        return {"grid": rearrange(np.load(file), "h w -> w h"), "kind": label}

    return {s: list(map(read, sorted(Path(root, s).glob("*.npy")))) for s in ("train", "test")}
"""
MODEL = """
import paddle
from einops import rearrange


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.out = paddle.nn.Linear(16, 3)

    def forward(self, grid):
        return self.out(rearrange(grid, "b h w -> b (h w)"))


def loss(outputs, kind):
    return paddle.nn.functional.cross_entropy(outputs, kind)
"""


def write_scans(root, seed=0):
    rng = np.random.default_rng(seed)
    for split, count in (("train", 24), ("test", 9)):
        (root / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            grid = rng.random((4, 4), np.float32)
            grid[index % 3] += 1
            np.save(root / split / f"{index % 3}-{index:02}.npy", grid)


def write_own_study(folder, root="scans", **top):
    layers = [{"paddle": {"call": "model.py:Net", "packages": ["einops"]}}]
    loss = {"call": "model.py:loss", "targets": ["kind"]}
    own = {"model_inputs": ["grid"], "loss": loss, "batch_size": 8, "execution": {"threads": 1}}
    dataset = {"call": "data.py:examples", "args": {"root": str(root)}, "packages": ["einops"]}
    file = write_study(
        folder, tiny_study(layers=layers, **own) | {"datasets": {"toy": dataset}} | top
    )
    (folder / "data.py").write_text(DATA)
    (folder / "model.py").write_text(MODEL)
    return file
