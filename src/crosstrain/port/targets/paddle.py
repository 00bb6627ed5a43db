"""PaddlePaddle."""

import ast
import math
from collections.abc import Callable
from typing import Any

from crosstrain.port.program import Op, Unwritable, Value, leaves
from crosstrain.port.source.resizing import KINDS
from crosstrain.port.starts import GLOROT, ONES, ZEROS, Start, Tensor
from crosstrain.port.syntax import attribute, code, comment, literal, statements
from crosstrain.port.targets.eager import (
    Eager,
    adaptive_pool,
    even,
    extreme,
    is_instance_norm,
    is_map_pad,
    last_first,
    pad_from_inside,
    reshape,
    resize,
)
from crosstrain.port.targets.target import (
    SHARED,
    Form,
    Named,
    filling,
    flattens,
    has_usual_scale,
    made,
    map_rank,
    one_or_each,
    penalty_method,
    penalty_of,
    selector,
)
from crosstrain.port.weights import filled

_WINDOW = "stride=stride or 1, padding=padding or 0, dilation=dilation or 1, groups=groups or 1"
_CONV = f"in_channels, out_channels, kernel_size, {_WINDOW}, bias_attr=bias_attr or None"
_AFFINE = "weight_attr=weight_attr or None, bias_attr=bias_attr or None"
_DTYPES = {"float": "paddle.get_default_dtype()", "int": "'int64'", "bool": "'bool'"}


def _padding(op: Op) -> Any:
    if (pads := op["padding"]) == "same":
        return "SAME"
    is_even = all(before == after for before, after in pads)
    return even(pads) if is_even else tuple(width for pair in pads for width in pair)


def _listed(template: str) -> Callable[[Op], str]:
    """Paddle takes a shape as a list."""
    return lambda op: (
        template
        if isinstance(op["shape"], Value)
        else template.replace("shape,", "[*shape],").replace("(shape)", "([*shape])")
    )


def _where(op: Op) -> Any:
    """`paddle.where` would make a float64 of a number."""
    numbers = [name for name in "ab" if not isinstance(op[name], Value)]
    if numbers == ["a"] and op["b"].shape == op.output.shape:
        return "b.masked_fill(condition, a)"
    if numbers == ["b"] and op["a"].shape == op.output.shape:
        return "a.masked_fill(~condition, b)"
    full = f"paddle.full([], value, {_DTYPES[op.output.dtype]})"
    return made(
        "paddle.where(condition, a, b)", op, **{k: code(full, value=op[k]) for k in numbers}
    )


def _pool(template: str) -> Form:
    def form(op: Op) -> Any:
        options = "padding=padding or 0, ceil_mode=rounds_up or False"
        if op.name == "avg_pool":
            options += ", exclusive=exclusive or True"
        stride = "" if op["size"] == op["strides"] else "stride=stride, "
        text = template.format(map_rank(op), f"kernel_size, {stride}{options}")
        is_counted = op["counts_padding"] and _padding(op) != 0
        return made(text, op, padding=_padding(op), exclusive=not is_counted)

    return form


def _pad(op: Op) -> Any:
    if op.args.get("mode", "constant") != "constant":
        return pad_from_inside(op, "F.pad(x, padding, mode=name)")
    is_map = op.name == "pad_map"
    widths = last_first(op["pads"]) if is_map else tuple(leaves(op["widths"]))
    return made("F.pad(x, [*shape], value=value or 0.0)", op, shape=widths)


def _attention(op: Op) -> Any:
    rate = ", dropout_p=rate, training=self.training" if op["rate"] else ""
    return f"F.scaled_dot_product_attention(query, key, value, is_causal=causal or False{rate})"


def _dropout(start: str, end: str = "") -> Form:
    def form(op: Op) -> Any:
        if bool(end) != bool(op.args.get("always")):
            return None
        varying = [axis for axis in range(op["x"].rank) if axis not in op["shared"]]
        axes = literal(varying if op["shared"] else None)
        return made(f"{start}rate, axis=axes or None{end})", op, axes=axes)

    return form


def _variance(outer: str) -> Form:
    template = outer.format("x.var(axis=axes or None, unbiased=y or True, keepdim=keep or False)")
    return lambda op: made(template, op, y=literal(bool(op["correction"])))


