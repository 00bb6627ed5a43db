"""Flax, as `nnx` modules."""

import ast
import math
from collections.abc import Sequence
from typing import Any

from crosstrain.port.program import Op, Unwritable
from crosstrain.port.starts import LECUN, ONES, ZEROS, Start, Tensor
from crosstrain.port.syntax import Operand, Setting, code, literal, replaced, statements
from crosstrain.port.targets.arrays import WithOptions, attention, numpy_forms
from crosstrain.port.targets.target import (
    Form,
    Named,
    fans_of,
    filling,
    flattens,
    made,
    one_or_each,
    over_steps,
    penalty_method,
    penalty_of,
    reshaped,
    selector,
    swap_of,
)
from crosstrain.port.weights import Stored, filled

_BIAS, _AFFINE = (
    "use_bias=has_bias or True",
    "use_bias=has_bias or True, use_scale=has_scale or True",
)
_DTYPES = {"float": "float", "int": "int", "bool": "bool"}
_NORM = {"weight": "scale", "bias": "bias", "mean": "mean", "variance": "var"}

_NAMED = {ZEROS: "zeros", ONES: "ones", Start("orthogonal"): "orthogonal()"}
for _name, _scale, _mode in (("glorot", 1, "fan_avg"), ("he", 2, "fan_in"), ("lecun", 1, "fan_in")):
    _NAMED[Start("uniform", 0.0, _scale, _mode)] = f"{_name}_uniform()"
    _NAMED[Start("truncated_normal", 0.0, _scale, _mode)] = f"{_name}_normal()"
_KEY = "self.rngs()"
_VARIANCE = "x.var(axis=axes or None, ddof=correction or 0, keepdims=keep or False)"


def _padding(op: Op) -> Any:
    """A convolution that keeps its input's size takes Flax's default."""
    pads = op["padding"]
    if pads == "same" or (op.name == "conv" and op["is_same"]):
        return "SAME"
    if set(pads) == {(0, 0)}:
        return "VALID"
    is_even = op.name == "conv" and len({width for pair in pads for width in pair}) == 1
    return pads[0][0] if is_even else pads


def _pool(op: Op) -> Any:
    options = "size, strides=strides, padding=padding or 'VALID'"
    if op.name == "avg_pool" and _padding(op) != "VALID":
        options += ", count_include_pad=counts_padding or True"
    return made(
        f"nnx.{op.name}(x, {options})", op, padding=_padding(op), size=Setting(op["size"], "window")
    )


def _as_layer(form: Form) -> Form:
    """`nnx.Sequential` takes any function of one array."""

    def layer(op: Op) -> Any:
        own = form if isinstance(form, str) else form(op)
        own = made(own, op) if isinstance(own, str) else own
        if own is None or len(op.inputs) > 1:
            return None
        if (
            isinstance(own, ast.Call)
            and len(own.args) == 1
            and not own.keywords
            and "nnx" in ast.dump(own.func)
        ):
            return own.func
        return code("lambda x: body", body=_over_x(own))

    return layer


def _over_x(tree: ast.expr) -> ast.expr:
    return replaced(tree, lambda node: ast.Name("x") if isinstance(node, Operand) else node)


def _resize(op: Op) -> Any:
    size = "sizes" if op["sizes"] else "factor=factor"
    if op["kind"].endswith("aligned") or (op["kind"] == "nearest" and op["sizes"]):
        return f"resize_{op['kind'].rpartition('-')[2]}(x, {size})"
    return made(f"resize(x, name, {size})", op, name=op["kind"].partition("-")[0])


def _conv(op: Op) -> Any:
    own = "DHW"[5 - op["x"].rank :]
    options = "rhs_dilation=dilations, dimension_numbers=name, feature_group_count=groups or 1"
    template = f"jax.lax.conv_general_dilated(x, weight, strides, padding, {options})"
    names, padding = (
        (f"N{own}C", f"{own}IO", f"N{own}C"),
        "SAME" if op["padding"] == "same" else op["padding"],
    )
    return made(template + (" + bias" if op["bias"] else ""), op, name=names, padding=padding)


