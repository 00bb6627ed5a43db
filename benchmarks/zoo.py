"""Import well-known models, prove each, train it for two steps in every framework, and audit it.

README.md has the table. A model that has passed is not tried again until its folder goes.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import hub
from crosstrain.bundle import BACKENDS, OWN_COMMAND
from crosstrain.data.prepare import prepare
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.results.layout import ModelFiles, Results, RunFiles
from crosstrain.results.records import AuditRecord, ImportRecord, Keys
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.loading import resolve_study
from crosstrain.study.schema import ExperimentConfig, Framework

HEAD = {"dense": {"units": "classes"}}
BATCH = 4
# The first loss comes before any update, so only float32's rounding parts the frameworks.
MOST_SPREAD = 1e-3
Entry = tuple[int, list[Any]]
"""The side of the images, and the model's layers."""
Study = tuple[dict[str, Any], list[Any], dict[str, Any]]
"""A dataset, the model's layers, and further keys of the experiment."""
SGD = {"name": "sgd", "lr": 1e-4}


def keras(name: str, side: int = 64) -> Entry:
    args = {"weights": None, "classes": "classes", "input_shape": [side, side, 3]}
    return side, [{"keras": {"call": f"keras.applications:{name}", "args": args}}]


def timm(name: str, side: int = 64, **args: Any) -> Entry:
    return side, [{"timm": {"model": name, "args": args}}, HEAD]


def called(kind: str, package: str, name: str, side: int = 64, **args: Any) -> Entry:
    return side, [{kind: {"call": f"{package}:{name}", "args": {"num_classes": "classes"} | args}}]


def huggingface(name: str, side: int, *after: str) -> Entry:
    return side, [{"huggingface": {"model": name}}, *after, HEAD]


_KERAS = """
    ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 MobileNet MobileNetV2 MobileNetV3Small
    NASNetMobile ResNet50 ResNet50V2 VGG16
"""
_TIMM = """
    resnet18 densenet121 mobilenetv3_small_100 regnety_002 ghostnet_100 mobilevit_xxs poolformer_s12
    resnest14d nf_resnet26 edgenext_xx_small repvgg_a0 pvt_v2_b0
"""
_TORCHVISION = (
    "vgg11",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "efficientnet_b0",
    "swin_t",
    "mnasnet0_5",
)
_PADDLE = ("resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_25", "squeezenet1_1", "vgg11")
ZOO: dict[str, Entry] = {
    **{f"keras {name}": keras(name) for name in _KERAS.split()},
    **{f"keras {n}": keras(n, 107) for n in ("InceptionV3", "InceptionResNetV2", "Xception")},
    **{f"timm {name}": timm(name) for name in _TIMM.split()},
    "timm convnext_atto": timm("convnext_atto", drop_path_rate=0.1),
    "timm vit_tiny_patch16_224": timm("vit_tiny_patch16_224", img_size=64),
    "timm vit_small_patch14_dinov2": timm("vit_small_patch14_dinov2", 56, dynamic_img_size=True),
    "timm mixer_s32_224": timm("mixer_s32_224", img_size=64),
    "timm pit_ti_224": timm("pit_ti_224", img_size=64),
    **{f"torchvision {n}": called("torch", "torchvision.models", n) for n in _TORCHVISION},
    **{f"paddle {n}": called("paddle", "paddle.vision.models", n) for n in _PADDLE},
    "microsoft/resnet-50": huggingface("microsoft/resnet-50", 64, "global_avg_pool"),
    "google/vit-base-patch16-224": huggingface("google/vit-base-patch16-224", 224, "first_token"),
    "facebook/dinov2-small": huggingface("facebook/dinov2-small", 56, "token_mean"),
}
MODELS = Path(__file__).resolve().with_name("models")


def returning_its_loss(name: str, fields: str, labels: Sequence[int] = (), side: int = 0) -> Study:
    file, names = MODELS / "in_transformers.py", fields.split()
    data = {"call": f"{file}:examples", "args": {"fields": names, "labels": labels, "side": side}}
    own = {"model_inputs": {each: each for each in names}, "loss": {"output": "loss"}}
    return data, [{"torch": {"call": f"{file}:{name}"}}], own


def written_in(kind: str, name: str, features: int, batch: int, **args: int) -> Study:
    data = {"synthetic": {"shape": features, "classes": 4, "train": 2 * batch, "test": 4}}
    layer = {"call": f"{MODELS}/in_{kind}.py:{name}", "args": {"classes": "classes"} | args}
    return data, [{kind: layer}], {"batch_size": batch}


# These take other inputs than one image, and each goes through `crosstrain run`.
STUDIES: dict[str, Study] = {
    "RoBERTa": returning_its_loss("roberta", "input_ids attention_mask labels"),
    "T5": returning_its_loss("t5", "input_ids attention_mask labels", [6]),
    "Whisper": returning_its_loss("whisper", "input_features labels", [6]),
    "CLIP": returning_its_loss("clip", "input_ids pixel_values attention_mask", side=32),
    "SegFormer": returning_its_loss("segformer", "pixel_values labels", [64, 64], 64),
    "3-D U-Net": written_in("torch", "UNet", 16**3, BATCH, side=16, width=8),
}


def run_study(own: Study, folder: Path, settings: dict[str, Any], **top: Any) -> Results:
    data, layers, experiment = own
    usual = {"dataset": "noise", "model": "net", "batch_size": BATCH, "epochs": 1}
    study = {"name": "zoo", "seeds": [0], "datasets": {"noise": data}, **top}
    study |= {"models": {"net": {"layers": layers}}}
    study |= {"experiments": {"zoo": usual | experiment | settings}}
    (folder / "study.yaml").write_text(json.dumps(study))
    command = [*OWN_COMMAND, "run", "study.yaml", "--cores", "1"]
    if subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False).returncode:
        raise CrosstrainError("its study failed")
    return Results(folder / Results.of("zoo").folder)


