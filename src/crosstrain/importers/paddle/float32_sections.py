"""Which operations of a Paddle model's program were made with `auto_cast` turned off."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle


@contextmanager
def noting_float32_sections() -> Iterator[dict[int, bool]]:
    """Yield, by each operation's id, whether its innermost `auto_cast` was off."""
    module: Any = importlib.import_module("paddle.amp.auto_cast")
    real, is_off = module.amp_guard, dict[int, bool]()

    @contextmanager
    def guard(enable: bool = True, *_: Any, **__: Any) -> Iterator[None]:
        block = paddle.static.default_main_program().global_block()
        earlier = {op.id() for op in block.ops}
        yield
        for made in {op.id() for op in block.ops} - earlier:
            is_off.setdefault(made, not enable)

    module.amp_guard = guard
    try:
        yield is_off
    finally:
        module.amp_guard = real