def _transpose(op: Op) -> Any:
    if op["x"].rank == 2:
        return "x.T"
    return (
        made("x.swapaxes(*order)", op, order=swap)
        if (swap := swap_of(op))
        else "x.transpose(*order)"
    )


def _reshape(op: Op) -> Any:
    if op["shape"] and flattens(op) == 1:
        return "x.reshape(len(x), -1)"
    return reshaped(
        op, "x.reshape(*shape)" if op.output.rank else "x.reshape(())", "x.squeeze(axes)"
    )


_ACTIVATIONS = (
    "relu",
    "relu6",
    "silu",
    "selu",
    "softplus",
    "sigmoid",
    "hard_swish",
    "hard_sigmoid",
)
_FUNCTIONS: dict[str, Form] = {
    **numpy_forms("jnp"),
    **{name: f"nnx.{name}(x)" for name in _ACTIVATIONS},
    **{name: f"jax.lax.{name}(x)" for name in ("rsqrt", "erf", "stop_gradient")},
    **{
        name: f"x.{name}(axis=axes or None, keepdims=keep or False)"
        for name in ("sum", "mean", "max", "min")
    },
    "mish": "jax.nn.mish(x)",
    "gelu": "nnx.gelu(x, approximate=approximate or True)",
    "leaky_relu": "nnx.leaky_relu(x, slope)",
    "elu": "nnx.elu(x, alpha=alpha or 1.0)",
    "abs": "absolute(x)",
    "variance": _VARIANCE,
    "deviation": f"safe_sqrt({_VARIANCE})",
    "logsumexp": "nnx.logsumexp(x, axis=axes or None, keepdims=keep or False)",
    "norm": "safe_sqrt((x**2).sum(axis=axes or None, keepdims=keep or False))",
    "cast": lambda op: f"x.astype({op.output.dtype})",
    "size_as_float": "x",
    "clip": "jnp.clip(x, min=a or None, max=b or None)",
    "softmax": "nnx.softmax(x, axis=axis or -1)",
    "log_softmax": "nnx.log_softmax(x, axis=axis or -1)",
    "reshape": _reshape,
    "transpose": _transpose,
    "one_hot": "nnx.one_hot(x, depth)",
    "top_k": "jax.lax.top_k(x, count)",
    "arg_top_k": "jax.lax.top_k(x, count)[1]",
    "put_along": "jnp.put_along_axis(x, index, values, axis=-1, inplace=False)",
    "scatter_add": "x.at[jnp.arange(len(x))[:, None], index].add(rows)",
    "cross_entropy": "-jnp.take_along_axis(nnx.log_softmax(x), labels[..., None], axis=-1)[..., 0]",
    "attention": attention("jax.nn"),
    "conv": _conv,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    "adaptive_pool": lambda op: "adaptive_average(x, sizes)" if op["how"] == "mean" else None,
    "resize": _resize,
    "full": lambda op: filling(
        op, f"jnp.full(shape, value{'' if op.output.dtype == 'float' else f', {op.output.dtype}'})"
    ),
    "uniform": f"jax.random.uniform({_KEY}, shape)",
    "normal": f"jax.random.normal({_KEY}, shape)",
    "bernoulli": f"jax.random.bernoulli({_KEY}, chance, shape)",
    "randint": f"jax.random.randint({_KEY}, shape, 0, high)",
    "assign": "tensor.set_value(jax.lax.stop_gradient(x))",
}
_IN_SEQUENCES = "tanh mish gelu leaky_relu elu softmax log_softmax reshape transpose mean max_pool"
_IN_SEQUENCES += " avg_pool adaptive_pool resize pad_map pad"
_STATELESS: dict[str, Form] = {
    **{name: _as_layer(_FUNCTIONS[name]) for name in (*_ACTIVATIONS, *_IN_SEQUENCES.split())},
    "dropout": lambda op: made(
        "nnx.Dropout(rate, broadcast_dims=axes or (), rngs=rngs)", op, axes=op["shared"]
    ),
}
_RESERVED = (
    "train eval sow perturb iter_modules iter_children set_attributes deterministic rngs penalty"
)