def attempt_study(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    settings = {"optimizer": SGD, "execution": {"preset": options.preset, "threads": 1}}
    results = run_study(
        STUDIES[name], folder, settings, frameworks=options.frameworks, timing=False
    )
    runs = {backend: results.run("zoo", backend, 0) for backend in options.frameworks}
    return figures(ModelFiles(next(results.folder.rglob("import.json")).parent), runs)


def config_of(entry: Entry, folder: Path, preset: str) -> ExperimentConfig:
    (side, layers), random = entry, np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", 2 * BATCH), ("test", BATCH)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, side, side, 3), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 3
    np.savez(folder / "data.npz", **arrays)
    experiment = {"dataset": "noise", "model": "net", "batch_size": BATCH, "epochs": 1}
    experiment |= {"optimizer": SGD, "execution": {"preset": preset}}
    # Or a Hugging Face model's images would be brought to the size that it was trained on.
    experiment |= {"input": {"size": side}} if "huggingface" in layers[0] else {}
    study = {"name": "zoo", "frameworks": list(BACKENDS), "seeds": [0]}
    study |= {"datasets": {"noise": {"npz": str(folder / "data.npz")}}}
    study |= {"models": {"net": {"layers": layers}}, "experiments": {"zoo": experiment}}
    return resolve_study(study, Path("zoo")).configs[0]


def audit(config: ExperimentConfig, run: RunFiles, shared: dict[str, Any]) -> None:
    if not run.audit.exists():
        own = {"config": on_one_cpu(config), "framework": source_framework(config)}
        job = AuditJob(folder=run.folder, **own, **shared)
        run_group(job, Placement(1))
    if failure := AuditRecord.read(run.audit).failure:
        raise CrosstrainError(f"the audit fails: {failure}")


def attempt(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    config = config_of(ZOO[name], folder, options.preset)
    shared = {"seed": 0, "data": folder / "data", "graph": folder / "graph.json"}
    if not (files := ModelFiles(folder)).record.exists():
        prepare(config.dataset, folder / "data")
        for model in filter(None, (e.hub_model for e in imported_layers(config.model).values())):
            hub.fetch(model, None)
        own = {"config": on_one_cpu(config), "framework": source_framework(config), "seeds": (0,)}
        run_group(ImportingJob(study_file=Path(name), **own, **shared), Placement(1))
    record = ImportRecord.read(files.record)
    if failure := record.proof(name).failure:
        files.record.unlink()
        raise CrosstrainError(f"the proof fails: {failure}")
    runs = {backend: RunFiles(folder / backend) for backend in options.frameworks}
    for backend, run in runs.items():
        own = {"config": config, "framework": Framework(name=backend, backend=backend)}
        own |= {"folder": run.folder, "checkpoints": run.folder / "checkpoints"}
        if not run.record.exists():
            job = TrainJob(keys=Keys(**dict.fromkeys(Keys.model_fields, "zoo")), **own, **shared)
            run_group(job, Placement(1))
        if backend == options.frameworks[0]:
            audit(config, run, shared)
        for weights in run.folder.rglob("*.safetensors"):
            weights.unlink()
    return figures(files, runs)


def figures(files: ModelFiles, runs: dict[str, RunFiles]) -> dict[str, Any]:
    record, losses = ImportRecord.read(files.record), {}
    for backend, run in runs.items():
        with run.steps.open() as file:
            losses[backend] = [float(row["loss"]) for row in csv.DictReader(file)]
    firsts = [each[0] for each in losses.values()] or [1]
    spread = (max(firsts) - min(firsts)) / max(firsts)
    if not (
        spread <= MOST_SPREAD and all(len(e) == 2 and np.isfinite(e).all() for e in losses.values())
    ):
        raise CrosstrainError(f"the frameworks' losses differ: {json.dumps(losses)}")
    count = Graph.read(files.graph).parameter_count
    return {
        "parameters": f"{count / 1e6:.{1 + (count < 1e5)}f} M",
        "proof": f"{max(each.error for each in record.comparisons):.1g}",
        "spread": f"{spread:.1g}",
    }


def row(options: argparse.Namespace, name: str) -> str:
    folder, start = (
        options.directory.absolute() / options.preset / name.replace("/", " "),
        time.time(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        cells = (attempt if name in ZOO else attempt_study)(name, folder, options).values()
    except CrosstrainError as error:
        cells = [f"FAILED: {error}"]
    print(f"{name} took {time.time() - start:.0f} s:", *cells, file=sys.stderr)
    return f"| {' | '.join([name, str(ZOO.get(name, [''])[0]), *cells])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names; default: all")
    parser.add_argument("--frameworks", nargs="*", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--preset", choices=("stock", "tuned"), default="stock")
    parser.add_argument("--jobs", type=int, default=2, help="models at once, on a thread each")
    parser.add_argument("--directory", type=Path, default=Path("results/zoo"))
    options = parser.parse_args()

    names = [
        name for name in (*ZOO, *STUDIES) if any(part in name for part in options.only or [""])
    ]
    with ProcessPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(partial(row, options), names))
    print("| model | pixels | parameters | the proof's largest error | spread of the first loss |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")
    return int(not rows or any("FAILED" in each for each in rows))


if __name__ == "__main__":
    sys.exit(main())
