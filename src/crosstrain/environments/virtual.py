"""Python environments, each built once from a lock file and kept in the cache."""

import hashlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from crosstrain import events
from crosstrain.backends.info import Device
from crosstrain.bundle import ENTRY, environment_name, import_lock, lock_file
from crosstrain.environments.mirror import NO_PROJECT, uv_settings
from crosstrain.environments.requirements import Requirements
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root, describe_download, remove
from crosstrain.locks import hold, locked
from crosstrain.study.schema import Framework
from crosstrain.wording import listed

# Set by docker/Dockerfile.
_IMAGE_LOCK = "CROSSTRAIN_IMAGE_LOCK"
_IMAGE_FOLDER = Path("/opt/environment")
_CUDA_FOLDERS = ("CUDA_DIR", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
JOB_IMPORTS = "import numpy, psutil, safetensors; from pydantic import model_validator"
SPARE_PYTHONS = ("3.13", "3.12", "3.11")
"""uv finds or downloads the first of these for which a lock has wheels, if this one has none."""
_NO_WHEEL = re.compile(
    r"Python (ABI|version|implementation) tag|Python version .* does not satisfy"
)
INSTALLED_MB = {
    "jax": 600, "jax-gpu": 4900, "jax-import": 850, "onnx": 250, "paddle": 900, "paddle-gpu": 7000,
    "spark": 500, "tensorflow": 1600, "tensorflow-gpu": 6500, "tfds": 1900, "torch": 5500,
    "torch-import": 5800, "tracking": 250, "workflow": 900,
}  # fmt: skip
"""A lock gives no sizes. These are rough, for x86-64, and a user's lock takes its backend's."""


@dataclass(frozen=True)
class Environment:
    name: str
    lock: Path

    @classmethod
    def bundled(cls, name: str) -> "Environment":
        return cls(name, lock_file(name))

    @classmethod
    def of(cls, framework: Framework, device: Device = "cpu") -> "Environment":
        if framework.lock and framework.lock == import_lock(framework.backend):
            return cls.bundled(framework.lock.stem)
        if framework.lock:
            return cls(framework.backend, framework.lock)
        return cls.bundled(environment_name(framework.backend, device))

    @cached_property
    def requirements(self) -> Requirements:
        return Requirements.read(self.lock)

    @cached_property
    def digest(self) -> str:
        lines = (*self.requirements.hashed, *self.requirements.unhashed)
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]

    @property
    def size(self) -> int:
        return INSTALLED_MB.get(self.name, 0) * 10**6

    @property
    def is_this_image(self) -> bool:
        return os.environ.get(_IMAGE_LOCK) == self.digest

    @property
    def folder(self) -> Path:
        if self.is_this_image:
            return _IMAGE_FOLDER
        python = f"py{sys.version_info.major}{sys.version_info.minor}-{platform.machine()}"
        return cache_root() / "envs" / f"{self.name}-{self.digest}-{python}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def command(self) -> list[str]:
        """Starts crosstrain's command line, isolated from the caller's packages."""
        return _isolated(self.python)

    @property
    def command_in_image(self) -> list[str]:
        return _isolated(_IMAGE_FOLDER / "bin" / "python")

    @property
    def is_built(self) -> bool:
        if _IMAGE_LOCK in os.environ:
            return self.is_this_image
        # The interpreter is a link, which breaks when its Python is uninstalled.
        return (self.folder / "complete").exists() and self.python.exists()

    def cuda_variables(self) -> dict[str, str]:
        """Put the lock's CUDA libraries and compiler before any that the host has."""
        chosen = {}
        for name, pattern in (("LD_LIBRARY_PATH", "*/lib"), ("PATH", "*/bin")):
            if found := sorted(self.folder.glob(f"lib/*/site-packages/nvidia/{pattern}")):
                chosen[name] = os.pathsep.join(map(str, filter(None, (*found, os.getenv(name)))))
        # XLA looks in these for its assembler and its device library.
        for toolkit in self.folder.glob("lib/*/site-packages/nvidia/*/nvvm"):
            chosen |= dict.fromkeys(_CUDA_FOLDERS, str(toolkit.parent))
        return chosen

    def build(self) -> None:
        hold(self.folder)
        if self.is_built:
            return
        if _IMAGE_LOCK in os.environ:
            raise CrosstrainError(
                f"{self.lock}: this container's image was built from another lock, and does not "
                f"hold the {self.name} environment; run the study outside any container of "
                "crosstrain's, and it chooses each job's image"
            )
        with locked(self.folder):
            if self.is_built:
                return
            size = describe_download(self.size, cache_root())
            events.status(f"building the {self.name} environment, once: {size}")
            try:
                self._install(sys.executable)
            except CrosstrainError as error:
                if not _NO_WHEEL.search(" ".join(str(error).split())):
                    raise
                self._install_on_another_python(error)
            (self.folder / "complete").touch()

    def _install_on_another_python(self, refusal: CrosstrainError) -> None:
        causes = []
        for python in SPARE_PYTHONS:
            try:
                self._install(python)
            except CrosstrainError as error:
                causes.append(f"  with Python {python}: {str(error).splitlines()[1].strip()}")
            else:
                events.note(f"{self.name} has no wheels for this Python, so it runs on {python}")
                return
        raise CrosstrainError("\n".join([str(refusal), *causes]))

    def _install(self, python: str) -> None:
        # In place, since an environment cannot be moved. The marker is written last.
        remove(self.folder)
        self._uv("venv", "--no-project", "--python", python, self.folder)
        hashed, unhashed = self.folder / "hashed.txt", self.folder / "unhashed.txt"
        self.requirements.write(hashed, unhashed)
        into = ("--compile-bytecode", "--python", self.python)
        self._uv("pip", "sync", *into, "--require-hashes", hashed)
        if self.requirements.unhashed:
            self._uv("pip", "install", *into, "--requirement", unhashed)
        if self.lock != lock_file(self.name):
            self._check_imports()

    def _check_imports(self) -> None:
        """A user's pins may not suit the packages that were added to them."""
        command = [str(self.python), "-I", "-c", JOB_IMPORTS]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise CrosstrainError(
                f"{self.lock}: crosstrain's own packages do not work beside its pins ({cause}). "
                f"Resolve it again together with {lock_file('job').with_suffix('.in')}."
            )

    def _uv(self, *arguments: str | Path) -> None:
        if (done := run_uv(*arguments)).returncode:
            raise CrosstrainError(
                f"{self.lock}: cannot build the {self.name} environment:\n{done.stderr.strip()}\n"
                "It needs the package index, and a lock that pins every package with its hashes, "
                "as `uv pip compile --generate-hashes` writes it."
            )


def run_uv(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    from uv import find_uv_bin

    command = [find_uv_bin(), *NO_PROJECT, "--no-progress", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | uv_settings())


def announce(environments: Iterable[Environment]) -> None:
    """Say what is about to be downloaded, or fail if the cache has no room for all of it."""
    if absent := [each for each in dict.fromkeys(environments) if not each.is_built]:
        size = describe_download(sum(each.size for each in absent), cache_root())
        print(f"Installing {listed(each.name for each in absent)}, once: {size}", file=sys.stderr)


def _isolated(python: Path) -> list[str]:
    return [str(python), "-I", "-u", str(ENTRY)]
