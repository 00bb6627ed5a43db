"""`crosstrain stage`: what every rule calls."""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "stage",
        run,
        summary="run one planned job by hand, as its rule does (for debugging)",
        example="crosstrain stage .crosstrain/jobs/train-0123456789abcdef.json --threads 2",
    )
    parser.add_argument("job", type=Path, help="`snakemake --printshellcmds` shows each job's file")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--log", type=Path, help="default: the terminal")


def run(arguments: argparse.Namespace) -> int:
    from crosstrain.pipeline.execution import run_job

    return run_job(arguments.job, arguments.threads, arguments.log)
