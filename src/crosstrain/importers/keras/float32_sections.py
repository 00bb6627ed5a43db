"""Which of a Keras model's layers ask to stay in float32 under mixed precision."""

import traceback
from typing import Any

import keras


def note_request(layer: Any, asked: Any) -> None:
    """Record a new layer's `dtype` argument on its policy, which it hands on to its sublayers."""
    policy = layer.dtype_policy
    if hasattr(asked, "requested"):
        policy.requested = asked.requested
    elif asked is not None:
        is_restored = any(f.f_code.co_name == "from_config" for f, _ in traceback.walk_stack(None))
        policy.requested = keras.dtype_policies.get(asked).name, is_restored


def float32_layers(model: Any) -> set[int]:
    """List ids. A saved layer always names a type, so that counts only beside mixed ones."""
    layers = (each for each in model._flatten_layers() if hasattr(each.dtype_policy, "requested"))
    requests = {id(each): each.dtype_policy.requested for each in layers}
    was_mixed = any(name.startswith("mixed_") for name, _ in requests.values())
    return {
        layer
        for layer, (name, is_restored) in requests.items()
        if name == "float32" and (was_mixed or not is_restored)
    }
