"""Python environments, each built once from a lock file and kept in the cache."""

import hashlib
import platform
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from crosstrain.backends.support import Device
from crosstrain.bundle import ENTRY, lock_file
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root, remove
from crosstrain.study.schema import Framework


def lock_lines(lock: Path) -> list[str]:
    """What a lock file says, without its comments, blank lines and kind of line ending."""
    try:
        text = lock.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CrosstrainError(f"{lock}: {error.strerror}") from None
    lines = (f" {line}".partition(" #")[0].strip() for line in text.splitlines())
    return [line for line in lines if line]


@dataclass(frozen=True)
class Environment:
    name: str
    lock: Path

    @classmethod
    def bundled(cls, name: str) -> "Environment":
        return cls(name, lock_file(name))

    @classmethod
    def of(cls, framework: Framework, device: Device = "cpu") -> "Environment":
        if framework.lock:
            return cls(framework.backend, framework.lock)
        return cls.bundled(framework.backend + ("-gpu" if device == "gpu" else ""))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(lock_lines(self.lock)).encode()).hexdigest()[:16]

    @property
    def folder(self) -> Path:
        python = f"py{sys.version_info.major}{sys.version_info.minor}-{platform.machine()}"
        return cache_root() / "envs" / f"{self.name}-{self.digest}-{python}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def command(self) -> list[str]:
        """Starts crosstrain's command line, isolated from the caller's packages."""
        return [str(self.python), "-I", "-u", str(ENTRY)]

    @property
    def is_built(self) -> bool:
        # The interpreter is a link, which breaks when its Python is uninstalled.
        return (self.folder / "complete").exists() and self.python.exists()

    def build(self) -> None:
        if self.is_built:
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.folder}.lock"):
            if self.is_built:
                return
            print(f"building the {self.name} environment from {self.lock}, once")
            # In place, since an environment cannot be moved. The marker is written last.
            remove(self.folder)
            self._uv("venv", "--no-project", "--python", sys.executable, self.folder)
            install = ("pip", "sync", "--compile-bytecode", "--require-hashes")
            self._uv(*install, "--python", self.python, self.lock)
            (self.folder / "complete").touch()

    def _uv(self, *arguments: str | Path) -> None:
        from uv import find_uv_bin

        command = [find_uv_bin(), "--quiet", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CrosstrainError(
                f"{self.lock}: cannot build the {self.name} environment:\n{done.stderr.strip()}"
            )
