"""Turn the command line into a port, or say what is wrong with it."""

import argparse
from pathlib import Path

from crosstrain.diff.arguments import SIDE_OPTIONS, side_options
from crosstrain.diff.sides import Input, parse_side
from crosstrain.errors import CrosstrainError
from crosstrain.port.command import Port
from crosstrain.port.runs import PortedRun


def port_of(arguments: argparse.Namespace) -> Port:
    path, own = Path(arguments.source), (arguments.to, arguments.output, arguments.python_to)
    if (
        path.is_dir()
        or path.suffix == ".safetensors"
        or (path.suffix == "" and ":" not in path.name)
    ):
        if given := [name for name in ("input", *SIDE_OPTIONS) if getattr(arguments, name)]:
            raise CrosstrainError(f"--{given[0]}: a run says that itself; leave it out")
        return Port(PortedRun(path), (), *own)
    if path.is_file() and path.suffix not in (".py", ".keras", ".h5"):
        raise CrosstrainError(
            f"{path}: it holds no code; name the model as FILE.py:NAME, "
            "and any weights as --weights"
        )
    side = parse_side(arguments.source, **side_options(arguments))
    if not arguments.input:
        raise CrosstrainError(
            "give --input for each of the model's inputs, such as --input 3x224x224"
        )
    return Port(side, tuple(map(Input.parse, arguments.input)), *own)
