"""Have a port written, prove it, and deliver it."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from crosstrain.diff.command import Diff, environment_for, perform
from crosstrain.diff.findings import Findings
from crosstrain.diff.matching.map_file import Ignored, MapFile
from crosstrain.diff.sides import Input, Side
from crosstrain.environments.interpreter import Interpreter
from crosstrain.environments.virtual import Environment, announce
from crosstrain.errors import CrosstrainError
from crosstrain.port import summary as files
from crosstrain.port.delivery import check_folder, deliver
from crosstrain.port.job import Failures, TestJob, WriteJob
from crosstrain.port.reference import OTHER_SIZES
from crosstrain.port.runs import PortedRun
from crosstrain.port.summary import Summary, TargetName
from crosstrain.scratch import scratch_folder

UNPROVEN = "unproven"
"""The folder, inside the one that was asked for, of a port that failed its proof."""


@dataclass
class Outcome:
    summary: Summary
    failures: dict[str, str]
    findings: Findings | None = None
    files: list[Path] = field(default_factory=list)

    @property
    def is_proven(self) -> bool:
        return not self.failures and (self.findings is None or self.findings.same)


@dataclass(frozen=True)
class Port:
    source: Side | PortedRun
    inputs: tuple[Input, ...]
    target: TargetName
    folder: Path
    python: Path | None = None
    """An interpreter that has the target."""

    def run(self) -> Outcome:
        is_run = isinstance(self.source, PortedRun)
        check_folder(self.folder, [*files.ALWAYS, *((files.TRAIN, files.START) if is_run else ())])
        own = (
            self.source.environment
            if isinstance(self.source, PortedRun)
            else environment_for(self.source)
        )
        environments = own, environment_for(self._port_side(Path()))
        announce(each for each in environments if isinstance(each, Environment))
        with scratch_folder() as scratch:
            outcome = self._written(made := scratch / "port", environments, "")
            if outcome.failures.keys() == {OTHER_SIZES}:
                reason = "code for any size was not found to compute the same at all of them"
                outcome = self._written(made := scratch / "fixed", environments, reason)
            if not any(": " in each and ".py:" in each for each in outcome.failures.values()):
                outcome.findings = self._compared(made, outcome.summary, scratch)
            outcome.files = deliver(
                made, self.folder if outcome.is_proven else self.folder / UNPROVEN
            )
        return outcome

    def _written(
        self, made: Path, environments: tuple[Environment | Interpreter, ...], reason: str
    ) -> Outcome:
        source, scratch = self.source, made.parent
        made.mkdir()
        job = WriteJob(
            source=source.path
            if isinstance(source, PortedRun)
            else source.model_copy(update={"device": "cpu", "compile": False}),
            inputs=self.inputs,
            target=self.target,
            folder=made,
            summary=scratch / "summary.json",
            fixed_because=reason,
        )
        perform(str(getattr(source, "path", None) or source.source), job, environments[0], scratch)  # type: ignore[union-attr]
        summary = Summary.model_validate_json(job.summary.read_bytes())
        if isinstance(source, PortedRun):
            summary = source.with_recipe(summary, made, self.folder)
        _format(made)
        test = TestJob(port=made, failures=scratch / "failures.json")
        perform("the port", test, environments[1], scratch)
        return Outcome(summary, Failures.model_validate_json(test.failures.read_bytes()).tests)

    def _port_side(self, made: Path) -> Side:
        own = (
            self.source.model_dump(include={"device", "dtype", "compile"})
            if isinstance(self.source, Side)
            else {}
        )
        return Side(
            source=f"{made / files.MODEL}:load", framework=self.target, python=self.python, **own
        )

    def _compared(self, made: Path, summary: Summary, scratch: Path) -> Findings | None:
        if isinstance(self.source, PortedRun):
            return None
        unused = tuple(name.partition(".")[2] for name in summary.unused)
        (given := scratch / "map.yaml").write_text(
            MapFile(ignore=Ignored(a=unused)).model_dump_json(), encoding="utf-8"
        )
        diff = Diff(
            self.source,
            self._port_side(made),
            self.inputs,
            True,
            map=given,
            save_map=scratch / "found.yaml",
        )
        return diff.run()


def _format(folder: Path) -> None:
    for command in (["check", "--select", "I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "--quiet", "."]
        if (done := subprocess.run(ruff, cwd=folder, capture_output=True, text=True)).returncode:
            raise CrosstrainError(f"the printed code is not valid: {done.stdout}{done.stderr}")
