"""PyTorch."""

import ast
from collections.abc import Callable
from typing import Any

from crosstrain.port.program import Op, Unwritable, Value
from crosstrain.port.source.resizing import KINDS
from crosstrain.port.starts import GLOROT, TORCH_DEFAULT, Start, Tensor
from crosstrain.port.syntax import code, literal, statements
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
    reversed_pads,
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
    swap_of,
)

_WINDOW = "stride=stride or 1, padding=padding or 0, dilation=dilation or 1, groups=groups or 1"
_CONV = "in_channels, out_channels, kernel_size, " + _WINDOW
_LIKE = "dtype=like.dtype, device=like.device"


def _maker(template: str) -> Callable[[Op], str]:
    """A new tensor takes its device, and if it can its type, from one that is at hand."""

    def form(op: Op) -> str:
        is_alike = op.output.dtype == op["like"].dtype == "float"
        return template.format(_LIKE if is_alike else "device=like.device")

    return form


def _full(op: Op) -> str:
    """Without a type, `zeros` would give floats, where `full` follows its value."""
    template = _maker("torch.full(shape, value, {})")(op)
    return filling(op, template) if op.output.dtype == "float" else template


def _transpose(op: Op) -> Any:
    if op["x"].rank == 2:
        return "x.T"
    return (
        made("x.transpose(*order)", op, order=swap)
        if (swap := swap_of(op))
        else "x.permute(*order)"
    )


def _pool(template: str) -> Form:
    def form(op: Op) -> Any:
        options = "padding=padding or 0, ceil_mode=rounds_up or False"
        if op.name == "avg_pool" and set(op["padding"]) != {(0, 0)}:
            options += ", count_include_pad=counts_padding or True"
        stride = "" if op["size"] == op["strides"] else "stride=stride, "
        text = template.format(map_rank(op), f"kernel_size, {stride}{options}")
        return made(text, op, padding=even(op["padding"]))

    return form


def _pad(op: Op) -> Any:
    if op.args.get("mode", "constant") != "constant":
        return pad_from_inside(op, "F.pad(x, padding, mode=name)")
    widths = reversed_pads(op["pads" if op.name == "pad_map" else "widths"])
    return made("F.pad(x, padding, value=value or 0.0)", op, padding=widths)


def _pad_layer(op: Op) -> Any:
    widths = last_first(op["pads"])
    kind = "ConstantPad{}d(padding, value)" if op["value"] else "ZeroPad{}d(padding)"
    return made("nn." + kind.format(map_rank(op)), op, padding=one_or_each(widths))


def _map_pad_layer(op: Op) -> Any:
    if not is_map_pad(op):
        return None
    kind = {"reflect": "Reflection", "edge": "Replication", "wrap": "Circular", "constant": "Zero"}
    padding = one_or_each(last_first(op["widths"][2:]))
    return made(f"nn.{kind[op['mode']]}Pad{map_rank(op)}d(padding)", op, padding=padding)


def _attention(op: Op) -> Any:
    rate = ", dropout_p=rate if self.training else 0.0" if op["rate"] else ""
    options = f"attn_mask=mask or None{rate}, is_causal=causal or False, scale=scale or None"
    template = f"F.scaled_dot_product_attention(query, key, value, {options})"
    return made(template, op, scale=None if has_usual_scale(op) else op["scale"])


def _dropout(op: Op) -> Any:
    shared, rank = op["shared"], op["x"].rank
    if op.args.get("always"):
        return None
    if shared == tuple(range(2, rank)) and shared:
        return f"nn.Dropout{rank - 2}d(rate)"
    if shared == tuple(range(1, rank)) and shared:
        return "DropPath(rate)"
    return made("SharedDropout(rate, axes)", op, axes=shared) if shared else "nn.Dropout(rate)"


def _cross_entropy(options: str) -> Form:
    return lambda op: (
        f"F.cross_entropy({'x.movedim(-1, 1)' if map_rank(op) else 'x'}, labels, {options})"
    )


def _global_pool(op: Op) -> Any:
    is_global = op["axes"] == tuple(range(2, op["x"].rank)) and op["keep"]
    return f"nn.AdaptiveAvgPool{map_rank(op)}d(1)" if is_global else None


