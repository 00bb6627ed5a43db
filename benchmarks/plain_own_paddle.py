"""Train `transcribe` in a plain Paddle loop, and print its losses and its score."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle

STUDIES = Path(__file__).resolve().parents[1] / "config" / "studies"
sys.path.insert(0, str(STUDIES))
import transcribe  # noqa: E402


def padded(examples: list[dict[str, np.ndarray]]) -> list[paddle.Tensor]:
    """Give the rows and their lengths, and then the digits and theirs."""
    found = []
    for name in ("row", "digits"):
        xs = [each[name] for each in examples]
        lengths = np.array([len(x) for x in xs])
        batch = np.zeros((len(xs), lengths.max(), *xs[0].shape[1:]), xs[0].dtype)
        batch[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(xs)
        found += map(paddle.to_tensor, (batch, lengths))
    return found


def main(settings: dict[str, Any], orders: np.ndarray) -> None:
    """`orders` has the run's order of examples for each epoch."""
    data, size, losses = transcribe.rows(**settings["data"]), settings["batch_size"], []
    paddle.seed(settings["seed"])
    model = transcribe.Reader(**settings["model"])
    steps = len(orders) * math.ceil(orders.shape[1] / size)
    schedule = paddle.optimizer.lr.LambdaDecay(
        settings["lr"],
        lambda n: min(1, (n + 1) / settings["warmup"]) * (1 + math.cos(math.pi * n / steps)) / 2,
    )
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())

    def scored(figure: Any, examples: list[dict[str, np.ndarray]]) -> paddle.Tensor:
        row, length, digits, count = padded(examples)
        return figure(model(row, length), digits, length, count)

    for order in orders:
        for start in range(0, len(order), size):
            loss = scored(transcribe.loss, [data["train"][n] for n in order[start : start + size]])
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            losses.append(loss.item())
    model.eval()
    with paddle.no_grad():
        score = scored(transcribe.exact, data["test"]).item()
    print(json.dumps({"losses": losses, "score": score}))


if __name__ == "__main__":
    main(json.loads(sys.argv[2]), np.load(sys.argv[3]))
