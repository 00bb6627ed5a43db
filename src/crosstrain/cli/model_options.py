"""The arguments that `evaluate`, `predict` and `export` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosstrain.inference.launching import Launch


def count(text: str) -> int:
    if text.isdecimal() and 0 < int(text) < 10**9:
        return int(text)
    raise argparse.ArgumentTypeError(f'expected a whole number from 1 up, not "{text}"')


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        metavar="RUN",
        help="a run's folder, its model.safetensors, or a checkpoint file",
    )
    parser.add_argument(
        "--framework", choices=("tensorflow", "paddle"), help="default: the one that trained it"
    )


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "gpu"),
        default="auto",
        help="default: a GPU if there is one",
    )
    parser.add_argument(
        "--workers",
        type=count,
        default=1,
        metavar="N",
        help="processes that share the images (default: 1)",
    )
    parser.add_argument(
        "--batch-size", type=count, metavar="N", help="default: the run's, up to 256"
    )


def launch_of(arguments: argparse.Namespace) -> "Launch":
    from crosstrain.inference.launching import Launch

    return Launch(arguments.framework, arguments.device, arguments.workers, arguments.batch_size)
