"""Weight files, and the weights that a run starts from."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import hold
from crosstrain.models.graph import Graph, Tensor
from crosstrain.models.initializers import initial_value
from crosstrain.models.names import matching
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.models.shapes import describe_shape
from crosstrain.models.tensor_files import write_tensors
from crosstrain.study.schema import Setup

Tensors = dict[str, np.ndarray]

FORMAT_VERSION = 1
_METADATA = {"crosstrain_format_version": str(FORMAT_VERSION)}


def write_weights(path: Path, weights: Tensors) -> None:
    write_tensors(path, weights, _METADATA)


def read_weights(path: Path, wanted: Iterable[Tensor], prefix: str = "") -> Tensors:
    """Read `wanted`, in float32. The file may leave `prefix` out of their names, as timm's do."""
    try:
        with safe_open(path, "numpy") as file:
            stored = set(file.keys())
            weights, problems = {}, []
            for tensor in wanted:
                name = tensor.name if tensor.name in stored else tensor.name.removeprefix(prefix)
                if name not in stored:
                    problems.append(f'the tensor "{name}" is missing; {suggest(name, stored)}')
                elif (shape := tuple(file.get_slice(name).get_shape())) != tensor.shape:
                    problems.append(
                        f'the tensor "{name}" has the shape {describe_shape(shape)}, but the '
                        f"model needs {describe_shape(tensor.shape)}"
                    )
                else:
                    weights[tensor.name] = file.get_tensor(name).astype(np.float32, copy=False)
    except (OSError, SafetensorError, TypeError) as error:
        raise CrosstrainError(f"{path}: cannot be read as safetensors: {error}") from None
    if problems:
        more = [f"and {len(problems) - 5} more tensors"] if len(problems) > 5 else []
        raise CrosstrainError("\n".join(f"{path}: {line}" for line in problems[:5] + more))
    return weights


def given_weights(setup: Setup, graph: Graph) -> Tensors:
    """Those from the experiment's `weights`, and then from pretrained backbones."""
    weights: Tensors = {}
    if source := setup.experiment.weights:
        skipped = matching(setup.model, source.skip, f"{setup.place}.weights.skip")
        wanted = [each for each in graph.tensors.values() if each.node.name not in skipped]
        try:
            weights = read_weights(source.file, wanted)
        except CrosstrainError as error:
            raise CrosstrainError(
                f"{setup.place}.weights: {error}\n"
                "To start some layers afresh, list them: `weights: {file: ..., skip: [layer]}`."
            ) from None
    for backbone in pretrained_backbones(setup.model):
        hold(backbone.file)
        wanted = [
            tensor
            for tensor in graph.tensors.values()
            if tensor.node.name in backbone.layers and tensor.name not in weights
        ]
        weights |= read_weights(backbone.file, wanted, prefix=f"{backbone.name}.")
    return weights


def starting_weights(setup: Setup, graph: Graph, seed: int) -> Tensors:
    given = given_weights(setup, graph)
    return {
        name: given[name] if name in given else initial_value(tensor, seed)
        for name, tensor in graph.tensors.items()
    }
