"""Keras 3."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from crosstrain.port.program import Op, Unwritable, leaves
from crosstrain.port.starts import GLOROT, ONES, ZEROS, Start, Tensor
from crosstrain.port.syntax import code, literal
from crosstrain.port.targets.arrays import WithOptions, attention, numpy_forms
from crosstrain.port.targets.target import (
    OPERATORS,
    Form,
    Named,
    fans_of,
    filled_in,
    filling,
    flattens,
    made,
    map_rank,
    one_or_each,
    reshaped,
)
from crosstrain.port.weights import Stored, filled

_WINDOW = "strides=stride or 1, padding=padding or 'valid', dilation_rate=dilation or 1"
_BIAS, _AFFINE = "use_bias=has_bias or True", "center=has_bias or True, scale=has_scale or True"
_DTYPES = {"float": "self.compute_dtype", "int": "'int32'", "bool": "'bool'"}
_NORM = {"weight": "gamma", "bias": "beta", "mean": "moving_mean", "variance": "moving_variance"}
_INITIALISERS = ("Constant", "RandomNormal", "RandomUniform", "TruncatedNormal", "VarianceScaling")
_NAMED = {ZEROS: "zeros", ONES: "ones", GLOROT: "glorot_uniform", Start("orthogonal"): "orthogonal"}
for _name, _scale, _mode in (("glorot", 1, "fan_avg"), ("he", 2, "fan_in"), ("lecun", 1, "fan_in")):
    _NAMED[Start("uniform", 0.0, _scale, _mode)] = f"{_name}_uniform"
    _NAMED[Start("truncated_normal", 0.0, _scale, _mode)] = f"{_name}_normal"


def _padding(op: Op) -> str:
    if op.name == "conv_transpose":
        return (
            "same" if any(before > 0 or after > 0 for before, after in op["padding"]) else "valid"
        )
    return "same" if op["padding"] == "same" else "valid"


def _is_depthwise(op: Op) -> bool:
    return op.name == "conv" and 1 < op["groups"] == op["x"].shape[-1] and map_rank(op) < 3


def _operator(name: str) -> Form:
    """TensorFlow's operators do not mix its integers of two widths, as Keras's functions do."""

    def form(op: Op) -> str:
        is_plain = len(op.inputs) < 2 or op.inputs[0].dtype != "int"
        return OPERATORS[name] if is_plain else f"ops.{name.replace('remainder', 'mod')}(a, b)"

    return form


def _pool(template: str) -> Form:
    def form(op: Op) -> Any:
        stride = "" if op["size"] == op["strides"] else "strides=stride, "
        text = template.format(map_rank(op), f"kernel_size, {stride}padding=padding or 'valid'")
        return made(text, op, padding=_padding(op))

    return form


def _resize(op: Op) -> Any:
    is_aligned = op["kind"].endswith("aligned")
    if op["sizes"] is None:
        return made("resize_aligned(x, factor=factor)", op) if is_aligned else None
    if is_aligned or op["kind"] == "nearest":
        return f"resize_{'aligned' if is_aligned else 'nearest'}(x, sizes)"
    return made(
        "ops.image.resize(x, sizes, interpolation=name or 'bilinear')",
        op,
        name=op["kind"].partition("-")[0],
    )


def _upsampling(op: Op) -> Any:
    if op["sizes"] or op["kind"].endswith("aligned"):
        return None
    return made(
        "layers.UpSampling2D(factor, interpolation=name or 'nearest')",
        op,
        name=op["kind"].partition("-")[0],
    )


def _dropout(op: Op) -> Any:
    shape = tuple(1 if axis in op["shared"] else None for axis in range(op["x"].rank))
    if shape[2:] and op["shared"] == tuple(range(1, len(shape) - 1)):
        return f"layers.SpatialDropout{map_rank(op)}D(rate)"
    return made(
        "layers.Dropout(rate, noise_shape=axes or None)", op, axes=shape if op["shared"] else None
    )


def _global_pool(op: Op) -> Any:
    is_global = op["axes"] == tuple(range(1, op["x"].rank - 1))
    kind = "Average" if op.name == "mean" else "Max"
    return (
        f"layers.Global{kind}Pooling{map_rank(op)}D(keepdims=keep or False)" if is_global else None
    )


def _zero_padding(op: Op) -> Any:
    pads = [one_or_each(pair) for pair in op["pads"]]
    is_even = map_rank(op) == 1 or all(isinstance(each, int) for each in pads)
    own = one_or_each(pads) if is_even else op["pads"]
    if op["value"]:
        return made("PoolPadding(padding)", op, padding=own if isinstance(own, int) else op["pads"])
    return made(f"layers.ZeroPadding{map_rank(op)}D(padding)", op, padding=own)


def _pad_layer(op: Op) -> Any:
    if op["mode"] != "constant":
        return made("PadFromInside(padding, name)", op, padding=op["widths"], name=op["mode"])
    first, *pads, last = op["widths"]
    is_map = 0 < len(pads) < 4 and not any((*first, *last))
    return (
        _zero_padding(replace(op, args=op.args | {"pads": tuple(pads)}))
        if is_map and not op["value"]
        else None
    )


def _clip(op: Op) -> str:
    if op["a"] is None:
        return "ops.minimum(x, b)"
    return "ops.maximum(x, a)" if op["b"] is None else "ops.clip(x, a, b)"


def _variance(op: Op) -> str:
    name = "sample_variance" if op["correction"] else "ops.var"
    return f"{name}(x, axis=axes or None, keepdims=keep or False)"


_ACTIVATIONS = {name: name for name in ("relu", "relu6", "silu", "selu", "softplus", "sigmoid")}
_ACTIVATIONS |= {"hard_swish": "hard_swish", "hard_sigmoid": "hard_sigmoid"}
_ARRAY_FORMS = numpy_forms("ops")
_FUNCTIONS: dict[str, Form] = {
    **_ARRAY_FORMS,
    **{name: _operator(name) for name in OPERATORS if name != "pow"},
    **{name: f"ops.{own}(x)" for name, own in _ACTIVATIONS.items()},
    **{name: f"ops.{name}(x)" for name in ("rsqrt", "erf", "stop_gradient")},
    "mish": "keras.activations.mish(x)",
    "gelu": "ops.gelu(x, approximate=approximate or True)",
    "leaky_relu": "ops.leaky_relu(x, slope)",
    "elu": "ops.elu(x, alpha=alpha or 1.0)",
    "variance": _variance,
    "deviation": lambda op: f"safe_sqrt({_variance(op)})",
    "logsumexp": "ops.logsumexp(x, axis=axes or None, keepdims=keep or False)",
    "norm": "safe_sqrt(ops.sum(x**2, axis=axes or None, keepdims=keep or False))",
    "cast": lambda op: f"ops.cast(x, {_DTYPES[op.output.dtype]})",
    "size_as_float": "ops.cast(x, self.compute_dtype)",
    "clip": _clip,
    "softmax": "ops.softmax(x, axis=axis or -1)",
    "log_softmax": "ops.log_softmax(x, axis=axis or -1)",
    "reshape": lambda op: reshaped(op, "ops.reshape(x, shape)", "ops.squeeze(x, axis=axes)"),
    "shape": "ops.shape(x)",
    "shape_of": "ops.shape(x)",
    "one_hot": "ops.one_hot(x, depth, dtype=self.compute_dtype)",
    "top_k": "ops.top_k(x, count)",
    "arg_top_k": "ops.top_k(x, count)[1]",
    "put_along": "put_along(x, index, values)",
    "scatter_add": "add_rows(x, index, rows)",
    "cross_entropy": "ops.sparse_categorical_crossentropy(labels, x, from_logits=True)",
    "attention": attention("ops"),
    "conv": lambda op: made(
        f"ops.conv(x, weight, {_WINDOW})" + (" + bias" if op["bias"] else ""),
        op,
        padding=_padding(op),
    ),
    "max_pool": _pool("ops.max_pool(x, {1})"),
    "avg_pool": _pool("ops.average_pool(x, {1})"),
    "adaptive_pool": lambda op: "adaptive_average(x, sizes)" if op["how"] == "mean" else None,
    "resize": _resize,
    "pad": lambda op: (
        None if op["mode"] in ("edge", "wrap") else filled_in(_ARRAY_FORMS["pad"], op)
    ),
    "pad_same": "pad_same(x, kernel_size, stride, value=value or 0.0)",
    "full": lambda op: filling(op, f"ops.full(shape, value, dtype={_DTYPES[op.output.dtype]})"),
    "uniform": "keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seeds)",
    "normal": "keras.random.normal(shape, dtype=self.compute_dtype, seed=self.seeds)",
    "bernoulli": "keras.random.uniform(shape, seed=self.seeds) < chance",
    "randint": "keras.random.randint(shape, 0, high, seed=self.seeds)",
    "assign": "tensor.assign(x)",
}
_STATELESS: dict[str, Form] = {
    **{name: f"layers.Activation('{name}')" for name in (*_ACTIVATIONS, "tanh", "mish")},
    "relu": "layers.ReLU()",
    "gelu": lambda op: (
        "layers.Activation(ops.gelu)" if op["approximate"] else "layers.Activation('gelu')"
    ),
    "leaky_relu": "layers.LeakyReLU(slope)",
    "elu": "layers.ELU(alpha=alpha or 1.0)",
    "softmax": "layers.Softmax(axis=axis or -1)",
    "reshape": lambda op: "layers.Flatten()" if flattens(op) == 1 else None,
    **dict.fromkeys(("mean", "max"), _global_pool),
    "max_pool": _pool("layers.MaxPooling{}D({})"),
    "avg_pool": _pool("layers.AveragePooling{}D({})"),
    "resize": _upsampling,
    "pad_map": _zero_padding,
    "pad": _pad_layer,
    "dropout": _dropout,
}
_RESERVED = """
    layers name path dtype weights variables trainable input inputs output outputs losses loss
    metrics optimizer call build built compile compiled fit predict evaluate save summary history
    autocast seeds mask training export quantize compute_dtype input_spec stop_training
