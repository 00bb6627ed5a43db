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
        help="delete environments, images, downloads and features; they are made again when needed",
    )
    parser.add_argument(
        "--checkpoints",
        action="store_true",
        help="under ./results, delete every checkpoint of a finished run but its last",
    )


def run(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from crosstrain.files import remove
    from crosstrain.pipeline import leftovers, workspace
    from crosstrain.runtime.locks import take_lock
    from crosstrain.study.layout import Results

    deletes = arguments.cache or arguments.checkpoints
    if (
        deletes
        and workspace.WORKSPACE.exists()
        and take_lock(workspace.LOCKS / "invocation") is None
    ):
        raise CrosstrainError("a study is running in this folder; wait for it, or stop it")
    studies = [Results(folder) for folder in sorted(Path("results").glob("*"))]
    used = set().union(*map(leftovers.files_in_use, studies))
    groups = [(str(part), [part], arguments.cache) for part in leftovers.cache_parts()]
    for results in studies:
        if old := [f for f in leftovers.old_checkpoints(results) if f.resolve() not in used]:
            groups.append(
                (f"{len(old)} old checkpoints in {results.folder}", old, arguments.checkpoints)
            )
    for label, paths, chosen in groups:
        print(f"{decimal(sum(map(leftovers.size_of, paths))):>10}  {label}{'  deleted' * chosen}")
        for path in paths if chosen else ():
            remove(path)
    if not groups:
        print("The cache is empty, and there are no old checkpoints here.")
    elif not deletes:
        print("Nothing was deleted: add --cache or --checkpoints.")
