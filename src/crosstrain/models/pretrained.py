"""Which pretrained weights a model asks for, and where they are kept."""

from dataclasses import dataclass
from pathlib import Path

from crosstrain.files import cache_root
from crosstrain.models.layer import walk
from crosstrain.models.model import Model, ResNet, name_layers

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class HubWeights:
    repository: str
    revision: str
    sha256: str

    @property
    def path(self) -> Path:
        return cache_root() / "pretrained" / f"{self.sha256}.safetensors"


HUB_WEIGHTS = {
    "resnet18": HubWeights(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet50": HubWeights(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


@dataclass(frozen=True)
class Backbone:
    name: str
    kind: str
    layers: frozenset[str]
    local_file: Path | None

    @property
    def file(self) -> Path:
        return self.local_file or HUB_WEIGHTS[self.kind].path


def pretrained_backbones(model: Model) -> list[Backbone]:
    return [
        Backbone(
            each.name,
            each.layer.kind,
            frozenset(inner.name for inner in walk([each])),
            source if isinstance(source, Path) else None,
        )
        for each in walk(name_layers(model))
        if isinstance(each.layer, ResNet) and (source := each.layer.pretrained)
    ]
