"""What is trained, on random data of the right shape, so that nothing is downloaded."""

import io
import json
import random
import string
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.bundle import ROOT
from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import read_manifest
from crosstrain.events import sent_to
from crosstrain.graph.graph import Graph
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.models.layer import NamedLayer
from crosstrain.models.model import ResNet, imported_layers, name_layers
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.results.records import Keys
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.document import read_document
from crosstrain.study.loading import resolve_study
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.training.specs import graph_of

CLASSES, CHARACTERS = 10, string.ascii_letters + string.digits + ".,!"
FIVE = ("pool-cnn", "convnet", "lenet", "simplecnn", "resnet18")
TYPED = (*FIVE, "depthwise")
CONVOLUTIONAL = (*TYPED, "resnet", "mobilenet", "unet")
TRANSFORMERS = ("gpt", "vit")
NAMES = (*CONVOLUTIONAL, *TRANSFORMERS, "lstm")
_MODELS, _VIT = ROOT / "benchmarks" / "models" / "in_torch.py", ROOT / "benchmarks/speed/vit.py"
_VIT_SIZES = {"classes": "classes", "side": 32, "patch": 4, "width": 192, "heads": 3, "depth": 4}
# Each has its call, its arguments, the shape of an example and the size of a batch.
_IMPORTED = {
    "resnet": ("torchvision.models:resnet18", {"num_classes": "classes"}, (64, 64, 3), 64),
    "mobilenet": ("torchvision.models:mobilenet_v2", {"num_classes": "classes"}, (64, 64, 3), 32),
    "unet": (f"{_MODELS}:UNet", {"classes": "classes", "side": 16, "width": 8}, (64, 64, 1), 8),
    "lstm": (
        f"{_MODELS}:Lstm",
        {"classes": "classes", "steps": 64, "inputs": 32, "width": 128},
        (2048,),
        32,
    ),
    "vit": (f"{_VIT}:ViT", _VIT_SIZES | {"indexed": False}, (32, 32, 3), 32),
    "indexed vit": (f"{_VIT}:ViT", _VIT_SIZES | {"indexed": True}, (32, 32, 3), 32),
}
_ADAM = {"optimizer": {"name": "adam", "lr": 1e-3}}
_HEAD = ["global_avg_pool", {"dense": {"units": "classes"}}]


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    """A stored example's shape, or a text's context."""
    layers: list[Any]
    experiment: dict[str, Any]
    folder: Path
    steps: int = 300
    """The length of the one epoch."""
    execution: dict[str, Any] = field(default_factory=lambda: {"device": "cpu"})

    def config(self, preset: str = "tuned") -> ExperimentConfig:
        file = self._own / "data"
        text = {"text": f"{file}.txt", "context": self.shape[0], "split": {"test": 0.01}}
        experiment = self.experiment | {"dataset": "noise", "model": "net", "epochs": 1}
        study = {
            "name": "bench",
            "frameworks": ["tensorflow"],
            "seeds": [0],
            "datasets": {"noise": text if self.is_text else {"npz": f"{file}.npz"}},
            "models": {"net": {"layers": self.layers}},
            "experiments": {"it": experiment | {"execution": self.execution | {"preset": preset}}},
        }
        return resolve_study(study, self._own / "study.yaml").configs[0]

    @property
    def is_text(self) -> bool:
        return self.name == "gpt"

    @property
    def batch_size(self) -> int:
        return self.experiment["batch_size"]

    @cached_property
    def graph(self) -> Graph:
        """Prepare the data too, and import the model if it is PyTorch's."""
        config, data, file = self.config(), self._own / "prepared", self._own / "graph.json"
        if not file.exists():
            self._write_noise()
            with redirect_stdout(io.StringIO()), sent_to(lambda _: None):
                prepare(config.dataset, data)
                if imported_layers(config.model):
                    own = {"config": on_one_cpu(config), "framework": source_framework(config)}
                    job = ImportingJob(
                        **own, seed=0, seeds=(0,), data=data, graph=file, study_file=file
                    )
                    run_group(job, Placement(2))
                else:
                    graph_of(config, read_manifest(data)).write(file)
        return Graph.read(file)

    def train_job(self, framework: Framework, preset: str, run: Path) -> TrainJob:
        assert self.graph
        return TrainJob(
            config=self.config(preset),
            framework=framework,
            seed=0,
            data=self._own / "prepared",
            graph=self._own / "graph.json",
            folder=run,
            checkpoints=run / "checkpoints",
            keys=Keys(**dict.fromkeys(Keys.model_fields, "bench")),
        )

    def imported_from(self, framework: str) -> "Workload":
        """The same typed model, as that framework's own layers."""
        file = Path(__file__).with_name(f"plain_{framework}.py").resolve()
        described = json.loads(json.dumps(self.for_peers()["layers"]))
        layers = [{framework: {"call": f"{file}:build", "args": {"described": described}}}]
        return replace(self, name=f"{self.name} from {framework}", layers=layers)

    def in_precision(self, precision: str) -> "Workload":
        return replace(self, experiment=self.experiment | {"precision": precision})

    def for_peers(self) -> dict[str, Any]:
        """In plain JSON, since the peers use nothing of crosstrain."""
        config, classes = self.config(), self.graph.out_shape[-1]
        request = {
            "shape": self.graph.in_shape,
            "is_text": self.is_text,
            "classes": classes,
            "batch_size": self.batch_size,
            "lr": config.experiment.optimizer.lr,
            "clip_norm": config.experiment.optimizer.clip_norm,
            "steps": self.steps,
            "ports": str(self._own / "ports"),
        }
        for layer in imported_layers(config.model).values():
            call = self.layers[0]["torch"]["call"]
            return request | {"call": call, "arguments": layer.arguments(classes)}
        return request | {"layers": list(_plain(name_layers(config.model), self.graph))}

    @property
    def _own(self) -> Path:
        return self.folder / self.name

    def _write_noise(self) -> None:
        self._own.mkdir(parents=True, exist_ok=True)
        count, rng, arrays = self.steps * self.batch_size, np.random.default_rng(0), {}
        if self.is_text:
            text = random.Random(0).choices(CHARACTERS, k=2 * count * self.shape[0])
            (self._own / "data.txt").write_text("".join(text))
            return
        for split, length in (("train", count), ("test", CLASSES)):
            values = rng.integers(0, 256, (length, *self.shape), np.uint8)
            arrays[f"x_{split}"] = values if len(self.shape) > 1 else values / np.float32(255)
            arrays[f"y_{split}"] = np.arange(length) % CLASSES
        np.savez(self._own / "data.npz", **arrays)


