"""Make the layers and functions of Flax, JAX and optax mark themselves while a pass is recorded.

Each recogniser takes a function that runs the real code, and then that code's arguments.
`layers.py` translates the marks.
"""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax._src.numpy import lax_numpy, reductions

from crosstrain.importers.flax import marks
from crosstrain.importers.flax.floats import as_written, is_float, is_recording
from crosstrain.importers.flax.marks import Scope, marked
from crosstrain.importers.user_code import is_model_code

LIBRARIES = ("jax", "jaxlib", "flax", "optax")
PATH = "_crosstrain_path"
"""An attribute of each `nnx` module during a recording, which a transformation's copies keep."""
Run = partial[Any]
_CELLS = {"LSTMCell": "lstm", "OptimizedLSTMCell": "lstm", "GRUCell": "gru", "SimpleCell": "rnn"}
_UNUSUAL = (
    *("query_seq_lengths", "key_value_seq_lengths", "local_window_size", "return_residual"),
    *("einsum_dot_general", "qk_attn_weights_einsum"),
)
"""The options of attention that the graph's own lacks."""
_last_mask: list[Any] = []


def scope_of(module: Any) -> Scope:
    path = ".".join(module.path) if isinstance(module, linen.Module) else vars(module).get(PATH, "")
    return Scope(path, type(module).__name__, type(module).__module__)


def _tensor(module: Any, path: str, collection: str = "params") -> Any:
    """Give the array at a path below a module, or None."""
    is_linen = isinstance(module, linen.Module)
    found = module.variables.get(collection) if is_linen else module
    for name in path.split("."):
        found = (found or {}).get(name) if is_linen else getattr(found, name, None)
    return found.get_raw_value() if isinstance(found, nnx.Variable) else found


def _affine(layer: Any) -> dict[str, Any]:
    return {name: _tensor(layer, name) for name in ("scale", "bias")}


def _axes(axes: Any, x: Any) -> tuple[int, ...]:
    return tuple(sorted(int(axis) % x.ndim for axis in np.ravel(axes)))


def _is_plain(layer: Any, mask: Any) -> bool:
    """Say whether a norm has no mask, fixed options, and no cast that a mark would hide."""
    is_wide = layer.dtype is None or jnp.dtype(layer.dtype).itemsize > 2
    return mask is None and is_wide and isinstance(layer.epsilon, float | int)


def _batch_norm(run: Run, layer: Any, x: Any, use_running_average: Any, mask: Any) -> Any:
    def statistics() -> dict[str, Any]:
        return {name: _tensor(layer, name, "batch_stats") for name in ("mean", "var")}

    operands, y = {"x": x} | _affine(layer) | statistics(), run()
    if not (_is_plain(layer, mask) and isinstance(layer.axis, int)) or layer.axis_name:
        return y
    options = {"axis": layer.axis % x.ndim, "epsilon": layer.epsilon}
    if layer.use_running_average if use_running_average is None else use_running_average:
        return marked(y, "batch_norm", operands, momentum=None, **options)
    results = y, *statistics().values()
    y, *moved = marked(results, "batch_norm", operands, momentum=layer.momentum, **options)
    for name, value in zip(("mean", "var"), moved, strict=True):
        if isinstance(layer, linen.Module):
            layer.put_variable("batch_stats", name, value)
        else:
            getattr(layer, name).set_raw_value(value)
    return y


def _layer_norm(name: str, run: Run, layer: Any, x: Any, mask: Any) -> Any:
    axes = _axes(layer.reduction_axes, x)
    if not _is_plain(layer, mask) or axes != _axes(layer.feature_axes, x):
        return run()
    return marked(run(), name, {"x": x} | _affine(layer), axes=axes, epsilon=layer.epsilon)


def _group_norm(run: Run, layer: Any, x: Any, mask: Any) -> Any:
    if not _is_plain(layer, mask) or layer.reduction_axes is not None:
        return run()
    y, groups = run(), layer.num_groups or x.shape[-1] // layer.group_size
    return marked(y, "group_norm", {"x": x} | _affine(layer), groups=groups, epsilon=layer.epsilon)


def _dropout(run: Run, layer: Any, x: Any, *_: Any) -> Any:
    _last_mask.clear()
    y = run()
    if not (isinstance(layer.rate, float | int) and isinstance(x, jax.Array)) or layer.rate == 1:
        return y
    kept = _last_mask.pop() if _last_mask else None
    return marked(y, "dropout", {"x": x, "kept": kept}, rate=layer.rate)