"""


class Keras(WithOptions):
    name, title, base, tensor_type = "keras", "Keras", "layers.Layer", "Tensor"
    forward, is_training, identity = "call", "training", "layers.Identity()"
    list_form, sequence_form = "items", "keras.Sequential(items)"
    counts_padding, fills_strides = False, True
    resizes = frozenset({"nearest", "nearest-exact", "bilinear", "bilinear-aligned"})
    paddings = dict.fromkeys(("conv", "max_pool", "avg_pool"), ("same",))
    functions, stateless, reserved = _FUNCTIONS, _STATELESS, frozenset(_RESERVED.split())
    keeps_stateless = frozenset({"max_pool", "avg_pool", "resize", "pad_map"})
    words = {"out_channels": "filters", "channels": "filters", "out_features": "units"}
    words |= {"stride": "strides", "has_bias": "use_bias"}
    state = {"seeds": "keras.random.SeedGenerator()"}
    imports = {
        name: f"from keras import {name}"
        for name in ("layers", "ops", "initializers", "regularizers")
    }
    imports |= {name: f"from keras.initializers import {name}" for name in _INITIALISERS}
    imports |= {"keras": "import keras", "tf": "import tensorflow as tf"}
    notes = {
        **dict.fromkeys(
            ("layers.BatchNormalization(epsilon)", "layers.BatchNormalization(momentum)"),
            "Keras's defaults are a momentum of 0.99 and an epsilon of 1e-3.",
        ),
        "layers.LayerNormalization(epsilon)": "Keras's default epsilon is 1e-3.",
        "layers.GroupNormalization(epsilon)": "Keras's default epsilon is 1e-3.",
        "layers.ZeroPadding2D": 'Under a stride, "same" would pad the end more than the start.',
        "ops.gelu(approximate)": "By default `ops.gelu` is the tanh approximation.",
    }
    loading = """
