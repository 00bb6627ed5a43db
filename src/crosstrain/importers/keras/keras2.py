"""Rebuild, in Keras 3, a model that Keras 2 saved as HDF5."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask
from keras.src.legacy import layers as retired
from keras.src.legacy.saving.legacy_h5_format import load_subset_weights_from_hdf5_group
from keras.src.saving.saving_lib import safe_get_h5_group

from crosstrain.errors import CrosstrainError
from crosstrain.importers.keras import keras2_layers
from crosstrain.importers.keras.keras2_layers import OPERATION_LAYERS, Operation

Config = dict[str, Any]
_MODELS = ("Sequential", "Functional", "Model")
_RENAMED = {
    "SyncBatchNormalization": "BatchNormalization",
    "BatchNormalizationV1": "BatchNormalization",
}
# The file's weights replace what an initialiser gives, and the others only chose a kernel or
# noted a shape.
_UNUSED = ("_initializer", "implementation", "fused", "input_length", "batch_input_shape")
_SHAPES = ("query_shape", "key_shape", "value_shape")
_GONE = {"time_major": False, "ragged": False, "virtual_batch_size": None, "adjustment": None}
"""Settings that Keras 3 lacks, each with the value at which it does nothing."""
_INHERITED = {"groups": 1, "kernel_regularizer": None, "kernel_constraint": None}
"""The same, for those that a depthwise or separable convolution took from its base class."""
_CONSTANT = "_CONSTANT_VALUE"


class UnknownLayer(Exception):
    """The file has a layer that only its author's code can make."""


def load(config: Config, weights: Any, minor: int) -> Any:
    """`minor` is the second number of the version that wrote the file."""
    builder = _Builder(minor)
    model = builder.from_config(_decoded(config))
    for layer in builder.members[model]:
        name = builder.names[layer]
        leaves = list(builder.leaves(layer))
        variables = [x for each in leaves for x in each.trainable_weights]
        variables += [x for each in leaves for x in each.non_trainable_weights]
        variables = list({id(each): each for each in variables}.values())
        is_stored = name in weights or variables
        group = safe_get_h5_group(weights, name) if is_stored else None
        values = load_subset_weights_from_hdf5_group(group) if group is not None else []
        if [each.shape for each in values] != [tuple(each.shape) for each in variables]:
            raise CrosstrainError(f'the weights of its layer "{name}" do not fit that layer')
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    # Freezing a model freezes its layers, which would have changed the order of its weights.
    for each in builder.frozen:
        each.trainable = False
    return model


def _decoded(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_decoded, part))
    if not isinstance(part, dict):
        return part
    kind = part.get("class_name")
    if kind == "Sequential" and isinstance(part["config"], list):
        part = part | {"config": {"layers": part["config"]}}
    if kind in ("__tuple__", "TensorShape"):
        return tuple(map(_decoded, part["items"]))
    return ... if kind == "__ellipsis__" else {key: _decoded(each) for key, each in part.items()}