def _global_pool(op: Op) -> Any:
    is_global = op["axes"] == tuple(range(2, op["x"].rank)) and op["keep"]
    return f"nn.AdaptiveAvgPool{map_rank(op)}D(1)" if is_global else None


_SAME = "abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh asin acos atan floor round"
_ACTIVATIONS = {"relu": "ReLU", "relu6": "ReLU6", "silu": "Silu", "selu": "SELU", "mish": "Mish"}
_ACTIVATIONS |= {"hard_swish": "Hardswish", "hard_sigmoid": "Hardsigmoid", "softplus": "Softplus"}
_ACTIVATIONS |= {"sigmoid": "Sigmoid"}
_REDUCTIONS = {"max": "amax", "min": "amin"}
_REDUCTIONS |= {name: name for name in ("sum", "mean", "prod", "logsumexp", "any", "all")}
_FUNCTIONS: dict[str, Form] = {
    **SHARED,
    **{name: f"paddle.{name}(x)" for name in _SAME.split()},
    **{name: f"F.{name.replace('_', '')}(x)" for name in _ACTIVATIONS},
    **{
        name: f"x.{own}(axis=axes or None, keepdim=keep or False)"
        for name, own in _REDUCTIONS.items()
    },
    "variance": _variance("{}"),
    "deviation": _variance("safe_sqrt({})"),
    "norm": "paddle.linalg.vector_norm(x, axis=axes or None, keepdim=keep or False)",
    "gelu": "F.gelu(x, approximate=approximate or False)",
    "leaky_relu": "F.leaky_relu(x, slope)",
    "elu": "F.elu(x, alpha=alpha or 1.0)",
    "is_nan": "x.isnan()",
    "stop_gradient": "x.detach()",
    "cast": lambda op: f"x.astype({_DTYPES[op.output.dtype]})",
    "size_as_float": "x",
    "maximum": extreme("paddle.maximum(a, b)", "a.clip(min=b)"),
    "minimum": extreme("paddle.minimum(a, b)", "a.clip(max=b)"),
    "clip": "x.clip(min=a or None, max=b or None)",
    "where": _where,
    "softmax": "F.softmax(x, axis=axis or -1)",
    "log_softmax": "F.log_softmax(x, axis=axis or -1)",
    "argmax": "x.argmax(axis=axis)",
    "cumsum": "x.cumsum(axis=axis)",
    "reshape": reshape("[*x_parts]", "[*shape]"),
    "transpose": lambda op: "x.T" if op["x"].rank == 2 else "x.transpose([*order])",
    "expand": _listed("x.expand(shape)"),
    "concat": "paddle.concat([*xs], axis=axis)",
    "stack": "paddle.stack([*xs], axis=axis)",
    "split": lambda op: f"x.split({'sizes' if op['sizes'] else len(op.outputs)}, axis=axis)",
    "unbind": "x.unbind(axis=axis)",
    "flip": "x.flip([*axes])",
    "roll": "x.roll(shifts, axis=axes)",
    "repeat": "x.repeat_interleave(count, axis=axis)",
    "tile": "x.tile(counts)",
    "pad": _pad,
    "pad_map": _pad,
    "take": lambda op: (
        "x.index_select(index, axis=axis)"
        if op["index"].rank == 1
        else "x[" + ":, " * op["axis"] + "index]"
    ),
    "take_along": "x.take_along_axis(index, axis=axis)",
    "put_along": "x.put_along_axis(index, values, axis=-1, broadcast=False)",
    "scatter_add": "x.put_along_axis(index[..., None].expand_as(rows), rows, 1, reduce='add')",
    "one_hot": "F.one_hot(x, depth).astype(paddle.get_default_dtype())",
    "top_k": "x.topk(count)",
    "arg_top_k": "x.argsort(descending=True, stable=True)[..., :count]",
    "cross_entropy": "-F.log_softmax(x).take_along_axis(labels[..., None], axis=-1).squeeze(-1)",
    "einsum": "paddle.einsum(equation, *xs)",
    "attention": _attention,
    "linear": "F.linear(x, weight, bias=bias or None)",
    "conv": lambda op: made(
        f"F.conv{map_rank(op)}d(x, weight, bias=bias or None, {_WINDOW})", op, padding=_padding(op)
    ),
    "max_pool": _pool("F.max_pool{}d(x, {})"),
    "avg_pool": _pool("F.avg_pool{}d(x, {})"),
    "adaptive_pool": adaptive_pool(),
    "resize": resize("F.interpolate(x, "),
    "dropout": _dropout("F.dropout(x, ", ", training=True"),
    "arange": "paddle.arange(length)",
    "triangle": "paddle.ones([rows, columns], 'bool').tril(diagonal=offset or 0)",
    "full": lambda op: _listed(
        filling(op, f"paddle.full(shape, value, {_DTYPES[op.output.dtype]})")
    )(op),
    "uniform": _listed("paddle.rand(shape)"),
    "normal": _listed("paddle.randn(shape)"),
    "bernoulli": _listed("paddle.rand(shape) < chance"),
    "randint": lambda op: "paddle.randint(0, high, shape)",
    "assign": "paddle.assign(x.detach(), tensor)",
}
_STATELESS: dict[str, Form] = {
    **{name: f"nn.{own}()" for name, own in _ACTIVATIONS.items()},
    "tanh": "nn.Tanh()",
    "gelu": "nn.GELU(approximate=approximate or False)",
    "leaky_relu": "nn.LeakyReLU(slope)",
    "elu": "nn.ELU(alpha=alpha or 1.0)",
    "softmax": "nn.Softmax(axis=axis or -1)",
    "log_softmax": "nn.LogSoftmax(axis=axis or -1)",
    "reshape": lambda op: "nn.Flatten()" if flattens(op) == 1 else None,
    "mean": _global_pool,
    "max_pool": _pool("nn.MaxPool{}D({})"),
    "avg_pool": _pool("nn.AvgPool{}D({})"),
    "adaptive_pool": adaptive_pool("D"),
    "resize": resize("nn.Upsample("),
    "pad_map": lambda op: made(
        f"nn.Pad{map_rank(op)}D([*shape], value=value or 0.0)", op, shape=last_first(op["pads"])
    ),
    "pad": lambda op: (
        pad_from_inside(op, f"nn.Pad{map_rank(op)}D(padding, mode=name or 'constant')")
        if is_map_pad(op)
        else None
    ),
    "pad_same": "PadSame(kernel_size, stride, value=value or 0.0)",
    "dropout": _dropout("nn.Dropout("),
}
_RESERVED = """
    training forward train eval to float apply children parameters buffers sublayers state_dict
    astype full_name backward penalty clear_gradients set_state_dict modules type cpu cuda half
"""