_SAME = (
    "abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh asin acos atan floor round sigmoid"
)
_ACTIVATIONS = {"relu": "ReLU", "relu6": "ReLU6", "silu": "SiLU", "selu": "SELU", "mish": "Mish"}
_ACTIVATIONS |= {"hard_swish": "Hardswish", "hard_sigmoid": "Hardsigmoid", "softplus": "Softplus"}
_REDUCTIONS = {"max": "amax", "min": "amin"}
_REDUCTIONS |= {name: name for name in ("sum", "mean", "prod", "logsumexp", "any", "all")}
_FUNCTIONS: dict[str, Form] = {
    **SHARED,
    **{name: f"torch.{name}(x)" for name in _SAME.split()},
    **{name: f"F.{name.replace('_', '')}(x)" for name in _ACTIVATIONS},
    **{
        name: f"x.{own}(dim=axes or None, keepdim=keep or False)"
        for name, own in _REDUCTIONS.items()
    },
    "first_max": "x.max(dim=axes, keepdim=keep or False).values",
    "variance": "x.var(dim=axes or None, correction=correction or 1, keepdim=keep or False)",
    "deviation": "x.std(dim=axes or None, correction=correction or 1, keepdim=keep or False)",
    "norm": "torch.linalg.vector_norm(x, dim=axes or None, keepdim=keep or False)",
    "gelu": lambda op: "F.gelu(x, approximate='tanh')" if op["approximate"] else "F.gelu(x)",
    "leaky_relu": "F.leaky_relu(x, slope)",
    "elu": "F.elu(x, alpha=alpha or 1.0)",
    "is_nan": "x.isnan()",
    "stop_gradient": "x.detach()",
    "cast": lambda op: f"x.{op.output.dtype.replace('int', 'long')}()",
    "size_as_float": "x",
    "maximum": extreme("torch.maximum(a, b)", "a.clamp(min=b)"),
    "minimum": extreme("torch.minimum(a, b)", "a.clamp(max=b)"),
    "clip": "x.clamp(min=a or None, max=b or None)",
    "where": "torch.where(condition, a, b)",
    "softmax": "x.softmax(dim=axis)",
    "log_softmax": "x.log_softmax(dim=axis)",
    "argmax": "x.argmax(dim=axis)",
    "cumsum": "x.cumsum(dim=axis)",
    "reshape": reshape("x_parts", "*shape"),
    "transpose": _transpose,
    "expand": lambda op: (
        "x.expand(shape)"
        if isinstance(op["shape"], Value)
        else made(
            "x.expand(*shape)",
            op,
            shape=tuple(-1 if e else n for n, e in zip(op["shape"], op["own"], strict=True)),
        )
    ),
    "concat": "torch.cat([*xs], dim=axis)",
    "stack": "torch.stack([*xs], dim=axis)",
    "split": lambda op: (
        "x.split(sizes, dim=axis)" if op["sizes"] else f"x.chunk({len(op.outputs)}, dim=axis)"
    ),
    "unbind": "x.unbind(dim=axis)",
    "flip": "x.flip(*axes)",
    "roll": "x.roll(shifts, dims=axes)",
    "repeat": "x.repeat_interleave(count, dim=axis)",
    "tile": "x.tile(counts)",
    "pad": _pad,
    "pad_map": _pad,
    "take": lambda op: "x[" + ":, " * op["axis"] + "index]",
    "take_along": "x.take_along_dim(index, dim=axis)",
    "put_along": "x.scatter(-1, index, values)",
    "scatter_add": "x.scatter_add(1, index[..., None].expand_as(rows), rows)",
    "one_hot": "F.one_hot(x, depth).float()",
    "top_k": "x.topk(count)",
    "arg_top_k": "x.argsort(dim=-1, descending=True, stable=True)[..., :count]",
    "cross_entropy": _cross_entropy("reduction='none'"),
    "mean_cross_entropy": _cross_entropy(
        "ignore_index=ignored or -100, label_smoothing=smoothing or 0.0"
    ),
    "einsum": "torch.einsum(equation, *xs)",
    "attention": _attention,
    "linear": "F.linear(x, weight, bias=bias or None)",
    "conv": lambda op: made(
        f"F.conv{map_rank(op)}d(x, weight, bias=bias or None, {_WINDOW})",
        op,
        padding=even(op["padding"]),
    ),
    "max_pool": _pool("F.max_pool{}d(x, {})"),
    "avg_pool": _pool("F.avg_pool{}d(x, {})"),
    "adaptive_pool": adaptive_pool(),
    "resize": resize("F.interpolate(x, "),
    "dropout": lambda op: None if op["shared"] else "F.dropout(x, rate, training=True)",
    "arange": "torch.arange(length, device=like.device)",
    "triangle": (
        "torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril(diagonal=offset or 0)"
    ),
    "full": _full,
    "uniform": _maker("torch.rand(shape, {})"),
    "normal": _maker("torch.randn(shape, {})"),
    "bernoulli": _maker("torch.rand(shape, {}) < chance"),
    "randint": _maker("torch.randint(high, shape, {})"),
    "assign": "tensor.data.copy_(x.detach())",
}
_STATELESS: dict[str, Form] = {
    **{name: f"nn.{own}()" for name, own in _ACTIVATIONS.items()},
    "sigmoid": "nn.Sigmoid()",
    "tanh": "nn.Tanh()",
    "gelu": lambda op: "nn.GELU(approximate='tanh')" if op["approximate"] else "nn.GELU()",
    "leaky_relu": "nn.LeakyReLU(slope)",
    "elu": "nn.ELU(alpha=alpha or 1.0)",
    "softmax": "nn.Softmax(dim=axis)",
    "log_softmax": "nn.LogSoftmax(dim=axis)",
    "reshape": lambda op: "nn.Flatten()" if flattens(op) == 1 else None,
    "mean": _global_pool,
    "max_pool": _pool("nn.MaxPool{}d({})"),
    "avg_pool": _pool("nn.AvgPool{}d({})"),
    "adaptive_pool": adaptive_pool("d"),
    "resize": resize("nn.Upsample("),
    "pad_map": _pad_layer,
    "pad": _map_pad_layer,
    "pad_same": "PadSame(kernel_size, stride, value=value or 0.0)",
    "dropout": _dropout,
}
_RESERVED = """
    training forward train eval to cpu cuda float double half type apply modules children parameters
    buffers compile state_dict load_state_dict zero_grad penalty dump_patches bfloat16 xpu ipu mtia
"""


