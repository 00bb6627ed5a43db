"""`crosstrain clean`: show what takes up space, and free it on request."""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command
from crosstrain.errors import CrosstrainError


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "clean",
        run,
        summary="show what the cache and old checkpoints hold; delete only what is asked for",
        example="crosstrain clean\ncrosstrain clean --checkpoints",
    )
    parser.add_argument(
        "--cache",
        action="store_true",
        help="delete environments, images, downloads and features that are not in use",
    )
    parser.add_argument(
        "--checkpoints",
        action="store_true",
        help="under ./results, delete every checkpoint of a finished run but its last",
    )


def run(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from crosstrain import workspace
    from crosstrain.files import remove, size_of
    from crosstrain.locks import take_lock
    from crosstrain.pipeline import leftovers
    from crosstrain.results.layout import Results

    def show(size: int, what: object, fate: str) -> None:
        print(f"{decimal(size):>10}  {what}{fate}")

    if (
        arguments.checkpoints
        and workspace.WORKSPACE.exists()
        and take_lock(workspace.LOCKS / "invocation") is None
    ):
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
