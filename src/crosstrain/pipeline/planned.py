"""A planned job has a place in the DAG: its stamp, what it needs, and whether it is done."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from crosstrain import workspace
from crosstrain.environments.virtual import Environment
from crosstrain.files import write_atomically
from crosstrain.launch.job import AnyJob, Job, WorkerJob
from crosstrain.pipeline.keys import Inputs
from crosstrain.pipeline.stamps import find_stamp
from crosstrain.pipeline.upstream import Upstream
from crosstrain.results.layout import Results
from crosstrain.results.records import Record, Software
from crosstrain.stages.environment import EnvironmentJob

_RUN = "{experiment}/{framework}/seed{seed}"


class JobSpec(Record):
    """The planner hands this to `crosstrain stage`: a job, with its stamp and its keys."""

    job: AnyJob
    title: str
    stamp: Path
    content: str = ""
    """It is the content key, as far as the plan knows it."""
    upstream: tuple[Upstream, ...] = ()
    imported: Path | None = None
    """It is the record of the import that the job's model comes from."""
    inputs: Inputs | None = None
    version: str | None = None
    software: Software | None = None
    """The run's keys are made again from this and the two above once its upstream is done."""
    results: Path
    study_file: Path
    """Only messages use it."""
    modules: tuple[str, ...] = ()
    code: str | None = None
    """It is the digest that `modules` had when the job was planned."""
    hardware: str | None = None
    stops_on_disagreement: bool = True
    parity_records: tuple[Path, ...] = ()
    """parity.csv is made from these, which are all of the study's."""
    imports: dict[str, str] = {}

    @property
    def label(self) -> str:
        """It tells the jobs of one run apart, as the title does not."""
        is_run = self.job.stage in ("train", "evaluate", "audit")
        return f"{self.job.stage} {self.title}" if is_run else self.title


def uses_interpreter(job: Job) -> bool:
    """Such a job runs on the host, where the user's interpreter is."""
    return isinstance(job, WorkerJob) and job.framework.python is not None


def stamp_patterns(results: Results) -> dict[str, str]:
    """Return each stage's stamp, with Snakemake's wildcards."""
    own = {
        stage: f"{workspace.STAMPS}/{{key}}/{stage}-{{key}}.key"
        for stage in ("environment", "image", "download", "check")
    }
    return own | {
        "prepare": f"{results.folder}/data/{{key}}/prepare-{{key}}.key",
        "model": f"{results.folder}/data/models/{{key}}/model-{{key}}.key",
        # The probe is large and of no use once it is compared, so it is its own, temporary, stamp.
        "probe": f"{workspace.WORKSPACE}/probes/{{experiment}}/{{framework}}/{{key}}.npz",
        "parity": f"{results.folder}/parity/{{experiment}}/{{framework}}/parity-{{key}}.key",
        "train": f"{results.folder}/runs/{_RUN}/train-{{key}}.key",
        "evaluate": f"{results.folder}/runs/{_RUN}/evaluate-{{key}}.key",
        "audit": f"{results.folder}/runs/{_RUN}/audit-{{key}}.key",
        "timing": f"{results.timing('{key}').parent}/timing-{{key}}.key",
        "health": f"{results.health.parent}/health-{{key}}.key",
        # Among the runs, so that DVC moves it with the results that it vouches for.
        "report": f"{results.folder}/runs/report-{{key}}.key",
    }


def log_pattern(results: Results, stage: str) -> str:
    place = {"probe": "{experiment}/{framework}/", "train": f"{_RUN}/"}
    place |= {"parity": place["probe"], "evaluate": place["train"], "audit": place["train"]}
    return f"{results.folder}/logs/{place.get(stage, '')}{stage}-{{key}}.log"


@dataclass(eq=False)
class PlannedJob:
    spec: JobSpec
    key: str
    environment: Environment
    """It holds what the job imports, or what its workers do."""
    needs: list["PlannedJob"] = field(default_factory=list)
    """These must be done before this one starts."""
    reads: list["PlannedJob"] = field(default_factory=list)
    """A rerun of one of these `needs` outdates this job even under the same key."""
    member_environments: tuple[Environment | None, ...] = ()
    """A shared job has one for each member, or None for a user's own interpreter."""
    turn: int = 0
    """Lower ones go first."""
    is_done: Callable[[], bool] | None = None
    """It overrides the stamp, for what is kept in the cache or must also have passed."""
    redo: bool = False
    fault: str | None = None
    """It names the corrected fault for which a finished run is made again."""

    @property
    def stage(self) -> str:
        return self.spec.job.stage

    @cached_property
    def is_pending(self) -> bool:
        if self.redo or any(planned.is_pending for planned in self.reads):
            return True
        return not (
            self.is_done() if self.is_done else find_stamp(self.spec.stamp, self.spec.content)
        )

    @property
    def awaits_import(self) -> bool:
        """Until its import has run, nothing can tell whether this job has work to do."""
        return any(each.is_pending for each in self.reads if each.stage == "importing")

    @property
    def waits_for(self) -> list["PlannedJob"]:
        """A finished job needs nothing, so that no new file time or missing input can rerun it."""
        return [planned for planned in self.needs if planned.is_pending] if self.is_pending else []

    @cached_property
    def job_file(self) -> Path:
        text = self.spec.model_dump_json(exclude_none=True, indent=1)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        path = workspace.JOBS / f"{self.stage}-{digest}.json"
        if self.is_pending and not path.exists():
            write_atomically(path, text, durable=False)
        return path


def environments_of(planned: Iterable[PlannedJob]) -> list[Environment]:
    """List the environments that these jobs build."""
    jobs = (each.spec.job for each in planned)
    return [Environment(job.name, job.lock) for job in jobs if isinstance(job, EnvironmentJob)]
