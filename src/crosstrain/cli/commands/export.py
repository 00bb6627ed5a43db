"""`crosstrain export`"""

import argparse
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command
from crosstrain.cli.model_options import add_model


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "export",
        run,
        summary="write a trained model as a TensorFlow SavedModel or a Paddle inference model",
        example="crosstrain export results/mnist/runs/baseline/paddle/seed0 --framework tensorflow",
    )
    add_model(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="default: exported-<framework>"
    )


def run(arguments: argparse.Namespace) -> None:
    from crosstrain.inference.exporting import export
    from crosstrain.inference.trained import open_model

    model = open_model(arguments.model)
    framework = arguments.framework or model.backend
    folder = arguments.output or Path(f"exported-{framework}")
    export(model, framework, folder)
    print(folder)
