"""`crosstrain port`."""

import argparse
from pathlib import Path

from crosstrain.cli.commands import command, option
from crosstrain.port import TARGETS


@command(
    "write a model as code in another framework, and prove that it computes the same",
    "crosstrain port model.py:Net --to keras --input 3x224x224 -o ported\n"
    "crosstrain port results/NAME/runs/EXPERIMENT/FRAMEWORK/seed0 --to torch -o ported\n\n"
    "The exit status is 0 for a proven port, 3 for one that differs, and 1 or 2 otherwise.",
    option(
        "source", metavar="SOURCE", help="FILE.py:NAME, module:NAME, a .keras or .h5 file, or a run"
    ),
    option(
        "--to",
        required=True,
        choices=TARGETS,
        help="the framework to write it in",
    ),
    option(
        "-o",
        "--output",
        type=Path,
        default=Path("ported"),
        metavar="FOLDER",
        help="default: ported",
    ),
    option(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help=(
            "one for each input of the source, without the batch: 3x224x224, "
            "128:ids=30522 or FILE.npy"
        ),
    ),
    option(
        "--args", action="append", default=[], help="keywords for NAME, as KEY=VALUE or a mapping"
    ),
    option("--weights", type=Path, metavar="FILE", help="weights for the source to load"),
    option(
        "--python", type=Path, metavar="PATH", help="an interpreter that has the source's framework"
    ),
    option("--python-to", type=Path, metavar="PATH", help="an interpreter that has the other"),
    option("--device", help="where to compare the two: cpu (the default), gpu or gpu:N"),
    option("--dtype", help="the type to compare them in (default: float64)"),
    option("--compile", action="store_true", help="compare them compiled too"),
)
def port(arguments: argparse.Namespace) -> int:
    from crosstrain.port.arguments import port_of
    from crosstrain.port.terminal import describe

    outcome = port_of(arguments).run()
    print(describe(outcome))
    is_undecided = not outcome.failures and outcome.findings and not outcome.findings.differences
    return 0 if outcome.is_proven else 1 if is_undecided else 3