model = Model()
model(example)

for name, value in load_file(path).items():
    variable(model, name).assign(value)
return model
"""

    def transposes(self, op: Op, pads: Any, spans: Sequence[int]) -> bool:
        spare = [span - step for span, step in zip(spans, op["strides"], strict=True)]
        same = tuple((max(n, 0) // 2, n - max(n, 0) // 2) for n in spare)
        return pads in (same, tuple((0, min(n, 0)) for n in spare))

    def tensors(self, op: Op) -> dict[str, Tensor]:
        weights: dict[str, Stored] = op["layer"].weights
        if op.name == "recurrent":
            return self._recurrent_tensors(op, weights)
        if op.name == "rms_norm":
            return {"scale": Tensor(weights.get("weight") or filled(1, op["x"].shape[-1]), ONES)}
        if op.name.endswith("norm"):
            starts = {role: ONES if role in ("weight", "variance") else ZEROS for role in weights}
            return {
                _NORM[k]: Tensor(x, starts[k], is_statistic=k in ("mean", "variance"))
                for k, x in weights.items()
            }
        weight = weights["weight"]
        if op.name == "prelu":
            return {"alpha": Tensor(weight.reshaped(*[1] * map_rank(op), *weight.shape), ZEROS)}
        if op.name == "embedding":
            return {
                "embeddings": Tensor(
                    weight, Start("uniform", 0.0, 0.05 / 3**0.5), fans_of(weight.shape, 0, 1)
                )
            }
        kernel = weight.transposed(*self.kernel_order(len(weight.shape)))
        fans = fans_of(kernel.shape, -2, -1)
        if _is_depthwise(op):
            kernel = kernel.reshaped(
                *kernel.shape[:-2], op["groups"], kernel.shape[-1] // op["groups"]
            )
        found = {"kernel": Tensor(kernel, GLOROT, fans_of(kernel.shape, -2, -1))}
        return found | ({"bias": Tensor(weights["bias"], ZEROS, fans)} if "bias" in weights else {})

    def _recurrent_tensors(self, op: Op, weights: dict[str, Stored]) -> dict[str, Tensor]:
        def update_first(x: np.ndarray) -> np.ndarray:
            reset, update, candidate = np.split(x, 3, -1)
            return np.concatenate([update, reset, candidate], -1)

        found, is_gru = {}, op["kind"] == "gru"
        for side, owner in enumerate(["forward_layer.", "backward_layer."][: op["directions"]]):
            kernels = [
                weights[f"{role}{side}"].transposed(1, 0) for role in ("weight", "recurrent_weight")
            ]
            both = [weights.get(f"{role}{side}") for role in ("bias", "recurrent_bias")]
            biases, zeros = [each for each in both if each], filled(0, kernels[0].shape[1])
            if biases and is_gru and op["reset_after"]:
                if len(biases) == 1:
                    raise Unwritable(op, "this GRU has one bias, and Keras's would train two")

                biases = [
                    Stored.joined("stack", [e or zeros for e in both], lambda *x: np.stack(x))
                ]
            elif len(biases) > 1:
                biases = [biases[0].plus(biases[1])]
            names = {"kernel": GLOROT, "recurrent_kernel": Start("orthogonal"), "bias": ZEROS}
            for (name, default), x in zip(names.items(), (*kernels, *biases), strict=False):
                fans = fans_of(x.shape, 0, 1) if name != "bias" else None
                own = x.then("gates", update_first) if is_gru else x
                found[f"{owner if op['directions'] > 1 else ''}cell.{name}"] = Tensor(
                    own, default, fans
                )
        return found

    def layer(self, op: Op, tensors: Named) -> ast.expr:
        if op.name == "recurrent":
            return self._recurrent(op, tensors)
        rank, parts = map_rank(op), dict[str, Any]()
        keywords = {name: f"{name}_initializer" for name in tensors}
        template = {
            "linear": f"layers.Dense(out_features, {_BIAS})",
            "conv": (
                f"layers.Conv{rank}D(out_channels, kernel_size, {_WINDOW}, groups=groups or 1, "
                f"{_BIAS})"
            ),
            "conv_transpose": (
                f"layers.Conv{rank}DTranspose(out_channels, kernel_size, {_WINDOW}, {_BIAS})"
            ),
            "batch_norm": (
                "layers.BatchNormalization(momentum=momentum or 0.99, epsilon=epsilon or 1e-3, "
                f"{_AFFINE})"
            ),
            "layer_norm": (
                f"layers.LayerNormalization(axis=axes or -1, epsilon=epsilon or 1e-3, {_AFFINE})"
            ),
            "rms_norm": "layers.RMSNormalization(epsilon=epsilon)",
            "group_norm": (
                f"layers.GroupNormalization(groups=groups, epsilon=epsilon or 1e-3, {_AFFINE})"
            ),
            "embedding": "layers.Embedding(vocabulary, features)",
            "prelu": "layers.PReLU(shared_axes=axes or None)",
        }[op.name]
        if op.name in ("conv", "conv_transpose"):
            parts["padding"] = _padding(op)
        if _is_depthwise(op):
            template = (
                f"layers.DepthwiseConv{rank}D(kernel_size, {_WINDOW}, "
                f"depth_multiplier=multiplier or 1, {_BIAS})"
            )
            parts["multiplier"] = tensors["kernel"].stored.shape[-1]
            keywords["kernel"] = "depthwise_initializer"
        elif op.name == "conv_transpose" and op["groups"] > 1:
            raise Unwritable(op, "Keras has no transposed convolution with groups")
        elif op.name == "batch_norm" and op["momentum"] is None:
            parts["momentum"] = 0.99
        elif op.name == "group_norm" and op["groups"] == op["x"].shape[-1]:
            parts["groups"] = literal(-1)
        elif op.name == "layer_norm":
            parts["axes"] = one_or_each(range(-op["count"], 0))
        elif op.name == "prelu":
            is_one = tensors["alpha"].stored.shape[-1] == 1
            parts["axes"] = literal(list(range(1, op["x"].rank - 1 + is_one)) or None)
        elif op.name == "rms_norm":
            keywords = {}
        return self._with_options(made(template, op, **parts), op, tensors, keywords)

    def _with_options(
        self, layer: Any, op: Op, tensors: Named, keywords: dict[str, str]
    ) -> ast.expr:
        layer.keywords += self.starts(tensors, keywords)
        for name, keyword in keywords.items():
            if penalty := _regulariser(tensors[name]):
                layer.keywords.append(
                    ast.keyword(keyword.replace("initializer", "regularizer"), penalty)
                )
        frozen = [name for name, x in tensors.items() if x.is_frozen]
        # Keras puts a batch norm that is not trainable on its stored statistics.
        is_frozen = (
            not any(x.trainable for x in tensors.values()) and op.args.get("momentum") is None
        )
        if tensors:
            layer.keywords += code(
                "f(trainable=trainable or True)", trainable=not is_frozen
            ).keywords
        if frozen and not is_frozen:
            layer.func = code("with_frozen(kind, *name)", kind=layer.func, name=tuple(frozen))
        return layer

    def _recurrent(self, op: Op, tensors: Named) -> ast.expr:
        kind = {"rnn": "SimpleRNN"}.get(op["kind"], op["kind"].upper())
        own = {
            name.removeprefix("forward_layer."): x
            for name, x in tensors.items()
            if "backward" not in name
        }
        options = (
            "activation=activation or 'tanh', use_bias=has_bias or True, "
            "return_sequences=sequences or False"
        )
        options += ", return_state=state or False"
        options += ", zero_output_for_mask=zeros or False, reset_after=reset_after or True"
        sequences, state = self._returned(op)
        is_masked = (
            bool(op["mask"] or op["lengths"]) and not op["repeats"] and op["directions"] == 1
        )
        parts = {
            "sequences": sequences,
            "state": state,
            "zeros": is_masked and sequences,
            "has_bias": "cell.bias" in own,
        }
        keywords = {
            "cell.kernel": "kernel",
            "cell.recurrent_kernel": "recurrent",
            "cell.bias": "bias",
        }
        keywords = {name: f"{keywords[name]}_initializer" for name in own}
        if kind == "LSTM" and (bias := own.get("cell.bias")):
            forgets = np.repeat([0, 1, 0, 0], bias.stored.shape[0] // 4)
            if bias.start.kind == "values" and np.array_equal(bias.values, forgets):
                bias.default = bias.start
            else:
                options += ", unit_forget_bias=False"
        layer = self._with_options(
            made(f"layers.{kind}(hidden_size, {options})", op, **parts), op, own, keywords
        )
        return code("layers.Bidirectional(x)", x=layer) if op["directions"] > 1 else layer

    def _returned(self, op: Op) -> tuple[bool, bool]:
        is_last_alone = not op["returns_sequence"] and op["read"] == (1,) and op["directions"] == 1
        is_last_alone &= not (op["mask"] or op["lengths"]) or not op["state"]
        return (False, False) if is_last_alone else (True, op["returns_state"])

    def call(self, op: Op) -> tuple[Any, Any]:
        is_stored = op.name == "batch_norm" and op["momentum"] is None
        if op.args.get("always") or (is_stored and op["trains"]):
            return f"layer(x, training={not is_stored})", op.output
        if op.name != "recurrent":
            return super().call(op)
        sequences, state = self._returned(op)
        options = ", initial_state=[*states]" if op["state"] else ""
        mask = "mask" if op["mask"] else "ops.arange(ops.shape(x)[1]) < lengths[:, None]"
        options += f", mask={mask}" if op["mask"] or op["lengths"] else ""
        template = made(f"layer(x{options})", op, states=tuple(leaves(op["state"])))
        return template, op.outputs if state else op.outputs[0 if sequences else 1]

    def lone(self, tensor: Tensor) -> ast.expr:
        dtype = {"i": "int32", "b": "bool"}.get(tensor.values.dtype.kind)
        options = "dtype=dtype or None, regularizer=penalty or None, trainable=trainable or True"
        parts = {
            "shape": tensor.shape,
            "dtype": dtype,
            "trainable": literal(tensor.trainable),
        }
        parts |= {
            "start": self.initialiser(tensor, tensor.start),
            "penalty": _regulariser(tensor) or literal(None),
        }
        return code(f"self.add_weight(shape, start, {options})", **parts)

    def initialiser(self, tensor: Tensor, start: Start) -> ast.expr:
        if start in _NAMED:
            return literal(_NAMED[start])
        if start.kind == "values":
            return code("Constant(x)", x=self.values(tensor.values))
        if start.mode:
            kind = "untruncated_normal" if start.kind == "normal" else start.kind
            own = {"scale": literal(start.spread), "name": start.mode, "kind": literal(kind)}
            return code("VarianceScaling(scale, name, kind)", **own)
        size = start.parameter
        template = {
            "constant": "Constant(mean)",
            "uniform": "RandomUniform(-bound, bound)"
            if not start.mean
            else "RandomUniform(low, high)",
            "normal": "RandomNormal(mean=mean or 0.0, stddev=std)",
            "truncated_normal": "TruncatedNormal(mean=mean or 0.0, stddev=std)",
        }[start.kind]
        parts = {
            "mean": start.mean,
            "std": size,
            "bound": size,
            "low": start.mean - size,
            "high": start.mean + size,
        }
        return code(f"{template}", **parts)


def _regulariser(tensor: Tensor) -> ast.expr | None:
    kind = "L1L2(l1, l2)" if tensor.l1 and tensor.l2 else "L1(l1)" if tensor.l1 else "L2(l2)"
    return (
        code(f"regularizers.{kind}", l1=tensor.l1, l2=tensor.l2) if tensor.l1 or tensor.l2 else None
    )