class _Builder:
    def __init__(self, minor: int) -> None:
        self._minor = minor
        self.members: dict[Any, list[Any]] = {}
        """Each model's layers, in the file's order."""
        self.names: dict[Any, str] = {}
        """The file's name for each layer, which may have a slash that Keras 3 forbids."""
        self.frozen: list[Any] = []
        self._shared: dict[int, Any] = {}

    def leaves(self, layer: Any) -> Iterator[Any]:
        if layer not in self.members:
            yield layer
        for each in self.members.get(layer, ()):
            yield from self.leaves(each)

    def from_config(self, entry: Config) -> Any:
        """By this name, `float32_sections` knows a layer that is restored."""
        kind, config, shared = entry["class_name"], entry["config"], entry.get("shared_object_id")
        if shared in self._shared:
            return self._shared[shared]
        name = config.get("name", "")
        config = config | {"name": name.replace("/", "_") or None}
        if kind in _MODELS:
            layers = list(map(self.from_config, config["layers"]))
            layer = (_sequential if kind == "Sequential" else _functional)(config, layers)
            self.members[layer] = layers
            self.frozen += [] if config.get("trainable", True) else [layer]
        elif kind in OPERATION_LAYERS:
            layer = Operation(config["function"], name=config["name"])
        else:
            layer = self._layer(_RENAMED.get(kind) or kind, config)
        self.names[layer] = name
        self._shared |= {} if shared is None else {shared: layer}
        return layer

    def _layer(self, kind: str, config: Config) -> Any:
        made = getattr(keras.layers, kind, None) or getattr(retired, kind, None)
        if not (isinstance(made, type) and issubclass(made, keras.Layer)):
            raise UnknownLayer(f'its layer "{config.get("name")}" is a {kind}, which Keras 3 lacks')
        options = _options(kind, config)
        for key in options.keys() & ("layer", "backward_layer", "cell"):
            options[key] = options[key] and self.from_config(options[key])
        if "cells" in options:
            options["cells"] = list(map(self.from_config, options["cells"]))
        try:
            layer = keras2_layers.as_in_keras2(made, self._minor, options)
        except (TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UnknownLayer(
                f'Keras 3 cannot make its layer "{config.get("name")}": {cause}'
            ) from None
        if not config.get("trainable", True):
            layer.trainable = False
        return layer


def _options(kind: str, config: Config) -> Config:
    """A setting that does something is kept, so that Keras refuses one that it lacks."""
    idle = (
        _GONE
        | {"noise_shape": None, "trainable": config.get("trainable")}
        | (_INHERITED if kind.startswith(("Depthwise", "Separable")) else {})
    )
    idle |= {"groups": 1} if kind.endswith("Transpose") else {}
    options = {
        key: keras2_layers.hard_sigmoid
        if key.endswith("activation") and value == "hard_sigmoid"
        else value
        for key, value in config.items()
        if not (key.endswith(_UNUSED + _SHAPES) or (key in idle and value == idle[key]))
    }
    if isinstance(options.get("dtype"), dict):
        options["dtype"] = options["dtype"]["config"]["name"]
    if kind == "InputLayer":
        options["batch_shape"] = config["batch_input_shape"]
    if kind == "LeakyReLU":
        options["negative_slope"] = options.pop("alpha")
    if isinstance(options.get("axis"), list | tuple) and len(options["axis"]) == 1:
        (options["axis"],) = options["axis"]
    if kind.endswith("Attention") and not options.get("causal"):
        options.pop("causal", None)
    return options


def _input_shape(config: Config) -> Any:
    return config["layers"][0]["config"].get("batch_input_shape")


def _sequential(config: Config, layers: list[Any]) -> Any:
    shape = _input_shape(config) or config.get("build_input_shape")
    has_input = isinstance(layers[0], keras.layers.InputLayer)
    start = [keras.Input(batch_shape=shape)] if shape and not has_input else []
    return keras.Sequential([*start, *layers], name=config.get("name"))


def _functional(config: Config, layers: list[Any]) -> Any:
    """Call each layer once its inputs are made. A layer, a call and a place name a tensor."""
    made: dict[tuple[str, int], list[Any]] = {}
    waiting = []
    for entry, layer in zip(config["layers"], layers, strict=True):
        kind = entry["class_name"]
        if kind == "InputLayer":
            made[entry["name"], 0] = [layer.output]
        # The first call of a model that has inputs of its own is the one that defined it.
        first = int(
            kind in _MODELS and (kind != "Sequential" or bool(_input_shape(entry["config"])))
        )
        waiting += [
            (layer, (entry["name"], n), node)
            for n, node in enumerate(entry["inbound_nodes"], first)
        ]

    def resolved(part: Any, named: Config) -> Any:
        if isinstance(part, dict):
            return {key: resolved(each, named) for key, each in part.items()}
        if not isinstance(part, list | tuple):
            return part
        if not (len(part) in (3, 4) and isinstance(part[0], str) and isinstance(part[1], int)):
            return type(part)(resolved(each, named) for each in part)
        named |= resolved(part[3], {}) if part[3:] else {}
        return part[2] if part[0] == _CONSTANT else made[part[0], part[1]][part[2]]

    while waiting:
        left = []
        for layer, call, node in waiting:
            try:
                inputs = resolved(node, named := Config())
            except KeyError:
                left.append((layer, call, node))
                continue
            if isinstance(layer, Operation):
                outputs = layer.applied(inputs, named)
            elif isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and inputs[1:]:
                # Beside a state, Keras 3 does not find the mask for itself.
                own = {"initial_state": inputs[1:], "mask": get_keras_mask(inputs[0])}
                outputs = layer(inputs[0], **own | named)
            else:
                outputs = layer(_unwrapped(inputs), **named)
            made[call] = keras.tree.flatten(outputs)
        if len(left) == len(waiting):
            raise CrosstrainError(
                f'its layer "{left[0][0].name}" takes a tensor that nothing makes'
            )
        waiting = left
    ends = (_unwrapped(resolved(config[key], {})) for key in ("input_layers", "output_layers"))
    return keras.Model(*ends, name=config.get("name"))


def _unwrapped(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) and len(tensors) == 1 else tensors