def workload(name: str, folder: Path) -> Workload:
    if name == "depthwise":
        return Workload(name, (32, 32, 3), _mobilenet(), _ADAM | {"batch_size": 64}, folder)
    if name in _IMPORTED:
        call, arguments, shape, size = _IMPORTED[name]
        layers = [{"torch": {"call": call, "args": arguments}}]
        return Workload(name, shape, layers, _ADAM | {"batch_size": size}, folder)
    file = ROOT / "config" / "studies" / f"{'transfer' if name == 'resnet18' else name}.yaml"
    study = read_document(file)
    experiment = next(iter(study["experiments"].values()))
    layers = study["models"][experiment["model"]]["layers"]
    if name == "resnet18":
        layers[0] = {"resnet18": {}}
        experiment |= {"input": {"size": 64, "resize": "nearest"}, "batch_size": 64}
    if name == "gpt":
        layers[0]["torch"]["call"] = str(ROOT / layers[0]["torch"]["call"])
    shapes = {"simplecnn": (32, 32, 3), "resnet18": (32, 32, 3), "gpt": (64,)}
    return Workload(name, shapes.get(name, (28, 28, 1)), layers, experiment, folder)


def _conv(filters: int, kernel: int, **options: Any) -> dict[str, Any]:
    return {"conv": {"filters": filters, "kernel": kernel, "padding": kernel // 2, **options}}


def _mobilenet() -> list[Any]:
    """The first half of MobileNetV1, with the strides that suit 32 pixels."""
    convolutions, channels = [_conv(32, 3, bias=False)], 32
    for filters, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)):
        convolutions.append(_conv(channels, 3, stride=stride, groups="depthwise", bias=False))
        convolutions.append(_conv(channels := filters, 1, bias=False))
    return [layer for each in convolutions for layer in (each, "batch_norm", "relu")] + _HEAD


def spread_of_shapes(folder: Path, seed: int, count: int) -> Iterator[Workload]:
    """Yield the shapes that have been traps, and then `count` drawn from the seed."""
    shapes = [(224, 3, 64, 7, 2, 16), (56, 64, 64, 7, 1, 4), (14, 256, 256, 7, 1, 16)]
    shapes += [(32, 32, 64, 5, 1, 1), (4, 512, 512, 3, 1, 1), (224, 16, 16, 3, 1, 2)]
    pick = random.Random(seed).choice
    while len(shapes) < 6 + count:
        side, kernel, batch = (
            pick((8, 16, 28, 64, 128)),
            pick((1, 3, 5, 9)),
            pick((1, 3, 8, 32, 96)),
        )
        inputs, filters = pick((8, 24, 64, 160, 384)), pick((8, 24, 64, 160, 384))
        stride = pick((1, 1, 2))
        if 1e8 < batch * (side // stride * kernel) ** 2 * inputs * filters < 5e9:
            shapes.append((side, inputs, filters, kernel, stride, batch))
    for side, inputs, filters, kernel, stride, batch in shapes:
        stem = [] if inputs == 3 else [_conv(inputs, 1), "relu"]
        layers = [*stem, _conv(filters, kernel, stride=stride), "batch_norm", "relu", *_HEAD]
        name = f"{side} px, {inputs}→{filters}, {kernel}×{kernel}, stride {stride}, batch {batch}"
        steps = min(3000, 2**27 // (batch * side * side * 3))
        yield Workload(name, (side, side, 3), layers, _ADAM | {"batch_size": batch}, folder, steps)


def _plain(layers: Iterable[NamedLayer], graph: Graph) -> Iterator[dict[str, Any]]:
    for each in layers:
        branches = {side: list(_plain(inner, graph)) for side, inner in each.branches.items()}
        if isinstance(each.layer, ResNet):
            yield from branches["layers"]
            continue
        node, options = next(n for n in graph.nodes if n.layer == each.name), dict(each.layer)
        ends = (graph.types[value].shape[1:] for value in (node.inputs[0], node.outputs[0]))
        fields = {name: options[name] for name in ("bias", "l2", "rate") if name in options}
        if "pads" in node.attributes:
            fields |= {
                "size": options.get("size") or options["kernel"],
                "stride": node.attributes["strides"][0],
                "pads": node.attributes["pads"],
                "groups": node.attributes.get("groups", 1),
                "same": options["padding"] == "same",
            }
        shapes = dict(zip(("in_shape", "out_shape"), ends, strict=True))
        yield fields | branches | shapes | {"kind": each.layer.kind}
