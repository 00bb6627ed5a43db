"""`crosstrain inspect`"""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "inspect",
        run,
        summary="show a study's classes, samples and layers, without training",
        example="crosstrain inspect study.yaml",
    )
    parser.add_argument("study", type=Path, metavar="STUDY", help="the study file")


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.pipeline.inspection import inspect_study

    inspect_study(arguments.study)