class Flax(WithOptions):
    name, title, base, tensor_type = "flax", "Flax", "nnx.Module", "Array"
    forward, is_training, identity = "__call__", "not self.deterministic", "nnx.identity"
    list_form, sequence_form, takes_rngs = "nnx.List(items)", "nnx.Sequential(*items)", True
    resizes = frozenset({"nearest", "nearest-exact", "bilinear", "bilinear-aligned"})
    paddings = dict.fromkeys(("conv", "max_pool", "avg_pool"), ("even", "any", "same"))
    functions, stateless, reserved = _FUNCTIONS, _STATELESS, frozenset(_RESERVED.split())
    words = {"in_channels": "in_features", "out_channels": "out_features", "channels": "features"}
    words |= {"stride": "strides", "has_bias": "use_bias"}
    state = {"deterministic": "False", "rngs": "rngs.dropout.fork()"}
    imports = {"jax": "import jax", "jnp": "import jax.numpy as jnp", "nnx": "from flax import nnx"}
    imports |= {"initializers": "from flax.nnx import initializers"}
    notes = {
        "nnx.BatchNorm(momentum)": "Flax's default momentum is 0.99.",
        "nnx.BatchNorm(use_fast_variance)": "The fast one loses digits over a small batch.",
        "nnx.BatchNorm(epsilon)": "Flax's default epsilon is 1e-5.",
        **{
            f"nnx.{e}Norm(epsilon)": "Flax's default epsilon is 1e-6."
            for e in ("Layer", "Group", "RMS")
        },
        "nnx.gelu(approximate)": "By default Flax's GELU is the tanh approximation.",
        "nnx.Conv(padding)": 'Under a stride, the default "SAME" pads the end more than the start.',
    }
    loading = """
model = Model(rngs=nnx.Rngs(0))
for name, value in load_file(path).items():
    variable(model, name)[...] = jnp.asarray(value)
model.eval()
return model
"""

    def transposes(self, op: Op, pads: Any, spans: Sequence[int]) -> bool:
        return all(isinstance(width, int) for pair in pads for width in pair)

    def tensors(self, op: Op) -> dict[str, Tensor]:
        weights: dict[str, Stored] = op["layer"].weights
        if op.name == "recurrent":
            return self._recurrent_tensors(op, weights)
        if op.name.endswith("norm"):
            starts = {role: ONES if role in ("weight", "variance") else ZEROS for role in weights}
            flat = {role: x.reshaped(math.prod(x.shape)) for role, x in weights.items()}
            return {
                _NORM[k]: Tensor(x, starts[k], is_statistic=k in ("mean", "variance"))
                for k, x in flat.items()
            }
        weight = weights["weight"]
        if op.name == "prelu":
            return {"slope": Tensor(weight, Start("constant", 0.25))}
        if op.name == "embedding":
            return {
                "embedding": Tensor(
                    weight, Start("normal", 0.0, 1, "fan_out"), fans_of(weight.shape, 0, 1)
                )
            }
        kernel = weight.transposed(*self.kernel_order(len(weight.shape)))
        fans = fans_of(kernel.shape, -2, -1)
        found = {"kernel": Tensor(kernel, LECUN, fans)}
        return found | ({"bias": Tensor(weights["bias"], ZEROS, fans)} if "bias" in weights else {})

    def _recurrent_tensors(self, op: Op, weights: dict[str, Stored]) -> dict[str, Tensor]:
        found = {}
        for side, owner in enumerate(["forward_rnn.", "backward_rnn."][: op["directions"]]):
            cell = f"{owner if op['directions'] > 1 else ''}cell"
            kernels = [
                weights[f"{role}{side}"].transposed(1, 0) for role in ("weight", "recurrent_weight")
            ]
            biases = {
                part: weights.get(f"{role}{side}")
                for part, role in (("i", "bias"), ("h", "recurrent_bias"))
            }
            if not _has_own_cell(op):
                given = [each for each in biases.values() if each] or [
                    filled(0, kernels[0].shape[1])
                ]
                biases = {
                    "h" if op["kind"] == "lstm" else "i": given[0].plus(given[1])
                    if given[1:]
                    else given[0]
                }
            for part, x, default in zip("ih", kernels, (LECUN, Start("orthogonal")), strict=True):
                found[f"{cell}.dense_{part}.kernel"] = Tensor(x, default, fans_of(x.shape, 0, 1))
            for part, bias in biases.items():
                found[f"{cell}.dense_{part}.bias"] = Tensor(
                    bias or filled(0, kernels[0].shape[1]), ZEROS
                )
        return found

    def layer(self, op: Op, tensors: Named) -> ast.expr:
        if op.name == "recurrent":
            return self._recurrent(op, tensors)
        parts: dict[str, Any] = {}
        window = "strides=stride or 1, padding=padding or 'SAME', kernel_dilation=dilation or 1"
        template = {
            "linear": f"nnx.Linear(in_features, out_features, {_BIAS})",
            "conv": (
                f"nnx.Conv(in_channels, out_channels, kernel_size, {window}, "
                f"feature_group_count=groups or 1, {_BIAS})"
            ),
            "conv_transpose": (
                f"nnx.ConvTranspose(in_channels, out_channels, kernel_size, {window}, {_BIAS}, "
                "transpose_kernel=True)"
            ),
            "batch_norm": (
                "nnx.BatchNorm(channels, momentum=momentum or 0.99, epsilon=epsilon or 1e-5, "
                f"{_AFFINE}, use_fast_variance={op['x'].rank > 2} or True)"
            ),
            "layer_norm": (
                f"nnx.LayerNorm(features, epsilon=epsilon or 1e-6, {_AFFINE}, "
                "reduction_axes=axes or -1, feature_axes=axes or -1)"
            ),
            "rms_norm": (
                "nnx.RMSNorm(features, epsilon=epsilon or 1e-6, use_scale=has_scale or True)"
            ),
            "group_norm": f"nnx.GroupNorm(channels, groups, epsilon=epsilon or 1e-6, {_AFFINE})",
            "embedding": "nnx.Embed(vocabulary, features)",
            "prelu": "PReLU(channels)",
        }[op.name]
        if op.name == "conv":
            parts |= {"padding": _padding(op), "kernel_size": tensors["kernel"].stored.shape[:-2]}
        elif op.name == "conv_transpose":
            parts |= self._transposed(op, tensors["kernel"].stored.shape[:-2])
        elif op.name == "batch_norm" and op["momentum"] is None:
            parts["momentum"] = 0.99
        elif op.name == "layer_norm":
            parts["axes"] = one_or_each(range(-op["count"], 0))
            parts["features"] = math.prod(op["x"].shape[-op["count"] :])
        elif op.name == "prelu":
            parts["channels"] = tensors["slope"].stored.shape[0]
        layer = made(template, op, **parts)
        keywords = {name: f"{name}_init" for name in tensors if name not in ("mean", "var")}
        layer.keywords += [*self.starts(tensors, keywords), ast.keyword("rngs", code("rngs"))]
        return layer

    def _transposed(self, op: Op, size: tuple[int, ...]) -> dict[str, Any]:
        if op["groups"] > 1:
            raise Unwritable(op, "Flax has no transposed convolution with groups")
        reaches = [(n - 1) * gap for n, gap in zip(size, op["dilations"], strict=True)]
        pads = tuple((n - a, n - b) for n, (a, b) in zip(reaches, op["padding"], strict=True))
        is_plain = (
            set(op["padding"]) == {(0, 0)} and size == op["strides"] and max(op["dilations"]) == 1
        )
        gaps = op["dilations"] if max(op["dilations"]) > 1 else 1
        return {
            "kernel_size": size,
            "stride": op["strides"],
            "dilation": gaps,
            "padding": "SAME" if is_plain else pads,
        }

    def _recurrent(self, op: Op, tensors: Named) -> ast.expr:
        if not op["reset_after"]:
            raise Unwritable(op, "Flax's GRU has nothing for `reset_after=False`")
        kind = {"lstm": "nnx.OptimizedLSTMCell", "gru": "nnx.GRUCell", "rnn": "nnx.SimpleCell"}[
            op["kind"]
        ]
        kind = "GRUCell" if _has_own_cell(op) else kind
        activation = (
            literal(None) if op["activation"] == "tanh" else code(f"nnx.{op['activation']}")
        )
        own = {
            name.rpartition("cell.")[2]: x for name, x in tensors.items() if "backward" not in name
        }
        keywords = {"dense_i.kernel": "kernel_init", "dense_h.kernel": "recurrent_kernel_init"}
        keywords |= {next(name for name in own if name.endswith("bias")): "bias_init"}

        cell = made(f"{kind}(in_features, hidden_size, activation_fn=f or None)", op, f=activation)
        cell.keywords += [*self.starts(own, keywords), ast.keyword("rngs", code("rngs"))]
        layer = (
            "RNN(cell, "
            if op["directions"] == 1
            else "Bidirectional(nnx.RNN(cell), nnx.RNN(cell), "
        )
        return made(f"nnx.{layer}return_carry=returns_state or False)", op, cell=cell)

    def call(self, op: Op) -> tuple[Any, Any]:
        if op.name == "batch_norm" and op["momentum"] is None:
            return "layer(x, use_running_average=True)", op.output
        if op.args.get("always"):
            return "layer(x, deterministic=False)", op.output
        if op.name != "recurrent":
            return super().call(op)
        y, *ends = op.outputs
        width, count = len(ends) // op["directions"], op["directions"]
        carries = [one_or_each(ends[n : n + width][::-1]) for n in range(0, len(ends), width)]
        given = [one_or_each(each[::-1]) for each in op["state"] or ()]
        template = over_steps(op, "initial_carry=carry" if given else "")
        template = made(template, op, carry=given and one_or_each(given))
        return template, (carries[0] if count == 1 else tuple(carries), y) if op[
            "returns_state"
        ] else y

    def read(self, tensor: ast.expr) -> ast.expr:
        return code("x[...]", x=tensor)

    def lone(self, tensor: Tensor) -> ast.expr:
        start, shape = tensor.start, tensor.shape
        if start.kind == "values":
            values = code("jnp.array(x)", x=self.values(tensor.values))
        elif start.kind == "constant":
            kind = {0.0: "zeros(shape)", 1.0: "ones(shape)"}.get(start.mean, "full(shape, mean)")
            values = code(f"jnp.{kind}", shape=shape, mean=start.mean)
        else:
            values = code("f(rngs.params(), shape)", f=self.initialiser(tensor, start), shape=shape)
        return code(f"nnx.{'Param' if tensor.trainable else 'Variable'}(x)", x=values)

    def initialiser(self, tensor: Tensor, start: Start) -> ast.expr:
        if start in _NAMED:
            return code(f"initializers.{_NAMED[start]}")
        if start.kind == "values":
            return code("initializers.constant(jnp.array(x))", x=self.values(tensor.values))
        if start.mode:
            own = {"scale": literal(start.spread), "name": start.mode, "kind": literal(start.kind)}
            return code("initializers.variance_scaling(scale, name, kind)", **own)
        size = start.parameter
        if start.kind == "uniform":
            template = "uniform(low, high)" if start.mean else "uniform(-bound, bound)"
            return code(template, bound=size, low=start.mean - size, high=start.mean + size)
        if start.kind == "constant":
            return code("initializers.constant(mean)", mean=start.mean)
        own = code(f"initializers.{start.kind}(std)", std=size)
        return code("shifted(f, mean)", f=own, mean=start.mean) if start.mean else own

    def closing(self, tensors: Named) -> list[ast.stmt]:
        frozen = [name for name, x in tensors.items() if x.is_frozen and x.layer_type]
        parameters = [name for name, x in tensors.items() if x.trainable or name in frozen]
        test = frozen and selector(frozen, parameters)
        return statements("freeze(self, lambda name: test)", test=test) if frozen else []

    def penalty(self, tensors: Named) -> ast.stmt | None:
        terms = {"l1": "absolute(tensor).sum()", "l2": "jnp.square(tensor).sum()"}
        total = penalty_of(tensors, "named_parameters(self)", terms)
        return penalty_method(total, "Array")


def _has_own_cell(op: Op) -> bool:
    """Flax's GRU has no bias on its state's side."""
    return op["kind"] == "gru" and "recurrent_bias0" in op["layer"].weights
