"""The two sides of a comparison, and their inputs, as the command line names them."""

import re
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.models.calls import CALL
from crosstrain.models.frameworks_of import LIBRARIES, frameworks_of
from crosstrain.models.layers.imported import Called, Flax, Keras, Paddle, Torch
from crosstrain.results.records import Record

Dtype = Literal["float64", "float32", "bfloat16", "float16", "mixed_bfloat16", "mixed_float16"]
DTYPES = get_args(Dtype)
LAYERS: dict[str, type[Called]] = {each.kind: each for each in (Torch, Keras, Paddle, Flax)}
WEIGHT_FILES = {
    "torch": (".safetensors", ".pt", ".pth", ".bin"),
    "keras": (".weights.h5", ".keras"),
    "paddle": (".pdparams", ".safetensors"),
    "flax": (".msgpack", ".safetensors"),
}
_KERAS_FILES = (".keras", ".h5")
_MOST_ELEMENTS = 10**8


class Side(Record):
    """A model, with all that says how to run it."""

    source: str
    framework: str
    args: dict[str, Any] = {}
    weights: Path | None = None
    python: Path | None = None
    device: str = "cpu"
    dtype: Dtype | None = None
    """Without one, it is float64 if the model runs in that."""
    compile: bool = False

    @property
    def is_file(self) -> bool:
        return self.source.endswith(_KERAS_FILES)

    @property
    def has_trained_weights(self) -> bool:
        return bool(self.weights or self.is_file)

    @property
    def layer(self) -> Called:
        return LAYERS[self.framework].model_validate(
            {"file" if self.is_file else "call": self.source}
        )


class Input(Record):
    shape: tuple[int, ...]
    ids: int | None = None
    file: Path | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.lower().endswith(".npy"):
            return cls(shape=read_examples(Path(text)).shape[1:], file=Path(text))
        found = re.fullmatch(
            r"[(\[]?(\d+(?:[x×,*]\d+)*,?|)[)\]]?(?::ids=(\d+))?",
            re.sub(r"(?<=\d)\s+(?=\d)", "x", text.lower()).replace(" ", ""),
        )
        shape = tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()
        if not (found and text.strip()) or 0 in shape or (found[2] and not int(found[2])):
            raise CrosstrainError(
                f"--input {text}: expected a shape without the batch, such as 3x224x224, ids such "
                "as 128:ids=30522, or a .npy file"
            )
        if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
            raise CrosstrainError(
                f"--input {text}: an example has at most {_MOST_ELEMENTS:,} numbers"
            )
        return cls(shape=shape, ids=int(found[2]) if found[2] else None)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) or "()"
        return str(self.file or (f"{shape}:ids={self.ids}" if self.ids else shape))


def read_examples(file: Path) -> np.ndarray:
    try:
        examples = np.load(file, mmap_mode="r")
    except (ValueError, EOFError):
        examples = None
    if not isinstance(examples, np.ndarray) or examples.dtype.kind not in "biuf":
        raise CrosstrainError(f"{file}: it is not an array of numbers, as `numpy.save` writes it")
    if not (examples.ndim and examples.size):
        raise CrosstrainError(f"{file}: it has no examples; its first axis is to count them")
    return examples


def is_record(text: str) -> bool:
    return Path(text).is_file() and not text.endswith((".py", *_KERAS_FILES))


def parse_side(text: str, **options: Any) -> Side:
    prefix, _, rest = text.partition(":")
    is_prefixed = prefix in LIBRARIES and (":" in rest or rest.endswith((".py", *_KERAS_FILES)))
    source = (rest if is_prefixed else text).replace("\\", "/")
    if source.endswith(_KERAS_FILES):
        file, framework = Path(source), "keras"
        if source.endswith(".weights.h5"):
            raise CrosstrainError(
                f"{text}: it holds weights alone; name the code, and give this as --weights"
            )
        if options.get("args"):
            raise CrosstrainError(f"{text}: a saved model takes no --args")
    elif CALL.fullmatch(source):
        module = source.rpartition(":")[0]
        file = Path(module) if module.endswith(".py") else Path()
        file.stat()
        framework = prefix if is_prefixed else _framework_of(source)
    else:
        raise CrosstrainError(
            f"{text}: expected FILE.py:NAME, module:NAME, a .keras or .h5 file, or a record from "
            "--save"
        )
    for each in filter(None, (file, options.get("weights"))):
        each.stat()
    return Side(source=source, framework=framework, **options)


def _framework_of(source: str) -> str:
    if len(found := frameworks_of(source)) != 1:
        cause = (
            f"it imports {' and '.join(sorted(found))}"
            if found
            else "its imports name no framework"
        )
        module, prefix = source.rpartition(":")[0], min(found, default="torch")
        raise CrosstrainError(
            f"{module}: {cause}; say which the model is in, as in {prefix}:{source}"
        )
    return found.pop()
