"""`crosstrain predict`"""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command
from crosstrain.cli.model_options import add_launch, add_model, count, launch_of


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "predict",
        run,
        summary="name the classes of new images with a trained model",
        example="crosstrain predict results/pets/runs/baseline/paddle/seed0 photos --top 3 --csv",
    )
    add_model(parser)
    parser.add_argument(
        "images",
        type=Path,
        nargs="+",
        metavar="IMAGES",
        help="image files, folders of them, or .npy or .npz arrays",
    )
    parser.add_argument(
        "--top", type=count, default=1, metavar="K", help="classes for each image (default: 1)"
    )
    parser.add_argument("--csv", action="store_true", help="print CSV in place of a table")
    add_launch(parser)


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.inference.predicting import as_csv, as_table, predict
    from crosstrain.inference.trained import open_model

    model = open_model(arguments.model)
    predictions = predict(model, arguments.images, arguments.top, launch_of(arguments))
    if arguments.csv:
        print(as_csv(predictions), end="")
    else:
        print(*as_table(predictions), sep="\n")
