"""`crosstrain evaluate`"""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command
from crosstrain.cli.model_options import add_launch, add_model, launch_of


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "evaluate",
        run,
        summary="score a run or a checkpoint on labelled data, without training",
        example="crosstrain evaluate results/mnist/runs/baseline/paddle/seed0 --data new-photos",
    )
    add_model(parser)
    parser.add_argument(
        "--data",
        metavar="SOURCE",
        help="a folder, archive, .npz or .csv, or a dataset as in a study, such as "
        "'{tfds: mnist}' (default: the run's own test split)",
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the scores here; - prints them in place of the tables",
    )
    add_launch(parser)


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.inference.evaluating import check_destination, describe, evaluate
    from crosstrain.inference.trained import open_model

    model, to_stdout = open_model(arguments.model), arguments.json == Path("-")
    if arguments.json and not to_stdout:
        check_destination(model, arguments.json)
    evaluation = evaluate(model, arguments.data, launch_of(arguments))
    if to_stdout:
        print(evaluation.model_dump_json(indent=1))
        return
    if arguments.json:
        evaluation.write(arguments.json)
    print(*describe(evaluation), sep="\n")