class Paddle(Eager):
    name, title, base, tensor_type = "paddle", "Paddle", "nn.Layer", "Tensor"
    resizes = frozenset(KINDS) - {"nearest-exact"}
    paddings = {"conv": ("even", "any", "same", "undilated")}
    paddings |= dict.fromkeys(("max_pool", "avg_pool"), ("even", "same"))
    functions, stateless, reserved = _FUNCTIONS, _STATELESS, frozenset(_RESERVED.split())
    keeps_stateless = frozenset({"max_pool", "avg_pool", "adaptive_pool", "resize"})
    list_form, statistics, slope = "nn.LayerList(items)", ("_mean", "_variance"), "_weight"
    each_layer, freezing = "self.sublayers()", "tensor.stop_gradient = True"
    imports = {
        "paddle": "import paddle",
        "F": "import paddle.nn.functional as F",
        "nn": "from paddle import nn",
        "Tensor": "from paddle import Tensor",
        "initializer": "from paddle.nn import initializer",
    }
    notes = {
        **{f"nn.BatchNorm{n}D(epsilon)": "Paddle's default epsilon is 1e-5." for n in "123"},
        **{f"nn.BatchNorm{n}D(momentum)": "Paddle's default momentum is 0.9." for n in "123"},
        "nn.LayerNorm(epsilon)": "Paddle's default epsilon is 1e-5.",
        "nn.GroupNorm(epsilon)": "Paddle's default epsilon is 1e-5.",
        "nn.AvgPool2D(exclusive)": "By default Paddle leaves the padding out of an average.",
        "F.gelu(approximate)": "Paddle's default GELU is the exact one.",
        "paddle.regularizer.L2Decay": "This adds its factor times the weight to the gradient.",
    }
    loading = """
model = Model()
state = model.state_dict()
for name, value in load_file(path).items():
    state[name].set_value(value)
model.eval()
return model
"""

    def attends(self, op: Op) -> bool:
        return has_usual_scale(op) and op["mask"] is None

    def default(self, op: Op, role: str) -> Start | None:
        if role == "bias":
            return ZEROS
        if op.name == "conv":
            # Paddle counts all of the input's channels, whatever the groups.
            is_depthwise = op["groups"] == op.output.shape[1] == op["x"].shape[1] > 1
            return (
                Start("normal", 0.0, 2, "fan_out")
                if is_depthwise
                else Start("normal", 0.0, 2 / op["groups"], "fan_in")
            )
        return GLOROT

    def tensors(self, op: Op) -> dict[str, Tensor]:
        found = super().tensors(op)
        for tensor in found.values() if op.name == "layer_norm" and op["count"] > 1 else ():
            tensor.stored = tensor.stored.reshaped(math.prod(tensor.stored.shape))
        if op.name != "group_norm" or "weight" in found or (is_instance_norm(op) and not found):
            return found
        # Without a scale, Paddle's group norm gives its input a wrong gradient.
        return {"weight": Tensor(filled(1, op["x"].shape[1]), ONES), **found}

    def needs(self, op: Op, role: str) -> bool:
        return op.name == "batch_norm"

    def layer(self, op: Op, tensors: Named) -> ast.expr:
        rank = map_rank(op)
        parts: dict[str, Any] = {
            f"{e}_attr": None if e in tensors else False for e in ("weight", "bias")
        }
        if op.name == "conv":
            parts["padding"] = _padding(op)
        elif op.name == "conv_transpose":
            extra = one_or_each([before - after for before, after in op["padding"]])
            parts |= {"padding": even(op["padding"]), "output_padding": extra}
        elif op.name == "batch_norm":
            is_stored = op["momentum"] is None
            parts |= {"momentum": 0.9 if is_stored else op["momentum"], "frozen": is_stored or None}
        elif op.name == "layer_norm" and op["count"] > 1:
            parts["features"] = op["x"].shape[-op["count"] :]
        elif op.name == "prelu":
            parts["channels"] = tensors[self.slope].stored.shape[0]
        elif op.name == "recurrent":
            return self._recurrent(op)
        templates = {
            "linear": "nn.Linear(in_features, out_features, bias_attr=bias_attr or None)",
            "conv": f"nn.Conv{rank}D({_CONV})",
            "conv_transpose": (
                f"nn.Conv{rank}DTranspose({_CONV}, output_padding=output_padding or 0)"
            ),
            "batch_norm": (
                f"nn.BatchNorm{max(rank, 1)}D(channels, momentum=momentum or 0.9, "
                f"epsilon=epsilon or 1e-5, {_AFFINE}, use_global_stats=frozen or None)"
            ),
            "layer_norm": f"nn.LayerNorm(features, epsilon=epsilon or 1e-5, {_AFFINE})",
            "rms_norm": "RMSNorm(features, epsilon, has_scale=has_scale or True)",
            "group_norm": f"nn.GroupNorm(groups, channels, epsilon=epsilon or 1e-5, {_AFFINE})",
            "embedding": "nn.Embedding(vocabulary, features)",
            "prelu": "nn.PReLU(channels)",
        }
        if is_instance_norm(op) and not tensors:
            template = f"nn.InstanceNorm{rank}D(channels, epsilon=epsilon or 1e-5, {_AFFINE})"
            return made(template, op, **parts)
        return made(templates[op.name], op, **parts)

    def _recurrent(self, op: Op) -> ast.expr:
        if op["activation"] not in (("tanh", "relu") if op["kind"] == "rnn" else ("tanh",)):
            raise Unwritable(op, f"Paddle's {op['kind'].upper()} has no {op['activation']}")
        kind = {"rnn": "SimpleRNN"}.get(op["kind"], op["kind"].upper())
        options = "direction=direction or 'forward', activation=activation or 'tanh'"
        direction = "bidirectional" if op["directions"] > 1 else "forward"
        return made(f"nn.{kind}(in_features, hidden_size, {options})", op, direction=direction)

    def closing(self, tensors: Named) -> list[ast.stmt]:
        kinds = ("nn.LSTM", "nn.GRU", "nn.SimpleRNN")
        frozen = (name for name, x in tensors.items() if x.is_frozen and x.layer_type in kinds)
        layers = dict.fromkeys(tuple(name.split(".")[:-1]) for name in frozen)
        found = [comment("Paddle's fused kernel has no gradient where a tensor is frozen.")]
        for path in layers:
            found += statements(
                "layer.could_use_cudnn = False", layer=attribute(code("self"), path)
            )
        return super().closing(tensors) + found * bool(layers)

    def lone(self, tensor: Tensor) -> ast.expr:
        if not tensor.trainable and tensor.start.kind == "values":
            return code("paddle.to_tensor(x)", x=self.values(tensor.values))
        own = {"shape": tensor.shape, "x": self._initialiser(tensor)}
        if tensor.trainable:
            return code("self.create_parameter([*shape], default_initializer=x)", **own)
        attr = "paddle.ParamAttr(initializer=x, trainable=False)"
        return code(f"self.create_parameter([*shape], attr={attr})", **own)

    def assignment(self, name: str, made: ast.expr) -> ast.stmt:
        if isinstance(made, ast.Call) and ast.unparse(made.func) == "paddle.to_tensor":
            return statements("self.register_buffer(name, x)", name=name, x=made)[0]
        return super().assignment(name, made)

    def starting(self, tensor: Tensor, place: ast.expr) -> list[ast.stmt]:
        return statements("start(x)", start=self._initialiser(tensor, literal), x=place)

    def _initialiser(self, tensor: Tensor, fixed: Any = lambda value: value) -> ast.expr:
        start = tensor.own_start
        if start.kind == "values":
            return code("initializer.Assign(np.array(x, 'float32'))", x=self.values(tensor.values))
        is_plain = start.kind != "truncated_normal"
        if is_plain and (start.spread, start.mode) == (1, "fan_avg"):
            return code(f"initializer.Xavier{start.kind.title()}()")
        if is_plain and start.spread == 2 and start.mode in ("fan_in", "fan_out"):
            template = f"initializer.Kaiming{start.kind.title()}(mode=name or 'fan_in')"
            return code(template, name=start.mode)
        if start.mode:
            own = {"scale": literal(start.spread), "name": start.mode, "kind": literal(start.kind)}
            return code("VarianceScaling(scale, name, kind)", **own)
        size = start.parameter
        parts = {
            "mean": start.mean,
            "std": size,
            "low": start.mean - size,
            "high": start.mean + size,
        }
        template = {
            "constant": "Constant(mean)",
            "uniform": "Uniform(low, high)",
            "normal": "Normal(mean=mean or 0.0, std=std)",
            "truncated_normal": "TruncatedNormal(mean=mean or 0.0, std=std, a=low, b=high)",
            "orthogonal": "Orthogonal()",
        }[start.kind]
        if start.kind == "truncated_normal":
            parts |= {"low": start.mean - 2 * size, "high": start.mean + 2 * size}
        return code(f"initializer.{template}", **{k: fixed(e) for k, e in parts.items()})

    def regularising(self, tensors: Named) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        parameters = [name for name, x in tensors.items() if not x.is_statistic]
        for l1, l2 in dict.fromkeys((x.l1, x.l2) for x in tensors.values() if x.l1 or x.l2):
            names = [name for name, x in tensors.items() if (x.l1, x.l2) == (l1, l2)]
            template = f"tensor.regularizer = paddle.regularizer.{'L2' if l2 else 'L1'}Decay(x)"
            body = statements(template, x=literal(2 * l2 or l1))
            found.append(ast.If(selector(names, parameters), body, []))
        return found

    def penalty(self, tensors: Named) -> ast.stmt | None:
        terms = {"l1": "tensor.abs().sum()", "l2": "tensor.square().sum()"}
        total = penalty_of(tensors, "self.named_parameters()", terms)
        note = "The value of the weights' penalty, whose gradient the optimizer adds."
        return penalty_method(total, "Tensor", note)
