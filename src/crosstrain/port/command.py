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
    is_sound: bool = True
    """False for a run that failed its audit, whose graph is not the user's model."""

    @property
    def is_proven(self) -> bool:
        return self.is_sound and not self.failures and (self.findings is None or self.findings.same)


@dataclass(frozen=True)
class Port:
    source: Side | PortedRun
    inputs: tuple[Input, ...]
    target: TargetName
    folder: Path
    python: Path | None = None
    """An interpreter that has the target."""

    def run(self) -> Outcome:
        source = self.source
        further = (files.TRAIN, files.START) if isinstance(source, PortedRun) else ()
        check_folder(self.folder, [*files.ALWAYS, *further])
        with scratch_folder() as scratch:
            own = (
                environment_for(source) if isinstance(source, Side) else source.environment(scratch)
            )
            environments = own, environment_for(self._port_side(Path()))
            announce(each for each in environments if isinstance(each, Environment))
            outcome = self._written(made := scratch / "port", environments, "")
            if outcome.failures.keys() == {OTHER_SIZES}:
                reason = "code for any size was not found to compute the same at all of them"
                outcome = self._written(made := scratch / "fixed", environments, reason)
            if not any(": " in each and ".py:" in each for each in outcome.failures.values()):
                outcome.findings = self._compared(made, outcome.summary, scratch)
            outcome.is_sound = isinstance(source, Side) or not source.model.audit_failure
            folder = self.folder if outcome.is_proven else self.folder / UNPROVEN
            if isinstance(source, PortedRun):
                # Only now is its folder known, from which train.py finds the data.
                outcome.summary = source.with_recipe(outcome.summary, made, folder)
                _format(made)
            outcome.files = deliver(made, folder)
        return outcome

    def _written(
        self, made: Path, environments: tuple[Environment | Interpreter, ...], reason: str
    ) -> Outcome:
        source, scratch = self.source, made.parent
        made.mkdir()
        job = WriteJob(
            source=source.spec(scratch)
            if isinstance(source, PortedRun)
            else source.model_copy(update={"device": "cpu", "compile": False}),
            inputs=self.inputs,
            target=self.target,
            folder=made,
            summary=scratch / "summary.json",
            fixed_because=reason,
        )
        subject = source.source if isinstance(source, Side) else str(source.path)
        perform(subject, job, environments[0], scratch)
        summary = Summary.model_validate_json(job.summary.read_bytes())
        _format(made)
        test = TestJob(port=made, failures=scratch / "failures.json")
        perform("the port", test, environments[1], scratch)
        failures = Failures.model_validate_json(test.failures.read_bytes()).tests
        if said := failures.pop(files.SAME_LOSS, None):
            # The model is of use without its loss.
            for name in (files.LOSS, files.LOSS_TEST):
                (made / name).unlink()
            cause = f"{files.LOSS} did not compute the run's loss: {said}"
            summary = summary.model_copy(update={"no_recipe_because": cause})
        return Outcome(summary, failures)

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
            return self._compared_with_run(self.source, made, summary, scratch)
        unused = tuple(name.partition(".")[2] for name in summary.unused)
        (given := scratch / "map.yaml").write_text(
            MapFile(ignore=Ignored(a=unused)).model_dump_json(), encoding="utf-8"
        )
        diff = Diff(
            self.source,
            self._port_side(made),
            self.inputs,
            own_weights=True,
            offers_map=False,
            map=given,
        )
        return diff.run()

    def _compared_with_run(
        self, run: PortedRun, made: Path, summary: Summary, scratch: Path
    ) -> Findings | None:
        if not (own := summary.side):
            return None
        sides = run.side(own, scratch), self._port_side(made)
        findings = Diff(*sides, own.inputs, own_weights=True, offers_map=False).run()
        # The module that stands in for the run cannot hold the run's L2 penalties.
        warnings = tuple(each for each in findings.warnings if "L2 penalty" not in each.cause)
        side = findings.side_a.model_copy(update={"source": str(run.path)})
        return findings.model_copy(update={"side_a": side, "warnings": warnings})


def _format(folder: Path) -> None:
    for command in (["check", "--select", "I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "--quiet", "."]
        if (done := subprocess.run(ruff, cwd=folder, capture_output=True, text=True)).returncode:
            raise CrosstrainError(f"the printed code is not valid: {done.stdout}{done.stderr}")
