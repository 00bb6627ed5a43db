"""Find out what a study's files and frameworks are now, for its keys and its provenance."""

import json
import re
from contextlib import suppress
from pathlib import Path

from crosstrain import workspace
from crosstrain.backends import load_info
from crosstrain.bundle import ROOT, lock_file
from crosstrain.data.digests import Digests, MissingSource, how_read, joint_digest, sources_of
from crosstrain.environments.interpreter import Interpreter, MissingInterpreter
from crosstrain.environments.packages import Packages
from crosstrain.environments.requirements import lock_lines
from crosstrain.errors import CrosstrainError
from crosstrain.files import key_of, write_atomically
from crosstrain.pipeline.code import Code, stage_modules
from crosstrain.results.layout import Results
from crosstrain.results.migrations import spelt
from crosstrain.results.records import Software
from crosstrain.study.datasets import Dataset
from crosstrain.study.schema import Framework


class Sources:
    def __init__(self, results: Results) -> None:
        self.code = Code(workspace.CODE_DIGESTS)
        self._digests = Digests(workspace.DATA_DIGESTS)
        self.packages = Packages(results)
        self._record = results.source_digests
        self._recorded: dict[str, str] = {}
        with suppress(OSError, ValueError, LookupError):
            self._recorded = json.loads(self._record.read_bytes())["digests"]
        self._found: dict[str, str] = {}
        self.absent: dict[str, CrosstrainError] = {}
        """Local files that are not here, whose recorded digests stand in for them."""

    def save(self) -> None:
        self.code.save()
        self._digests.save()
        self.packages.save()
        if not self._found.items() <= self._recorded.items():
            record = {"format_version": 1, "digests": self._recorded | self._found}
            write_atomically(self._record, json.dumps(record, indent=1, sort_keys=True) + "\n")

    def digest(self, source: Dataset | Path) -> str:
        """A dataset's own code goes by its name, since only running it tells what it reads."""
        if isinstance(source, Dataset) and source.call:
            for file in source.local_files:
                self.digest(file)
            return source.call
        if isinstance(source, Dataset) and (several := sources_of(source)):
            return joint_digest(several, map(self.digest, several.values()))
        if isinstance(source, Dataset) and (source.is_remote or not source.path):
            return self._digests.of_source(source)
        name = source_name(source)
        if name not in self._found:
            try:
                if isinstance(source, Path):
                    self._found[name] = self._digests.of_file(source)
                else:
                    self._found[name] = self._digests.of_source(source)
            except MissingSource as error:
                if name not in self._recorded:
                    raise
                self.absent[name] = error
                self._found[name] = self._recorded[name]
        return self._found[name]

    def unrecorded_digest(self, file: Path) -> str:
        """Digest a file whose path is to stay out of the results."""
        return self._digests.of_file(file)

    def version(self, framework: Framework) -> str:
        """The framework package's version, as keys spell it."""
        if framework.python:
            return self._installed(framework)[0]
        lines = lock_lines(framework.lock or lock_file(framework.backend))
        pin = re.compile(rf"(?i){load_info(framework.backend).PACKAGE}(-[cg]pu)?\s*==\s*([\w.+!]+)")
        versions = sorted({found[2] for line in lines if (found := pin.match(line))})
        if not versions:
            # It comes from an address or a file, which only the lock as a whole identifies.
            return _lock_digest(framework)
        if not framework.lock:
            return spelt(framework.backend, versions[0])
        # Version 0.1 keyed runs by their lock's digest, so the first one seen spells this version.
        name = f"{framework.name}=={','.join(versions)}"
        return self._found.setdefault(name, self._recorded.get(name) or _lock_digest(framework))

    def software(self, framework: Framework) -> Software:
        code = self.code.digest(stage_modules("train", framework.backend))
        lock = self._installed(framework)[1] if framework.python else _lock_digest(framework)
        return Software(code=code, lock=lock)

    def _installed(self, framework: Framework) -> list[str]:
        """Return the framework's version in the user's interpreter, and the digest of all there."""
        assert framework.python
        name, interpreter = (
            interpreter_name(framework),
            Interpreter(framework.backend, framework.python),
        )
        try:
            self._found[name] = f"{interpreter.version} {interpreter.digest}"
        except MissingInterpreter as error:
            if name not in self._recorded:
                raise
            self.absent[name], self._found[name] = error, self._recorded[name]
        return self._found[name].split()


def interpreter_name(framework: Framework) -> str:
    return f"python:{framework.backend}:{framework.python}"


def source_name(source: Dataset | Path) -> str:
    if isinstance(source, Path):
        return f"file:{source}"
    return f"{source.source}:{source.path}{how_read(source)}"


def source_names(source: Dataset | Path) -> list[str]:
    if isinstance(source, Dataset) and source.call:
        return list(map(source_name, source.local_files))
    several = () if isinstance(source, Path) else sources_of(source).values()
    return list(map(source_name, several or [source]))


def _lock_digest(framework: Framework) -> str:
    """Covers the image's recipe and both devices' locks, since a job's node chooses its device."""
    bundled = (lock_file(framework.backend), lock_file(f"{framework.backend}-gpu"))
    files = [framework.lock] if framework.lock else list(filter(Path.exists, bundled))
    return key_of([key_of(lock_lines(file)) for file in (*files, *ROOT.glob("docker/Dockerfile"))])
