"""A framework in an interpreter that the user has, into which nothing is installed."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from crosstrain import events
from crosstrain.backends import load_info
from crosstrain.backends.info import Device
from crosstrain.bundle import ENTRY
from crosstrain.environments.requirements import job_lines
from crosstrain.environments.virtual import JOB_IMPORTS, Environment, run_uv
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root, remove
from crosstrain.locks import hold, locked
from crosstrain.study.schema import Framework

OLDEST_PYTHON = (3, 11)
# The working directory is left out of the path, as it is for a worker.
_SURVEY = """
import sys
sys.path = [each for each in sys.path if each]
import importlib.metadata, importlib.util, json
packages = [(d.metadata["Name"], d.version) for d in importlib.metadata.distributions()]
print(json.dumps([sys.version_info[:3], bool(importlib.util.find_spec(sys.argv[1])), packages]))
"""


class MissingInterpreter(CrosstrainError):
    pass


class Installed(NamedTuple):
    python: tuple[int, ...]
    packages: dict[str, str]
    has_job_imports: bool


@dataclass(frozen=True)
class Interpreter:
    """A user's Python, used as an `Environment` is. The job's packages that it lacks are cached."""

    name: str
    """The backend's name."""
    python: Path

    @property
    def installed(self) -> Installed:
        return _survey(self.python, self.name)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.installed[:2]).encode()).hexdigest()[:16]

    @property
    def version(self) -> str:
        """A build that goes by another name is known only by all that is installed."""
        build = re.compile(rf"{load_info(self.name).PACKAGE}(-(cpu|gpu|rocm))?")
        found = (v for name, v in self.installed.packages.items() if build.fullmatch(name))
        return next(found, self.digest)

    @property
    def folder(self) -> Path:
        return cache_root() / "envs" / f"beside-{self.name}-{self.digest}"

    @property
    def variables(self) -> dict[str, str]:
        """The user's own PYTHONPATH stays, since a vendor's build may live on it."""
        if self.installed.has_job_imports:
            return {}
        folders = filter(None, (str(self.folder), os.getenv("PYTHONPATH")))
        return {"PYTHONPATH": os.pathsep.join(folders)}

    @property
    def command(self) -> list[str]:
        settings = [f"{name}={value}" for name, value in self.variables.items()]
        # With -B, not even bytecode is written into it.
        start = [str(_located(self.python)), "-P", "-B", "-u", str(ENTRY)]
        return ["env", *settings, *start] if settings else start

    def cuda_variables(self) -> dict[str, str]:
        return {}

    def build(self) -> None:
        if self.installed.has_job_imports:
            return
        hold(self.folder)
        with locked(self.folder):
            if not (self.folder / "complete").exists():
                self._install_beside()
                (self.folder / "complete").touch()

    def _install_beside(self) -> None:
        events.note(f"fetching into the cache what crosstrain needs beside {self.python}, once")
        remove(self.folder)
        self.folder.mkdir()
        # The framework was built against its own NumPy.
        wanted = job_lines(self.installed.packages.keys() & {"numpy"})
        (lock := self.folder / "hashed.txt").write_text("\n".join(wanted), encoding="utf-8")
        into = ("--python", _located(self.python), "--target", self.folder, "--compile-bytecode")
        done = run_uv("pip", "install", "--no-deps", *into, "--requirement", lock)
        if done.returncode:
            raise CrosstrainError(
                f"{self.python} lacks packages that crosstrain's jobs import, and they cannot be "
                f"fetched:\n{done.stderr.strip()}"
            )


def environment_of(framework: Framework, device: Device) -> Environment | Interpreter:
    if framework.python:
        return Interpreter(framework.backend, framework.python)
    return Environment.of(framework, device)


def _located(python: Path) -> Path:
    """Links are not followed, since a virtual environment's interpreter is one."""
    if not (found := shutil.which(python.absolute()) or shutil.which(python)):
        inside = python / "bin" / "python"
        advice = f"; did you mean {inside}?" if inside.exists() else ""
        raise MissingInterpreter(f"{python}: there is no such program{advice}")
    return Path(found).absolute()


@cache
def _survey(python: Path, framework: str) -> Installed:
    done = _run(_located(python), "-B", "-c", _SURVEY, framework)
    try:
        version, has_framework, packages = json.loads(done.stdout.strip().rpartition("\n")[2])
    except (TypeError, ValueError):
        said = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise CrosstrainError(f"{python}: it does not run as Python does ({said})") from None
    if tuple(version) < OLDEST_PYTHON:
        versions = (".".join(map(str, each)) for each in (version, OLDEST_PYTHON))
        raise CrosstrainError(
            "{}: it is Python {}, and jobs need {} or later".format(python, *versions)
        )
    if not has_framework:
        raise CrosstrainError(
            f"{python}: it has no {framework}; install that there, or leave `python` out to use "
            "crosstrain's own lock"
        )
    # The first of a name on the path is the one that is imported.
    named = {re.sub(r"[-_.]+", "-", f"{name}").lower(): v for name, v in reversed(packages)}
    imports = _run(_located(python), "-P", "-B", "-c", JOB_IMPORTS)
    return Installed(tuple(version), dict(sorted(named.items())), not imports.returncode)


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise CrosstrainError(f"{command[0]}: {error.strerror}") from None
