"""Load a .keras or .h5 file as data: none of the code that it holds or names is run."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
from keras.src.saving.saving_lib import safe_get_h5_group

from crosstrain.errors import CrosstrainError
from crosstrain.importers.keras import keras2

_OWN_CLASSES = re.compile(r"(keras|keras_hub|keras_cv|keras_nlp)(\.\w+)*")
_OWN_FUNCTIONS = re.compile(
    r"builtins|keras(\.src)?\.(activations|applications|losses|metrics|ops)(\.\w+)*"
)
# Each of these loads or unpickles further code.
_WRAPPERS = ("TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_USE_CALL = (
    "Loading a file runs none of its code, so give `call` a function that builds the model and "
    "loads this file's weights"
)


def load(file: Path) -> Any:
    version = ""
    try:
        if not h5py.is_hdf5(file):
            config, version = _of_archive(file)
            _refuse_code(config | {"compile_config": None})
            return keras.saving.load_model(file, compile=False, safe_mode=True)
        with h5py.File(file, "r") as opened:
            if "model_config" not in opened.attrs:
                raise CrosstrainError(f"it holds only weights, and no model. {_USE_CALL}")
            config = json.loads(opened.attrs["model_config"])
            _refuse_code(config)
            if old := re.match(r"2\.(\d+)", _text(opened.attrs.get("keras_version", ""))):
                return keras2.load(config, safe_get_h5_group(opened, "model_weights"), int(old[1]))
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except keras2.UnknownLayer as error:
        raise CrosstrainError(f"{file.name}: {error}. {_USE_CALL}") from None
    except CrosstrainError as error:
        raise CrosstrainError(f"{file.name}: {error}") from None
    except Exception as error:
        hint = f". Keras {version} wrote it; save it there as .h5" if version[:2] == "2." else ""
        raise CrosstrainError(f"{file.name}: Keras cannot load it: {_cause(error)}{hint}") from None


def _of_archive(file: Path) -> tuple[dict[str, Any], str]:
    """Read the config, and the version of Keras that wrote it."""
    if not (file.is_dir() or zipfile.is_zipfile(file)):
        raise CrosstrainError("it is neither a .keras archive nor an HDF5 file, or it is cut short")
    root = file if file.is_dir() else zipfile.Path(file)
    config, about = (json.loads((root / e).read_bytes()) for e in ("config.json", "metadata.json"))
    return config, str(about.get("keras_version"))


def _refuse_code(part: Any, layer: str = "") -> None:
    if isinstance(part, dict) and "class_name" in part:
        config = part.get("config")
        layer = config.get("name", layer) if isinstance(config, dict) else layer
        if code := _code_in(part, config):
            raise CrosstrainError(f'its layer "{layer}" {code}. {_USE_CALL}')
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _refuse_code(each, layer)


def _code_in(entry: dict[str, Any], config: Any) -> str | None:
    kind, module = entry["class_name"], entry.get("module")
    # Keras 2 keeps a Lambda's function as bytecode, or as a name in any module.
    if kind == "__lambda__" or (kind == "Lambda" and "function_type" in config):
        return "is a Lambda, which holds Python code"
    if kind == "function" and not _OWN_FUNCTIONS.fullmatch(module or ""):
        return f"names the function {module}.{config}"
    if kind in _WRAPPERS:
        return f"is a {kind}, which loads further code"
    if kind != "function" and "module" in entry and not _OWN_CLASSES.fullmatch(module or ""):
        return f"needs the class {kind}, which is not one of Keras's"
    return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cause(error: BaseException) -> str:
    """Keras wraps an error in others that print whole configs."""
    while error.__context__ and "config=" in str(error):
        error = error.__context__
    return " ".join(str(error).partition(". Full object")[0].split())[:300] or type(error).__name__
