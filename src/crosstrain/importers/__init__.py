"""Turn a user's model into a graph, and prove it. Each framework has a folder of its own."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from crosstrain.importers.original import Original
    from crosstrain.models.layers.imported import Imported


def load_importer(layer: "Imported", part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{layer.importer}.{part}")


def original_class(layer: "Imported") -> "type[Original]":
    return cast("type[Original]", load_importer(layer, "importer").Original)
