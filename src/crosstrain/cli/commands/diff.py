"""`crosstrain diff`."""

import argparse
from pathlib import Path
from typing import Any

from crosstrain.cli.commands import Option, command, option

STATUSES = {"same": 0, "undecided": 1, "different": 3}


def _for_each_side(name: str, help: str, **settings: Any) -> Option:
    def add(parser: argparse._ActionsContainer) -> None:
        parser.add_argument(name, help=f"{help}; for one side, {name}-a or {name}-b", **settings)
        for side in "ab":
            parser.add_argument(f"{name}-{side}", help=argparse.SUPPRESS, **settings)

    return add


def _file(name: str, help: str) -> Option:
    return option(name, type=Path, metavar="FILE", help=help)


@command(
    "say whether two models compute the same, and where they part",
    "crosstrain diff model.py:Net port.py:build --input 3x224x224\n"
    "crosstrain diff model.py:Net --input 128:ids=30522 --dtype-b bfloat16\n\n"
    "The exit status is 0 for the same, 3 for different, and 1 or 2 if it could not tell.",
    option(
        "a",
        metavar="A",
        help="FILE.py:NAME, module:NAME, a .keras or .h5 file, or a record from --save",
    ),
    option("b", metavar="B", nargs="?", help="the model to hold to A (default: A itself)"),
    option(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help="one for each input of A, without the batch: 3x224x224, 128:ids=30522 or FILE.npy",
    ),
    _for_each_side(
        "--args", "keywords for NAME, as KEY=VALUE or a mapping", action="append", default=[]
    ),
    _for_each_side("--weights", "weights to load", type=Path, metavar="FILE"),
    _for_each_side("--python", "an interpreter that has the framework", type=Path, metavar="PATH"),
    _for_each_side("--device", "cpu (the default), gpu or gpu:N"),
    _for_each_side(
        "--dtype",
        "float64 (the default), float32, bfloat16, float16, mixed_bfloat16 or mixed_float16",
    ),
    _for_each_side("--compile", "run it compiled too", action="store_true"),
    option(
        "--own-weights", action="store_true", help="check B's weights too, as a conversion of A's"
    ),
    _file("--map", "pairs of tensors, for what cannot be matched without help"),
    _file("--save-map", "write the pairs that were found"),
    _file("--save-weights", "write A's weights in the form that B loads"),
    _file("--save", "write a record of A, to stand in for it elsewhere or later"),
    option("--strict", action="store_true", help="count warnings as differences"),
    _file("--json", "write the findings; - prints them in place of the text"),
    _file("--html", "write a page with the error layer by layer"),
)
def diff(arguments: argparse.Namespace) -> int:
    from crosstrain.diff.arguments import diff_of
    from crosstrain.diff.render.terminal import describe
    from crosstrain.files import write_atomically

    findings, to_stdout = diff_of(arguments).run(), arguments.json == Path("-")
    print(findings.model_dump_json(indent=1) if to_stdout else describe(findings))
    if arguments.json and not to_stdout:
        findings.write(arguments.json)
    if arguments.html:
        from crosstrain.diff.render.page import render_page

        write_atomically(arguments.html, render_page(findings))
    return STATUSES[findings.verdict]
