"""`crosstrain worker`: the process that imports a framework."""

import argparse
import importlib
import os
import sys
import warnings
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "worker",
        run,
        summary="one framework process of a job (internal: `stage` starts it)",
        example="crosstrain worker assignment.json --rank 0",
    )
    parser.add_argument("assignment", type=Path)
    parser.add_argument("--rank", type=int, default=0)


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.training.work import Assignment

    warnings.filterwarnings("ignore", "No ccache found")
    assignment = Assignment.model_validate_json(arguments.assignment.read_bytes())
    module, function = assignment.work.entry.split(":")
    perform = getattr(importlib.import_module(f"crosstrain.training.{module}"), function)
    perform(assignment.work, assignment, arguments.rank)
    # Every file is written, and a framework takes most of a second to unload.
    sys.stdout.flush()
    os._exit(0)
