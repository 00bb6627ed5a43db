"""The commands that use a trained model: `evaluate`, `predict` and `export`."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from crosstrain.bundle import BACKENDS
from crosstrain.cli.commands import command, one_of, option
from crosstrain.errors import CrosstrainError

if TYPE_CHECKING:
    from crosstrain.inference.launching import Launch


def _count(text: str) -> int:
    if text.isdecimal() and 0 < int(text) < 10**9:
        return int(text)
    raise argparse.ArgumentTypeError(f'expected a whole number from 1 up, not "{text}"')


def _temperature(text: str) -> float:
    if re.fullmatch(r"\d{0,3}\.?\d+", text):
        return float(text)
    raise argparse.ArgumentTypeError(f'expected a number from 0 up, such as 0.8, not "{text}"')


_MODEL_OPTIONS = (
    option(
        "model",
        type=Path,
        metavar="RUN",
        help="a run's folder, its model.safetensors, or a checkpoint file",
    ),
    option("--framework", choices=BACKENDS, help="default: the one that trained it"),
    option(
        "--python",
        type=Path,
        metavar="PATH",
        help="an interpreter that has the framework, in place of crosstrain's own lock",
    ),
)
_LAUNCH_OPTIONS = (
    option(
        "--device",
        choices=("auto", "cpu", "gpu"),
        default="auto",
        help="default: a GPU if there is one",
    ),
    option(
        "--workers",
        type=_count,
        default=1,
        metavar="N",
        help="processes that share the examples (default: 1)",
    ),
    option(
        "--launcher",
        choices=("local", "slurm", "spark"),
        default="local",
        help="what starts the workers (default: local)",
    ),
    option("--spark-master", metavar="URL", help="such as yarn or spark://HOST:PORT"),
    option(
        "--spark-conf", action="append", default=[], metavar="KEY=VALUE", help="a setting of Spark"
    ),
    option("--batch-size", type=_count, metavar="N", help="default: the run's, up to 256"),
)


@command(
    "score a run or a checkpoint on labelled data, without training",
    "crosstrain evaluate results/mnist/runs/baseline/paddle/seed0 --data new-photos",
    *_MODEL_OPTIONS,
    option(
        "--data",
        metavar="SOURCE",
        help="a folder, archive, .npz, .csv or text file, FILE.py:NAME, or a dataset as in a "
        "study, such as '{tfds: mnist}' (default: the run's own test split)",
    ),
    option(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the scores here; - prints them in place of the tables",
    ),
    *_LAUNCH_OPTIONS,
)
def evaluate(arguments: argparse.Namespace) -> None:
    from crosstrain.inference import evaluating
    from crosstrain.inference.trained import open_model

    model, to_stdout = open_model(arguments.model), arguments.json == Path("-")
    if arguments.json and not to_stdout:
        evaluating.check_destination(model, arguments.json)
    evaluation = evaluating.evaluate(model, arguments.data, _launch_of(arguments))
    if to_stdout:
        print(evaluation.model_dump_json(indent=1))
        return
    if arguments.json:
        evaluation.write(arguments.json)
    print(*evaluating.describe(evaluation, model.objective), sep="\n")


@command(
    "predict the classes, targets or masks of new examples, or continue a prompt",
    "crosstrain predict results/pets/runs/baseline/paddle/seed0 photos --top 3 --csv",
    *_MODEL_OPTIONS,
    option(
        "inputs",
        nargs="+",
        metavar="INPUTS",
        help="image files, folders of them, .npy or .npz arrays, tables, texts, files of texts, "
        "or FILE.py:NAME",
    ),
    option(
        "--top",
        type=_count,
        metavar="K",
        help="classes for each example (default: 1, or every label with a probability over 0.5)",
    ),
    option(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="a folder for masks (default: predicted-masks), or an .npz for the raw outputs",
    ),
    option(
        "--tokens",
        type=_count,
        default=100,
        metavar="N",
        help="how far a language model continues each prompt (default: 100)",
    ),
    option(
        "--temperature",
        type=_temperature,
        default=0.0,
        metavar="T",
        help="draw each token at this temperature (default: 0, which takes the likeliest)",
    ),
    option(
        "--skip-broken", action="store_true", help="warn of images that cannot be read, and go on"
    ),
    option("--csv", action="store_true", help="print CSV in place of a table"),
    *_LAUNCH_OPTIONS,
)
def predict(arguments: argparse.Namespace) -> None:
    from crosstrain.inference.predicting import as_table, as_text, continue_prompts, predict_rows
    from crosstrain.inference.trained import open_model
    from crosstrain.tables import to_csv

    model, inputs, launch = open_model(arguments.model), arguments.inputs, _launch_of(arguments)
    if writes := bool(model.config.dataset.text):
        if arguments.output:
            raise CrosstrainError("--output: a language model's text is printed; redirect it")
        rows = continue_prompts(model, inputs, arguments.tokens, arguments.temperature, launch)
    else:
        how = {"top": arguments.top, "output": arguments.output, "lists_all": arguments.csv}
        rows = predict_rows(model, inputs, launch, skips_broken=arguments.skip_broken, **how)
    if arguments.csv:
        print(to_csv(rows), end="")
    else:
        print(as_text(rows) if writes else "\n".join(as_table(rows)))


@command(
    "write a trained model in a framework's own format, such as a SavedModel",
    "crosstrain export results/mnist/runs/baseline/paddle/seed0 --framework tensorflow",
    *_MODEL_OPTIONS,
    option("-o", "--output", type=Path, metavar="DIR", help="default: exported-<framework>"),
    one_of(
        option(
            "--format",
            choices=("native", "onnx", "huggingface"),
            default="native",
            help="default: the framework's own",
        ),
        option(
            "--original",
            action="store_true",
            help="an imported model's weights, as its own class loads them",
        ),
    ),
)
def export(arguments: argparse.Namespace) -> None:
    from crosstrain.inference import exporting
    from crosstrain.inference.trained import open_model

    model = open_model(arguments.model)
    framework = arguments.framework or model.backend
    format: exporting.Format = "original" if arguments.original else arguments.format
    if format in ("original", "huggingface") and arguments.framework:
        flag = "--original" if arguments.original else "--format huggingface"
        raise CrosstrainError(f"{flag} writes for the model's own framework; leave --framework out")
    folder = arguments.output or Path(f"exported-{framework if format == 'native' else format}")
    exporting.export(model, framework, folder, arguments.python, format)
    print(folder)


def _launch_of(arguments: argparse.Namespace) -> "Launch":
    from crosstrain.inference.launching import Launch
    from crosstrain.study.experiments import Spark

    if (arguments.launcher == "spark") != bool(arguments.spark_master):
        raise CrosstrainError("--launcher spark and --spark-master go together")
    if bad := [each for each in arguments.spark_conf if "=" not in each]:
        raise CrosstrainError(f"--spark-conf {bad[0]}: expected KEY=VALUE")
    conf = dict(each.split("=", 1) for each in arguments.spark_conf)
    return Launch(
        arguments.framework,
        arguments.device,
        arguments.workers,
        arguments.batch_size,
        python=arguments.python,
        launcher=arguments.launcher,
        spark=Spark(master=arguments.spark_master, conf=conf) if arguments.spark_master else None,
    )
