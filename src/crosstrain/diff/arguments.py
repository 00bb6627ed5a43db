"""Turn the command line into a comparison, or say what is wrong with it."""

import argparse
import re
from pathlib import Path
from typing import Any

from crosstrain.diff.command import Diff
from crosstrain.diff.sides import DTYPES, WEIGHT_FILES, Input, Side, is_record, parse_side
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.sections import respelled
from crosstrain.study.document import parse_yaml

SIDE_OPTIONS = ("args", "weights", "python", "device", "dtype", "compile")
_OUTPUTS = ("save", "save_map", "save_weights", "json", "html")


def diff_of(arguments: argparse.Namespace) -> Diff:
    second = arguments.b or arguments.a
    if is_record(second):
        raise CrosstrainError(
            f"{second}: a record stands in for A, so name it first, and then a model"
        )
    a: Side | Path = Path(arguments.a)
    if not is_record(arguments.a):
        a = parse_side(arguments.a, **side_options(arguments, "a"))
    elif own := [f"--{name}-a" for name in SIDE_OPTIONS if getattr(arguments, f"{name}_a")] + [
        "--save"
    ] * bool(arguments.save):
        raise CrosstrainError(f"{own[0]}: A is a record, which was made already")
    inputs = tuple(map(Input.parse, arguments.input))
    if isinstance(a, Side) and not inputs:
        raise CrosstrainError(
            "give --input for each of the model's inputs, such as --input 3x224x224"
        )
    found = Diff(
        a,
        parse_side(second, **side_options(arguments, "b")),
        inputs,
        arguments.own_weights,
        arguments.strict,
        arguments.map,
        arguments.save,
        arguments.save_map,
        arguments.save_weights,
    )
    _check_outputs(arguments, found)
    return found


def side_options(arguments: argparse.Namespace, side: str = "") -> dict[str, Any]:
    given = {
        name: getattr(arguments, f"{name}_{side}", None) or getattr(arguments, name)
        for name in SIDE_OPTIONS
    }
    given["args"] = {
        k: x
        for text in (*arguments.args, *getattr(arguments, f"args_{side}", ()))
        for k, x in _keywords(text).items()
    }
    if given["dtype"] not in (None, *DTYPES):
        raise CrosstrainError(f"--dtype {given['dtype']}: {suggest(given['dtype'], DTYPES)}")
    if not re.fullmatch(r"cpu|(gpu|cuda)(:\d+)?", given["device"] or "cpu"):
        raise CrosstrainError(f"--device {given['device']}: expected cpu, gpu or gpu:N")
    return {name: value for name, value in given.items() if value}


def _keywords(text: str) -> dict[str, Any]:
    if pair := re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL):
        words = {"None": None, "True": True, "False": False}
        parsed = {pair[1]: words[pair[2]] if pair[2] in words else parse_yaml(pair[2], "--args")}
    elif not isinstance(parsed := parse_yaml(text, "--args"), dict):
        raise CrosstrainError(
            f"--args {text}: expected KEY=VALUE, or a mapping such as '{{depth: 4, width: 64}}'"
        )
    return respelled(parsed, as_text=False)


def _check_outputs(arguments: argparse.Namespace, diff: Diff) -> None:
    """Refuse now what would fail after the work, or overwrite what the work reads."""
    sides = [each for each in (diff.a, diff.b) if isinstance(each, Side)]
    read = [
        diff.a,
        *(e.file for e in diff.inputs),
        *(f for e in sides for f in (e.weights, *e.layer.files)),
    ]
    taken = {each.resolve() for each in read if isinstance(each, Path)}
    endings = WEIGHT_FILES[diff.b.framework]
    if diff.save_weights and not diff.save_weights.name.endswith(endings):
        raise CrosstrainError(f"--save-weights: B loads a file that ends in {' or '.join(endings)}")
    for name in _OUTPUTS:
        option, file = f"--{name.replace('_', '-')}", getattr(arguments, name)
        if not file:
            continue
        if file.is_dir():
            raise CrosstrainError(f"{option} {file}: it is a folder; name a file")
        if file.resolve() in taken or (
            name != "save_map" and diff.map and file.resolve() == diff.map.resolve()
        ):
            raise CrosstrainError(
                f"{option} {file}: this command uses that file already; name another"
            )
        if name == "save" and file.suffix in (".py", ".keras", ".h5"):
            raise CrosstrainError(
                f"--save {file}: that would be taken for a model; end it in .record"
            )
        taken.add(file.resolve())