class Torch(Eager):
    name, title, base, tensor_type = "torch", "PyTorch", "nn.Module", "Tensor"
    heads_last, holds_padding_row, resizes = False, True, frozenset(KINDS)
    names_devices = zeroes_blind_queries = True
    paddings = dict.fromkeys(("conv", "max_pool", "avg_pool"), ("even",))
    functions, stateless, reserved = _FUNCTIONS, _STATELESS, frozenset(_RESERVED.split())
    keeps_stateless = frozenset({"max_pool", "avg_pool", "adaptive_pool", "resize"})
    list_form, statistics = "nn.ModuleList(items)", ("running_mean", "running_var")
    each_layer, freezing = "self.modules()", "tensor.requires_grad_(False)"
    imports = {
        "torch": "import torch",
        "F": "import torch.nn.functional as F",
        "nn": "from torch import nn",
        "Tensor": "from torch import Tensor",
        "load_file": "from safetensors.torch import load_file",
    }
    notes = {
        **{
            f"nn.BatchNorm{n}d(momentum)": "PyTorch's momentum is the new batch's share."
            for n in "123"
        },
        **{f"nn.BatchNorm{n}d(eps)": "PyTorch's default epsilon is 1e-5." for n in "123"},
        "nn.LayerNorm(eps)": "PyTorch's default epsilon is 1e-5.",
        "nn.GroupNorm(eps)": "PyTorch's default epsilon is 1e-5.",
        "nn.ZeroPad2d": "A layer's own padding would be the same on both sides.",
        "F.gelu(approximate)": "PyTorch's default GELU is the exact one.",
    }
    loading = "model = Model()\nmodel.load_state_dict(load_file(path))\nreturn model.eval()"

    def matrix_order(self, kind: str) -> tuple[int, ...]:
        return (0, 1)

    def attends(self, op: Op) -> bool:
        return True

    def needs(self, op: Op, role: str) -> bool:
        return op.name in ("batch_norm", "group_norm") or role == "weight"

    def default(self, op: Op, role: str) -> Start | None:
        return Start("normal", 0.0, 1.0) if op.name == "embedding" else TORCH_DEFAULT

    def layer(self, op: Op, tensors: Named) -> ast.expr:
        rank, parts = map_rank(op), dict[str, Any](affine="weight" in tensors)
        if op.name in ("conv", "conv_transpose"):
            extra = one_or_each([before - after for before, after in op["padding"]])
            parts |= {"padding": even(op["padding"]), "output_padding": extra}
        elif op.name == "batch_norm":
            parts["momentum"] = round(1 - (0.9 if op["momentum"] is None else op["momentum"]), 9)
        elif op.name == "layer_norm":
            parts["features"] = (
                op["x"].shape[-op["count"] :] if op["count"] > 1 else op["x"].shape[-1]
            )
            parts["has_bias"] = "bias" in tensors or not tensors
        elif op.name == "prelu":
            parts["channels"] = tensors["weight"].stored.shape[0]
        elif op.name == "recurrent":
            return self._recurrent(op)
        norm = (
            f"nn.BatchNorm{max(rank, 1)}d"
            if op.args.get("momentum") is not None
            else "FrozenBatchNorm"
        )
        templates = {
            "linear": "nn.Linear(in_features, out_features, bias=has_bias or True)",
            "conv": f"nn.Conv{rank}d({_CONV}, bias=has_bias or True)",
            "conv_transpose": (
                f"nn.ConvTranspose{rank}d({_CONV}, output_padding=output_padding or 0, "
                "bias=has_bias or True)"
            ),
            "batch_norm": (
                f"{norm}(channels, eps=epsilon or 1e-5, momentum=momentum or 0.1, "
                "affine=affine or True)"
            ),
            "layer_norm": (
                "nn.LayerNorm(features, eps=epsilon or 1e-5, elementwise_affine=affine or True, "
                "bias=has_bias or True)"
            ),
            "rms_norm": "nn.RMSNorm(features, eps=epsilon, elementwise_affine=affine or True)",
            "group_norm": (
                "nn.GroupNorm(groups, channels, eps=epsilon or 1e-5, affine=affine or True)"
            ),
            "embedding": "nn.Embedding(vocabulary, features, padding_idx=padding or None)",
            "prelu": "nn.PReLU(channels)",
        }
        if is_instance_norm(op):
            template = (
                f"nn.InstanceNorm{rank}d(channels, eps=epsilon or 1e-5, affine=affine or False)"
            )
            return made(template, op, **parts)
        return made(templates[op.name], op, **parts)

    def _recurrent(self, op: Op) -> ast.expr:
        if op["activation"] not in (("tanh", "relu") if op["kind"] == "rnn" else ("tanh",)):
            raise Unwritable(op, f"PyTorch's {op['kind'].upper()} has no {op['activation']}")
        options = "nonlinearity=activation or 'tanh', batch_first=True, bidirectional=both or False"
        template = f"nn.{op['kind'].upper()}(in_features, hidden_size, {options})"
        return made(template, op, both=op["directions"] > 1)

    def lone(self, tensor: Tensor) -> ast.expr:
        start, shape = tensor.start, tensor.shape
        parts = {"shape": shape, "mean": start.mean, "std": start.parameter}
        if start.kind == "values":
            values = code("torch.tensor(x)", x=self.values(tensor.values))
        elif start.kind == "constant":
            kind = {
                0.0: "zeros(*shape)" if shape else "zeros(())",
                1.0: "ones(*shape)" if shape else "ones(())",
            }.get(start.mean, "full(shape, mean)")
            values = code(f"torch.{kind}", **parts)
        elif start.kind == "normal" and not start.mean:
            values = code(
                "torch.randn(*shape) * std" if shape else "torch.randn(()) * std", **parts
            )
        else:
            values = self._initialiser(tensor, code("torch.empty(shape)", **parts))
        if tensor.trainable or (tensor.stored.sources and not tensor.is_statistic):
            return code(
                "nn.Parameter(x, requires_grad=y or True)", x=values, y=literal(tensor.trainable)
            )
        return code("nn.Buffer(x)", x=values)

    def starting(self, tensor: Tensor, place: ast.expr) -> list[ast.stmt]:
        if tensor.start.kind == "values":
            return statements(
                "x.data.copy_(torch.tensor(y))", x=place, y=self.values(tensor.values)
            )
        return [ast.Expr(self._initialiser(tensor, place, literal))]

    def _initialiser(
        self, tensor: Tensor, x: ast.expr, fixed: Any = lambda value: value
    ) -> ast.expr:
        start = tensor.own_start
        size, reach = start.parameter, start.parameter * (1 + (start.kind == "truncated_normal"))
        parts = {
            "mean": start.mean,
            "std": size,
            "low": start.mean - reach,
            "high": start.mean + reach,
        }
        if start == GLOROT._replace(kind=start.kind) and start.kind != "truncated_normal":
            template = f"xavier_{start.kind}_(x)"
        elif (
            start.spread == 2
            and start.mode in ("fan_in", "fan_out")
            and start.kind != "truncated_normal"
        ):
            template = f"kaiming_{start.kind}_(x, mode=name or 'fan_in')"
        elif start.mode:
            own = {"scale": literal(start.spread), "name": start.mode, "kind": literal(start.kind)}
            return code("variance_scaling_(x, scale, name, kind)", x=x, **own)
        else:
            template = {
                "constant": {0.0: "zeros_(x)", 1.0: "ones_(x)"}.get(
                    start.mean, "constant_(x, mean)"
                ),
                "uniform": "uniform_(x, low, high)",
                "normal": "normal_(x, mean=mean or 0.0, std=std)",
                "truncated_normal": "trunc_normal_(x, mean=mean or 0.0, std=std, a=low, b=high)",
                "orthogonal": "orthogonal_(x)",
            }[start.kind]
        return code(
            f"nn.init.{template}", x=x, name=start.mode, **{k: fixed(e) for k, e in parts.items()}
        )

    def penalty(self, tensors: Named) -> ast.stmt | None:
        terms = {"l1": "tensor.abs().sum()", "l2": "tensor.square().sum()"}
        total = penalty_of(tensors, "self.named_parameters()", terms)
        return penalty_method(total, "Tensor")
