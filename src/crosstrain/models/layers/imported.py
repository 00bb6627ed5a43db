"""Layers that are a user's own model, written in a framework."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from crosstrain.errors import CrosstrainError
from crosstrain.models.calls import Arguments, Call, WithEnvironment, files_of
from crosstrain.models.hub_model import HubModel, is_repository
from crosstrain.models.layer import NO_CLASSES, Layer, LayerBuilder
from crosstrain.sections import FilePath

OutputKey = int | str
"""An index into a tuple, or a key of a mapping or of an output object."""


class Imported(WithEnvironment, Layer):
    backend: ClassVar[str]
    """The backend in whose environment the model runs."""
    importer: ClassVar[str]
    """The folder of `importers/` that reads the model."""
    layout: ClassVar[str] = "NCHW"
    """The layout in which the model takes and gives images."""
    args: Arguments = {}
    """Keyword arguments. The value `classes` becomes the number of classes, targets or tokens."""
    output: OutputKey | None = None
    """Which of several outputs goes on, to the next layer or to an objective."""

    def __hash__(self) -> int:
        return hash((self.kind, self.name, json.dumps(self.args, sort_keys=True, default=str)))

    @classmethod
    def default_name(cls, unnamed: Counter[str]) -> str:
        return "backbone"

    @property
    def files(self) -> list[Path]:
        """List the local files that the study names. The import finds any others that it reads."""
        return []

    @property
    def hub_model(self) -> HubModel | None:
        return None

    def arguments(self, classes: int) -> dict[str, Any]:
        def filled(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: filled(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(filled, value))
            if value == "classes" and not classes:
                raise CrosstrainError(f"args: {NO_CLASSES}")
            return classes if value == "classes" else value

        return filled(self.args)

    def build(self, builder: LayerBuilder, x: str) -> str:
        assert builder.importer
        return builder.importer(self, builder, x)


class Called(Imported):
    call: Call | None = None
    """FILE.py:NAME or module:NAME, which returns the model."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = [key for key in ("call", "file") if key in type(self).model_fields]
        if sum(getattr(self, key) is not None for key in sources) != 1:
            raise ValueError(f"give {' or '.join(sources)}, as in `call: model.py:Net`")
        return self

    @property
    def files(self) -> list[Path]:
        return files_of(self.call)


class Torch(Called):
    kind = backend = importer = "torch"


class Paddle(Called):
    kind = backend = importer = "paddle"


class Keras(Called):
    kind, backend, importer, layout = "keras", "tensorflow", "keras", "NHWC"
    file: FilePath | None = None
    """A saved .keras or .h5 model, in place of `call`."""

    @property
    def files(self) -> list[Path]:
        return [self.file] if self.file else super().files


class Flax(Called):
    kind, backend, importer, layout = "flax", "jax", "flax", "NHWC"


class Timm(Imported):
    kind, backend, importer = "timm", "torch", "torch"
    model: Annotated[str, Field(min_length=1)]
    """A name from `timm.list_models()`."""
    pretrained: bool = False

    @property
    def hub_model(self) -> HubModel | None:
        return HubModel(f"timm/{self.model.removeprefix('timm/')}") if self.pretrained else None


class HuggingFace(Imported):
    kind, backend, importer = "huggingface", "torch", "torch"
    model: Annotated[str, Field(min_length=1)]
    """A repository on the hub, or a folder."""
    revision: str | None = None
    pretrained: bool = True
    head: Literal["none", "classification", "language_model"] = "none"

    @property
    def files(self) -> list[Path]:
        if self.hub_model:
            return []
        others = (Path(self.model).glob(pattern) for pattern in ("*.json", "*.safetensors"))
        return sorted({Path(self.model, "config.json"), *(f for each in others for f in each)})

    @property
    def hub_model(self) -> HubModel | None:
        if not is_repository(self.model):
            return None
        return HubModel(self.model, self.revision, "weights" if self.pretrained else "config")

    def arguments(self, classes: int) -> dict[str, Any]:
        labels = {"num_labels": classes} if self.head == "classification" else {}
        return labels | super().arguments(classes)
