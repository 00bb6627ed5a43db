"""Empty disk caches for the compilers, so that a compile time is that of a first run."""

import re
from collections.abc import Mapping
from pathlib import Path

_FOLDERS = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    # Inductor keeps its precompiled headers here, whatever its own variable says.
    "TMPDIR",
)
# JAX and XLA have a disk cache only where the user names one.
_JAX_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_FLAGS = ("TF_XLA_FLAGS", "XLA_FLAGS")
_CACHE_FLAG = re.compile(r"--\w*cache_(dir|directory|file)=\S*")


def names_a_cache(environment: Mapping[str, str]) -> bool:
    flags = (environment.get(name, "") for name in _FLAGS)
    return _JAX_FOLDER in environment or any(map(_CACHE_FLAG.search, flags))


def empty_caches(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that put each cache in `folder`, or turn it off."""
    folder.mkdir(exist_ok=True)
    flags = {name: _CACHE_FLAG.sub("", environment[name]) for name in environment.keys() & _FLAGS}
    return dict.fromkeys(_FOLDERS, str(folder)) | flags | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
