"""Give each of a program's layers the tensors that the target's layer has."""

from collections.abc import Mapping

from crosstrain.port import TARGETS
from crosstrain.port.program import Program, Unwritable
from crosstrain.port.starts import GLOROT, LECUN, TORCH_DEFAULT, Start, Tensor
from crosstrain.port.targets.eager import Eager, recurrent_start
from crosstrain.port.targets.target import Target, fans_of
from crosstrain.port.translation import target_named
from crosstrain.port.weights import Layer, Traits

Tensors = dict[Layer, dict[str, Tensor]]
_USUAL = {
    "torch": (TORCH_DEFAULT,),
    "keras": (GLOROT,),
    "flax": (LECUN,),
    "paddle": (GLOROT, Start("normal", 0.0, 2, "fan_in")),
}
_EMBEDDINGS = {"torch": Start("normal", 0.0, 1.0), "keras": Start("uniform", 0.0, 0.05 / 3**0.5)}


def tensors_of(
    program: Program, traits: Mapping[str, Traits], target: Target, framework: str
) -> Tensors:
    """`framework` is the source's."""
    found: Tensors = {}
    written = {op["tensor"] for op in program.named("assign")}
    for op in (op for op in program.ops if "layer" in op.args):
        layer = op["layer"]
        if layer.kind == "tensor":
            stored = layer.weights["weight"]
            is_state = not any(traits[name].trainable for name in stored.sources)
            fans = (
                fans_of(stored.shape, -2, -1)
                if target.channels_last and len(stored.shape) > 1
                else None
            )
            own = Tensor(stored, fans=None if is_state else fans, is_statistic=is_state)
            own.shape = layer.shape or stored.shape
            found.setdefault(layer, {"": own})
            if op.output in written and not is_state:
                raise Unwritable(op, "the model writes to a weight that it also trains")
        elif op.name != "weight":
            found.setdefault(layer, target.tensors(op))
        for tensor in found.get(layer, {}).values():
            sources = [traits[name] for name in tensor.stored.sources]
            tensor.trainable = any(each.trainable for each in sources)
            tensor.l1, tensor.l2 = (
                max((getattr(e, k) for e in sources), default=0) for k in ("l1", "l2")
            )
            tensor.layer_type = "" if layer.kind == "tensor" else layer.kind
            tensor.likely = _likely(layer, framework)
        if op.name == "batch_norm":
            op.args["trains"] = any(each.trainable for each in found[layer].values())
    return found


def _likely(layer: Layer, framework: str) -> tuple[Start, ...]:
    is_eager = framework in TARGETS and isinstance(target_named(framework), Eager)
    if layer.kind == "recurrent" and is_eager:
        return (recurrent_start(layer.weights["recurrent_weight0"].shape[1]),)
    if layer.kind == "embedding" and framework in _EMBEDDINGS:
        return (_EMBEDDINGS[framework],)
    return _USUAL.get(framework, ())
