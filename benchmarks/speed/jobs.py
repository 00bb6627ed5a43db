"""The five workloads, on random pixels of the right shape, so that nothing is downloaded."""

import io
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import read_manifest
from crosstrain.graph.graph import Graph
from crosstrain.models.layer import NamedLayer
from crosstrain.models.model import ResNet, name_layers
from crosstrain.results.records import Manifest
from crosstrain.study.document import read_document
from crosstrain.study.loading import resolve_study
from crosstrain.study.schema import Setup
from crosstrain.training.specs import graph_of

STUDIES = Path(__file__).resolve().parents[2] / "config" / "studies"
CLASSES = 10
SHAPES = {
    "pool-cnn": (28, 28, 1),
    "convnet": (28, 28, 1),
    "lenet": (28, 28, 1),
    "simplecnn": (32, 32, 3),
    "resnet18": (32, 32, 3),
}


@dataclass(frozen=True)
class Workload:
    name: str
    folder: Path
    changes: dict[str, Any] = field(default_factory=dict)
    """They replace the experiment's own keys."""

    def setup(self, preset: str = "tuned", data: str = "data.npz") -> Setup:
        """The first experiment of the reference study, for one epoch."""
        file = STUDIES / f"{'transfer' if self.name == 'resnet18' else self.name}.yaml"
        study = read_document(file)
        experiment = next(iter(study["experiments"].values()))
        if self.name == "resnet18":
            study["models"][experiment["model"]]["layers"][0] = {"resnet18": {}}
            experiment |= {"input": {"size": 64, "resize": "nearest"}, "batch_size": 64}
        execution = {"preset": preset, "device": "cpu"}
        experiment |= {"dataset": "noise", "epochs": 1, "execution": execution} | self.changes
        study["datasets"] = {"noise": {"npz": str(self.folder / data)}}
        return resolve_study(study | {"experiments": {"bench": experiment}}, file).setups[0]

    @property
    def graph(self) -> Graph:
        classes = tuple(map(str, range(CLASSES)))
        manifest = Manifest(classes=classes, shape=SHAPES[self.name], class_counts={})
        return graph_of(self.setup(), manifest)

    @property
    def batch_size(self) -> int:
        return self.setup().experiment.batch_size

    def prepared(self, steps: int) -> Path:
        """A dataset of just so many batches."""
        name, rng, arrays = f"{self.name}-{steps}", np.random.default_rng(0), {}
        if not (self.folder / name).exists():
            for split, count in (("train", steps * self.batch_size), ("test", CLASSES)):
                arrays[f"x_{split}"] = rng.integers(0, 256, (count, *SHAPES[self.name]), np.uint8)
                arrays[f"y_{split}"] = np.arange(count) % CLASSES
            np.savez(self.folder / f"{name}.npz", **arrays)
            with redirect_stdout(io.StringIO()):
                prepare(self.setup(data=f"{name}.npz").dataset, self.folder / name)
        assert read_manifest(self.folder / name).count("train") == steps * self.batch_size
        return self.folder / name

    def for_peers(self, steps: int) -> dict[str, Any]:
        """In plain JSON, since the peers use nothing of crosstrain."""
        return {
            "layers": list(_plain(name_layers(self.setup().model), self.graph)),
            "shape": self.graph.in_shape,
            "classes": CLASSES,
            "batch_size": self.batch_size,
            "lr": self.setup().experiment.optimizer.lr,
            "steps": steps,
        }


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
                "same": options["padding"] == "same",
            }
        shapes = dict(zip(("in_shape", "out_shape"), ends, strict=True))
        yield fields | branches | shapes | {"kind": each.layer.kind}
