"""Start each side in its own environment, one after the other, and deliver what they made."""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from crosstrain import events
from crosstrain.bundle import import_lock
from crosstrain.diff import job as side_job
from crosstrain.diff.findings import Findings
from crosstrain.diff.job import SideJob
from crosstrain.diff.matching.map_file import MapFile
from crosstrain.diff.record import RecordFile
from crosstrain.diff.sides import Input, Side
from crosstrain.environments.interpreter import Interpreter
from crosstrain.environments.virtual import Environment, announce
from crosstrain.errors import CrosstrainError, TransientError, naming
from crosstrain.files import replacing
from crosstrain.launch.joblog import TAIL_LINES
from crosstrain.launch.processes import Processes
from crosstrain.launch.ranks import Role
from crosstrain.launch.supervisor import Supervisor
from crosstrain.results.records import Record
from crosstrain.scratch import scratch_folder
from crosstrain.study.document import parse_yaml, read_text
from crosstrain.study.problems import validate
from crosstrain.study.schema import Framework

_VARIABLES = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}
# JAX compiles each eager operation for one use, which takes a third of the time without these
# optimisations. Another version of XLA would abort on a flag that it does not know.
_FOR_LOCKED_JAX = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
}


@dataclass(frozen=True)
class Diff:
    a: Side | Path
    """A model, or a record of one."""
    b: Side
    inputs: tuple[Input, ...]
    own_weights: bool = False
    strict: bool = False
    map: Path | None = None
    save: Path | None = None
    save_map: Path | None = None
    save_weights: Path | None = None
    offers_map: bool = True
    """Whether to leave a map for the user to complete, where tensors are unmatched."""

    def run(self) -> Findings:
        given = self._read_map()
        if isinstance(self.a, Path):
            self._check_inputs(self.a)
        environments = [
            environment_for(each) for each in (self.a, self.b) if isinstance(each, Side)
        ]
        announce(each for each in environments if isinstance(each, Environment))
        with scratch_folder() as scratch:
            record = self.a if isinstance(self.a, Path) else self.save or scratch / "a.record"
            if isinstance(self.a, Side):
                _perform(
                    "A",
                    SideJob(side=self.a, record=record, inputs=self.inputs),
                    environments[0],
                    scratch,
                )
            job = SideJob(
                side=self.b,
                record=record,
                folder=scratch,
                map=given,
                own_weights=self.own_weights,
                strict=self.strict,
                writes_map=bool(self.save_map),
                weights_name=self.save_weights and self.save_weights.name,
            )
            _perform("B", job, environments[-1], scratch)
            findings = Findings.read(scratch / side_job.FINDINGS)
            notes = (*findings.notes, *self._deliver(scratch, findings))
        return findings.model_copy(update={"notes": notes})

    def _read_map(self) -> MapFile:
        if not self.map:
            return MapFile()
        document = parse_yaml(read_text(self.map), str(self.map))
        with naming(self.map):
            if not isinstance(document, dict):
                raise CrosstrainError(
                    "expected `tensors:`, with a line for each pair, as --save-map writes"
                )
            return validate(MapFile, document)

    def _check_inputs(self, record: Path) -> None:
        recorded = RecordFile(record).contents.inputs
        if self.inputs and [e.shape for e in self.inputs] != [e.shape for e in recorded]:
            names = " and ".join(map(str, recorded))
            raise CrosstrainError(f"{record}: it holds its own inputs, {names}; leave --input out")

    def _deliver(self, scratch: Path, findings: Findings) -> list[str]:
        notes = []
        if (made := scratch / side_job.MAP).exists() and self.offers_map:
            names = (Path(f"diff-map{f'-{n}' if n > 1 else ''}.yaml") for n in itertools.count(1))
            file = self.save_map or next(
                e for e in names if not e.exists() or e.read_bytes() == made.read_bytes()
            )
            # The findings matter more than a file that nobody asked for.
            with suppress(*(() if self.save_map else (OSError,))):
                _copy(made, file)
                if findings.unmatched_a and findings.unmatched_b:
                    notes.append(
                        f"to pair the unmatched tensors, complete {file} and give it as --map"
                    )
        if (
            self.save_weights
            and (made := scratch / side_job.WEIGHTS / self.save_weights.name).exists()
        ):
            _copy(made, self.save_weights)
        elif self.save_weights:
            notes.append(
                f"{self.save_weights} was not written, since a matrix of B has no source in A"
            )
        return notes


def environment_for(side: Side) -> Environment | Interpreter:
    """Take the `python` on the path if it has the framework, and otherwise the lock."""
    backend = side.layer.backend
    if side.python:
        return Interpreter(backend, side.python)
    with suppress(CrosstrainError):
        own = Interpreter(backend, Path(shutil.which("python") or "python"))
        # JAX is often there without Flax.
        if own.installed and (side.framework != "flax" or "flax" in own.installed.packages):
            return own
    framework = Framework(name=backend, backend=backend, lock=import_lock(backend))
    return Environment.of(framework, "cpu" if side.device == "cpu" else "gpu")


def _perform(
    label: str, job: SideJob, environment: Environment | Interpreter, scratch: Path
) -> None:
    variables = {} if job.side.device == "cpu" else environment.cuda_variables()
    perform(f"{label}, {job.side.source}", job, environment, scratch, variables, job.side.compile)


def perform(
    subject: str,
    job: Record,
    environment: Environment | Interpreter,
    scratch: Path,
    variables: Mapping[str, str] | None = None,
    compiles: bool = False,
) -> None:
    """Run a job in a framework's process. What that prints is shown if it fails without a cause."""
    console, tail = Console(stderr=True), deque[str](maxlen=TAIL_LINES)
    (file := scratch / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    kind, label = f"{type(job).__module__}:{type(job).__name__}", subject.partition(",")[0]
    is_eager_jax = environment == Environment.bundled("jax-import") and not compiles
    usual = _FOR_LOCKED_JAX if is_eager_jax else {}
    with console.status(Text(f"starting {label}")) as status:

        def hear(event: events.Event) -> None:
            status.update(Text(event.text)) if event.kind == "status" else tail.append(str(event))

        try:
            with events.sent_to(hear), Processes() as processes:
                environment.build()
                processes.start(
                    0,
                    [*environment.command, "side", kind, str(file), f"--parent={os.getpid()}"],
                    {**usual, **os.environ, **_VARIABLES, **(variables or {})},
                )
                Supervisor([Role(label)], scratch, processes).wait()
        except CrosstrainError as error:
            printed = (
                "".join(f"\n  | {line}" for line in tail)
                if isinstance(error, TransientError)
                else ""
            )
            raise CrosstrainError(f"{subject}: {error}{printed}") from None


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)
