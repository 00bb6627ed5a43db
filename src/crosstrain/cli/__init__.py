"""The command line: arguments in, exit status out.

A command imports what it needs only when it runs. So `--help` is quick, and jobs can use this in
their lean environments.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from crosstrain import __version__
from crosstrain.cli.commands import (
    Command,
    benchmark,
    diff,
    internal,
    machine,
    models,
    port,
    run,
    studies,
)
from crosstrain.errors import CrosstrainError, explained
from crosstrain.streams import write_whole_lines


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="crosstrain",
        description="Train one study on several frameworks and compare them.",
        epilog="example:\n  crosstrain init && crosstrain run study.yaml",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"crosstrain {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = (benchmark, diff, internal, machine, models, port, run, studies)
    commands = (each for m in modules for each in vars(m).values() if isinstance(each, Command))
    for command in sorted(commands, key=lambda each: each.run.__name__):
        own = subparsers.add_parser(command.run.__name__, **command.settings)
        own.set_defaults(run=command.run)
        for add_option in command.options:
            add_option(own)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    write_whole_lines()
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if "passed_on" in arguments:
        arguments.passed_on = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(arguments.run(arguments) or 0)
    except BrokenPipeError:
        # Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (CrosstrainError, OSError) as error:
        print(f"error: {explained(error)}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
