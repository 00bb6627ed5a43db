"""The commands that look after this machine: `doctor`, `images` and `clean`."""

import argparse
from pathlib import Path

from crosstrain.bundle import BACKENDS, image_names
from crosstrain.cli.commands import command, one_of, option
from crosstrain.errors import CrosstrainError, suggest


@command("show what this machine can run, and how to get what it lacks", "crosstrain doctor")
def doctor(arguments: argparse.Namespace) -> int:
    from crosstrain.cli.checkup import examine

    blocked = False
    for diagnosis in examine():
        mark = "ERROR" if diagnosis.blocks else "no" if diagnosis.remedy else "ok"
        print(f"{mark:6}{diagnosis.subject:16}{diagnosis.state}")
        if diagnosis.remedy:
            print(f"{'':22}fix: {diagnosis.remedy}")
        blocked |= diagnosis.blocks
    print("\nNo study can run until each ERROR is put right." if blocked else "\nStudies can run.")
    return int(blocked)


@command(
    "build the container images with Docker, Podman or Buildah",
    "crosstrain images workflow paddle\n"
    "CROSSTRAIN_REGISTRY=registry.example.org/team crosstrain images --push",
    option("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(image_names())}"),
    option("--lock", type=Path, help="a study's own lock, for the one backend named"),
    one_of(
        option("--push", action="store_true", help="to $CROSSTRAIN_REGISTRY; writes images.json"),
        option(
            "--sif",
            action="store_true",
            help="into the cache, for Apptainer; pulls from a registry",
        ),
    ),
    option("--log", type=Path, help="for the builder's output; default: the terminal"),
)
def images(arguments: argparse.Namespace) -> None:
    from crosstrain.environments.builders import find_builder
    from crosstrain.environments.images import Image, registry
    from crosstrain.environments.virtual import Environment

    names, lock = arguments.names, arguments.lock
    for name in names:
        if name not in (*image_names(), "job"):
            raise CrosstrainError(f'unknown environment "{name}"; {suggest(name, image_names())}')
    if lock and (len(names) != 1 or names[0] == "workflow"):
        raise CrosstrainError(f"--lock goes with one backend: {', '.join(BACKENDS)}")
    if arguments.push and not registry():
        raise CrosstrainError("--push: set CROSSTRAIN_REGISTRY, as in registry.example.org/team")
    for name in names or image_names():
        image = Image(Environment(name, lock) if lock else Environment.bundled(name))
        if arguments.sif:
            image.make_sif(arguments.log)
            print(image.sif)
            continue
        builder = find_builder()
        image.build(builder, arguments.log)
        if arguments.push:
            image.push(builder, arguments.log)
        print(image.reference if arguments.push else image.tag)


@command(
    "show what the cache and old checkpoints hold; delete only what is asked for",
    "crosstrain clean\ncrosstrain clean --checkpoints",
    option(
        "--cache",
        action="store_true",
        help="delete environments, images, downloads and features that are not in use",
    ),
    option(
        "--checkpoints",
        action="store_true",
        help="under ./results, delete every checkpoint of a finished run but its last",
    ),
)
def clean(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from crosstrain import workspace
    from crosstrain.files import remove, size_of
    from crosstrain.locks import take_lock
    from crosstrain.pipeline import leftovers
    from crosstrain.results.layout import Results

    def show(size: int, what: object, fate: str) -> None:
        print(f"{decimal(size):>10}  {what}{fate}")

    needs_lock = arguments.checkpoints and workspace.WORKSPACE.exists()
    if needs_lock and take_lock(workspace.INVOCATION_LOCK) is None:
        raise CrosstrainError("a study is running in this folder; wait for it, or stop it")
    studies = [Results(folder) for folder in sorted(Path("results").glob("*"))]
    used = set().union(*map(leftovers.files_in_use, studies))
    parts = leftovers.cache_parts()
    for part in parts:
        size = size_of(part)
        left = leftovers.clear_cache_part(part) if arguments.cache else []
        sizes = {entry: size_of(entry) for entry in left if entry.exists()}
        freed = max(0, size - sum(sizes.values()))
        if freed or not sizes:
            show(freed, part, "  deleted" if arguments.cache else "")
        for entry, size in sizes.items():
            show(size, entry, "  left: in use")
    found = bool(parts)
    for results in studies:
        if old := [f for f in leftovers.old_checkpoints(results) if f.resolve() not in used]:
            found, label = True, f"{len(old)} old checkpoints in {results.folder}"
            size = sum(map(size_of, old))
            show(size, label, "  deleted" if arguments.checkpoints else "")
            for path in old if arguments.checkpoints else ():
                remove(path)
    if not found:
        print("The cache is empty, and there are no old checkpoints here.")
    elif not (arguments.cache or arguments.checkpoints):
        print("Nothing was deleted: add --cache or --checkpoints.")
