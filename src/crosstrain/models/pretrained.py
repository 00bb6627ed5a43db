"""Which pretrained weights a model asks for, and fetching them from the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root, remove, sha256_of
from crosstrain.locks import hold, locked
from crosstrain.models.hub_model import describe_hub_error
from crosstrain.models.layer import walk
from crosstrain.models.model import Model, ResNet, name_layers

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FILE = "model.safetensors"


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


def fetch_weights(weights: HubWeights) -> None:
    hold(weights.path)
    with locked(weights.path.with_suffix("")):
        if not weights.path.exists():
            _download(weights)


def _download(weights: HubWeights) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    # A fixed name, so that an interrupted download goes on where it stopped.
    scratch = weights.path.with_suffix(".download")
    try:
        hf_hub_download(weights.repository, FILE, revision=weights.revision, local_dir=scratch)
    except Exception as error:  # The client's errors share no base but this one.
        address = f"https://huggingface.co/{weights.repository}/resolve/{weights.revision}/{FILE}"
        raise CrosstrainError(
            f"cannot fetch {weights.repository}:{describe_hub_error(error)}\n"
            f"Without a network, download {address} elsewhere, then save it as {weights.path} or "
            "name it in the study: `pretrained: FILE`."
        ) from None
    try:
        if (found := sha256_of(scratch / FILE)) != weights.sha256:
            raise CrosstrainError(
                f"{weights.repository}: the download's sha256 is {found}, not {weights.sha256}; "
                "it was thrown away"
            )
        (scratch / FILE).replace(weights.path)
    finally:
        remove(scratch)
