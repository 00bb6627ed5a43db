"""crosstrain compare"""

import argparse
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="set results from several machines, commits or versions side by side",
        description="Compare each results folder with the first, and write one page about them.",
        epilog="example:\n  crosstrain compare main/results/mnist results/mnist "
        "--fail-on-regression 5",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("baseline", type=Path, metavar="A", help="the baseline's results folder")
    parser.add_argument("others", type=Path, nargs="+", metavar="B", help="one to compare with it")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("comparison.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    parser.add_argument(
        "--fail-on-regression",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 when speed or accuracy fell by more than this and by more than the "
        "noise, and with 2 when that cannot be judged",
    )
    parser.set_defaults(run=_run)


def _percentage(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < 100:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'expected a number from 0 to below 100, not "{text}"')


def _run(arguments: argparse.Namespace) -> int:
    from crosstrain.report.compare import compare

    folders = [arguments.baseline, *arguments.others]
    return compare(folders, arguments.output, arguments.fail_on_regression)
