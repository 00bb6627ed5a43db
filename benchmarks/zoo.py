"""Import well-known models, prove each, train it for two steps in every framework, and audit it.

README.md has the table. A model that has passed is not tried again until its folder goes.
"""

import argparse
import csv
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import hub
from crosstrain.bundle import BACKENDS
from crosstrain.data.prepare import prepare
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.results.layout import ModelFiles, RunFiles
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


def config_of(entry: Entry, folder: Path, preset: str) -> ExperimentConfig:
    (side, layers), random = entry, np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", 2 * BATCH), ("test", BATCH)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, side, side, 3), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 3
    np.savez(folder / "data.npz", **arrays)
    experiment = {"dataset": "noise", "model": "net", "batch_size": BATCH, "epochs": 1}
    experiment |= {"optimizer": {"name": "sgd", "lr": 1e-4}, "execution": {"preset": preset}}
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
    folder.mkdir(parents=True, exist_ok=True)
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
    losses = {}
    for backend in options.frameworks:
        run = RunFiles(folder / backend)
        own = {"config": config, "framework": Framework(name=backend, backend=backend)}
        own |= {"folder": run.folder, "checkpoints": run.folder / "checkpoints"}
        if not run.record.exists():
            job = TrainJob(keys=Keys(**dict.fromkeys(Keys.model_fields, "zoo")), **own, **shared)
            run_group(job, Placement(1))
        if backend == options.frameworks[0]:
            audit(config, run, shared)
        for weights in run.folder.rglob("*.safetensors"):
            weights.unlink()
        with run.steps.open() as file:
            losses[backend] = [float(row["loss"]) for row in csv.DictReader(file)]
    firsts = [each[0] for each in losses.values()] or [1]
    spread = (max(firsts) - min(firsts)) / max(firsts)
    if not (
        spread <= MOST_SPREAD and all(len(e) == 2 and np.isfinite(e).all() for e in losses.values())
    ):
        raise CrosstrainError(f"the frameworks' losses differ: {json.dumps(losses)}")
    return {
        "parameters": f"{Graph.read(folder / 'graph.json').parameter_count / 1e6:.1f} M",
        "proof": f"{max(each.error for each in record.comparisons):.1g}",
        "spread": f"{spread:.1g}",
    }


def row(options: argparse.Namespace, name: str) -> str:
    folder, start = (
        options.directory.absolute() / options.preset / name.replace("/", " "),
        time.time(),
    )
    try:
        cells = attempt(name, folder, options).values()
    except CrosstrainError as error:
        cells = [f"FAILED: {error}"]
    print(f"{name} took {time.time() - start:.0f} s:", *cells, file=sys.stderr)
    return f"| {' | '.join([name, str(ZOO[name][0]), *cells])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names; default: all")
    parser.add_argument("--frameworks", nargs="*", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--preset", choices=("stock", "tuned"), default="stock")
    parser.add_argument("--jobs", type=int, default=2, help="models at once, on a thread each")
    parser.add_argument("--directory", type=Path, default=Path("results/zoo"))
    options = parser.parse_args()

    names = [name for name in ZOO if any(part in name for part in options.only or [""])]
    with ProcessPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(partial(row, options), names))
    print("| model | pixels | parameters | the proof's largest error | spread of the first loss |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")
    return int(not rows or any("FAILED" in each for each in rows))


if __name__ == "__main__":
    sys.exit(main())