def _embed(run: Run, layer: Any, ids: Any, *_: Any) -> Any:
    y, table = run(), _tensor(layer, "embedding")
    is_plain = y.dtype == table.dtype and len(table) > 1
    return marked(y, "embed", {"table": table, "ids": ids}) if is_plain else y


def _recurrent(run: Run, layer: Any, x: Any, initial_carry: Any, *_: Any) -> Any:
    cell, given, results = layer.cell, run.keywords, run()
    kind = _CELLS.get(type(cell).__name__) if type(cell).__module__.startswith("flax.") else None
    is_usual = (
        kind
        and getattr(x, "ndim", 0) == 3
        and cell.dtype is None
        and getattr(cell, "gate_fn", jax.nn.sigmoid) is jax.nn.sigmoid
        and cell.activation_fn is jnp.tanh
        and not getattr(cell, "residual", False)
        and (initial_carry is not None or cell.carry_init in (None, jax.nn.initializers.zeros))
    )
    if not is_usual:
        return results
    parts = cell.variables["params"] if isinstance(cell, linen.Module) else vars(cell)
    paths = (f"{part}.{name}" for part in parts for name in ("kernel", "bias"))
    operands = {path.replace("if_", "if"): _tensor(cell, path) for path in paths}
    state = zip("hc", jax.tree.leaves(initial_carry)[::-1], strict=False)
    operands |= {"x": x, "lengths": given.get("seq_lengths"), **dict(state)}
    options = {
        name: bool(getattr(layer, name) if given.get(name) is None else given[name])
        for name in ("return_carry", "time_major", "reverse", "keep_order")
    }
    return marked(results, "recurrent", operands, kind=kind, **options)


def _with_marked_attention(run: Run, layer: Any, *_: Any) -> Any:
    """The layer's class took its default function before that was replaced."""
    if layer.attention_fn is not linen.dot_product_attention.__wrapped__:
        return run()
    with patch.dict(vars(layer), attention_fn=linen.dot_product_attention):
        return run()


def _attention(run: Run, query: Any, key: Any, value: Any, bias: Any, mask: Any, *_: Any) -> Any:
    _last_mask.clear()
    y, given = run(), run.keywords
    is_unusual = any(given.get(name) is not None and given[name] is not False for name in _UNUSUAL)
    # With a dropout it is spelt out in evaluation too, so that the two modes differ in that alone.
    drops = _last_mask or given.get("dropout_rate")
    if drops or is_unusual or query.ndim != 4 or y.dtype != query.dtype:
        return y
    scale = given.get("scale") or query.shape[-1] ** -0.5
    if key.shape[2] != query.shape[2] or isinstance(scale, jax.Array):
        return y
    operands = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    return marked(y, "attention", operands, scale=float(scale), causal=bool(given.get("is_causal")))


def _softmax(name: str, run: Run, x: Any, axis: Any, where: Any) -> Any:
    is_plain = where is None and isinstance(axis, int)
    return marked(run(), name, {"x": x}, axis=axis) if is_plain else run()


def _mean(run: Run, x: Any, axis: Any, *_: Any) -> Any:
    y, given = run(), run.keywords
    if given.get("where") is not None or not isinstance(x, jax.Array) or y.dtype != x.dtype:
        return y
    axes = _axes(range(x.ndim) if axis is None else axis, x)
    return marked(y, "mean", {"x": x}, axes=axes, keep=y.ndim == x.ndim)


def _avg_pool(run: Run, x: Any, size: Any, strides: Any, padding: Any, counts_padding: bool) -> Any:
    y, strides = run(), tuple(strides or [1] * len(size))
    if x.ndim != len(size) + 2:
        return y
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:-1], size, strides, padding)
    window = {"size": tuple(size), "strides": strides, "pads": tuple(np.ravel(padding).tolist())}
    return marked(y, "avg_pool", {"x": x}, **window, counts_padding=counts_padding)


def _resize(run: Run, x: Any, shape: Any, method: Any, antialias: bool, *_: Any) -> Any:
    y, kind = run(), jax.image.ResizeMethod
    name = (kind.from_string(method) if isinstance(method, str) else method).name.lower()
    # Antialiasing changes nothing but a smooth reduction.
    antialias = antialias and name != "nearest" and any(np.less(y.shape, x.shape))
    options = {"shape": y.shape, "method": name, "antialias": antialias}
    return marked(y, "resize", {"x": x}, **options) if is_float(x) else y


