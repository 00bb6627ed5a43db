"""`crosstrain tracker`: the process that imports a tracker's client."""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "tracker",
        run,
        summary="one tracker's process beside a run (internal: `stage` starts it)",
        example="crosstrain tracker watch.json",
    )
    parser.add_argument("watch", type=Path)


def run(arguments: argparse.Namespace) -> int:
    from crosstrain import events
    from crosstrain.tracking import Watch
    from crosstrain.tracking.following import follow

    events.connect()
    try:
        follow(Watch.model_validate_json(arguments.watch.read_bytes()))
    except Exception as error:  # A tracker's client may raise anything.
        events.error(f"{type(error).__name__}: {error}")
        return 1
    return 0
