"""`crosstrain images`: build the container images."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from crosstrain.cli.commands import Commands, add_command
from crosstrain.errors import CrosstrainError, suggest

if TYPE_CHECKING:
    from crosstrain.environments.virtual import Environment

BUNDLED = ("workflow", "tfds", "tensorflow", "paddle", "tensorflow-gpu", "paddle-gpu")


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "images",
        run,
        summary="build the container images with Docker, Podman or Buildah",
        example="crosstrain images workflow paddle\n"
        "CROSSTRAIN_REGISTRY=registry.example.org/team crosstrain images --push",
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BUNDLED)}"
    )
    parser.add_argument("--lock", type=Path, help="a study's own lock, for the one backend named")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--push", action="store_true", help="to $CROSSTRAIN_REGISTRY; writes images.json"
    )
    action.add_argument(
        "--sif", action="store_true", help="into the cache, for Apptainer; pulls from a registry"
    )
    parser.add_argument("--log", type=Path, help="for the builder's output; default: the terminal")


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.environments.builders import find_builder
    from crosstrain.environments.images import Image, registry

    images = [Image(each) for each in _environments(arguments.names, arguments.lock)]
    if arguments.push and not registry():
        raise CrosstrainError("--push: set CROSSTRAIN_REGISTRY, as in registry.example.org/team")
    for image in images:
        if arguments.sif:
            image.make_sif(arguments.log)
            print(image.sif)
            continue
        builder = find_builder()
        image.build(builder, arguments.log)
        if arguments.push:
            image.push(builder, arguments.log)
        print(image.reference if arguments.push else image.tag)


def _environments(names: list[str], lock: Path | None) -> "list[Environment]":
    from crosstrain.environments.virtual import Environment
    from crosstrain.study.schema import BACKENDS

    for name in names:
        if name not in BUNDLED:
            raise CrosstrainError(f'unknown environment "{name}"; {suggest(name, BUNDLED)}')
    if lock is None:
        return [Environment.bundled(name) for name in names or BUNDLED]
    if len(names) != 1 or names[0] not in BACKENDS:
        raise CrosstrainError(f"--lock goes with one backend: {' or '.join(BACKENDS)}")
    return [Environment(names[0], lock)]