def _ctc(run: Run, logits: Any, unread: Any, labels: Any, unused: Any, blank: int, log: Any) -> Any:
    operands = {"logits": logits, "unread": unread, "labels": labels, "unused": unused}
    # A larger logarithm gives the impossible paths a share of the loss.
    return marked(run(), "ctc", operands, blank=blank) if log <= -1e5 else run()


def _astype(run: Run, x: Any, dtype: Any, *_: Any) -> Any:
    """A cast to float32 changes nothing in a jaxpr, but mixed precision must keep the user's."""
    y, frame = run(), inspect.currentframe()
    while frame and (
        frame.f_code.co_filename == __file__ or "jax._src" in frame.f_globals["__name__"]
    ):
        frame = frame.f_back
    is_own = frame and is_model_code(frame.f_code.co_filename, LIBRARIES)
    if is_own and isinstance(x, jax.Array) and is_float(x) and dtype in (jnp.float32, "float32"):
        return marked(y, "to_float32", {"x": x})
    return y


def _uniform(_: Run, key: Any, shape: Any, dtype: Any, low: Any, high: Any, *__: Any) -> Any:
    values = marks.drawn(key, "uniform", shape).astype(dtype or float)
    is_unit = np.isscalar(low) and np.isscalar(high) and (low, high) == (0, 1)
    return values if is_unit else values * (high - low) + low


def _bernoulli(_: Run, key: Any, chance: Any, shape: Any, *__: Any) -> Any:
    shape = np.shape(chance) if shape is None else shape
    if isinstance(chance, float | int):
        _last_mask[:] = [marks.drawn(key, "bernoulli", shape, float(chance))]
        return _last_mask[0]
    return marks.drawn(key, "uniform", shape) < chance


def _randint(run: Run, *_: Any) -> Any:
    """With 64 bits, a fixed key would give other numbers than the model has."""
    with as_written():
        values = run()
    return values.astype(values.dtype)


_LAYERS: dict[str, Callable[..., Any]] = {
    "BatchNorm": _batch_norm,
    "LayerNorm": partial(_layer_norm, "layer_norm"),
    "RMSNorm": partial(_layer_norm, "rms_norm"),
    "GroupNorm": _group_norm,
    "Dropout": _dropout,
    "Embed": _embed,
    "RNN": _recurrent,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    jax.nn.gelu: lambda run, x, rough: marked(run(), "gelu", {"x": x}, approximate=bool(rough)),
    jax.nn.softmax: partial(_softmax, "softmax"),
    jax.nn.log_softmax: partial(_softmax, "log_softmax"),
    jax.nn.dot_product_attention: _attention,
    linen.dot_product_attention: _attention,
    linen.avg_pool: _avg_pool,
    jax.image.resize: _resize,
    reductions._mean: _mean,
    lax_numpy.astype: _astype,
    jax.random.uniform: _uniform,
    jax.random.normal: lambda _, key, shape, *__: marks.drawn(key, "normal", shape),
    jax.random.bernoulli: _bernoulli,
    jax.random.randint: _randint,
}


def _recognised(real: Any, recognise: Callable[..., Any], is_method: bool = False) -> Any:
    signature = inspect.signature(real)

    @wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not is_recording.value:
            return real(*args, **kwargs)
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        run = partial(real, *args, **kwargs)
        if not is_method:
            return recognise(run, *bound.arguments.values())
        with scope_of(args[0]).entered():
            return recognise(run, *bound.arguments.values())

    return stand_in


@cache
def install() -> None:
    """Call this before the user's code runs, which may keep the functions under its own names."""
    functions = dict(_FUNCTIONS)
    if importlib.util.find_spec("optax"):
        functions[importlib.import_module("optax").ctc_loss] = _ctc
    stand_ins = {id(real): _recognised(real, each) for real, each in functions.items()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES:
            own = vars(module)
            own.update({key: stand_ins[id(x)] for key, x in own.items() if id(x) in stand_ins})
    layers = {getattr(api, name): each for api in (linen, nnx) for name, each in _LAYERS.items()}
    for kind, each in (
        layers | {linen.MultiHeadDotProductAttention: _with_marked_attention}
    ).items():
        kind.__call__ = _recognised(kind.__call__, each, is_method=True)
