"""Plan the timing stage: who contends, who is compared with whom, and who can share a machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from crosstrain.errors import CrosstrainError
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.imports import source_framework
from crosstrain.pipeline.keys import key_of, speed_key
from crosstrain.pipeline.stamps import read_stamp
from crosstrain.results.layout import ModelFiles, Results
from crosstrain.results.records import ORIGINAL, ImportRecord, TimingIndex
from crosstrain.results.timing import TimingRecord
from crosstrain.stages.contender import ContenderJob
from crosstrain.stages.timing import TimingJob
from crosstrain.study.baselines import baselines, fewest_workers
from crosstrain.study.experiments import Execution
from crosstrain.study.schema import Framework, Setup, TimingOptions

if TYPE_CHECKING:
    from crosstrain.pipeline.plan import Plan

Name = tuple[str, str]
"""It holds an experiment and a framework."""


@dataclass
class TimingPlan:
    plan: "Plan"
    _contenders: dict[Name, ContenderJob] = field(default_factory=dict)
    _untimed: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        loaded = self.plan.loaded
        self._options = loaded.study.timing or TimingOptions()
        for setup in loaded.setups if loaded.study.timing else ():
            if why := _why_untimed(setup):
                self._untimed[setup.name] = why
                continue
            for framework in loaded.frameworks_of(setup):
                self._contenders[setup.name, framework.name] = self._contender(setup, framework)
            if has_plain_loop(setup):
                self._contenders.setdefault((setup.name, ORIGINAL), self._original(setup))

    @property
    def index(self) -> TimingIndex | None:
        keys: dict[str, dict[str, str]] = defaultdict(dict)
        for (experiment, framework), job in self._contenders.items():
            keys[experiment][framework] = job.key
        index = TimingIndex(options=self._options, contenders=keys, untimed=self._untimed)
        return index if self.plan.study.timing else None

    def jobs(self) -> Iterator[tuple[str, TimingJob]]:
        """Yield a key and a job for each kind of machine that the contenders need."""
        first: dict[str, ContenderJob] = {}
        for job in self._contenders.values():
            first.setdefault(job.key, job)
        by_machine: dict[object, dict[str, dict[str, float]]] = defaultdict(dict)
        for contrast in self._contrasts():
            machines = {self._machine(first[key]) for key in contrast}
            if len(machines) == 1 and all(self.plan.can_run(first[key]) for key in contrast):
                by_machine[machines.pop()][key_of(sorted(contrast))] = contrast
        for contrasts in by_machine.values():
            keys = {key for contrast in contrasts.values() for key in contrast}
            key = key_of(sorted(keys), self._options.model_dump())
            yield (
                key,
                TimingJob(
                    members=tuple(job for each, job in first.items() if each in keys),
                    contrasts=tuple(contrasts.values()),
                    options=self._options,
                    budget_share=1 / len(by_machine),
                    one_image=self.plan.site.uses_pods,
                    record=self.plan.results.timing(key),
                ),
            )

    def _contender(self, setup: Setup, framework: Framework) -> ContenderJob:
        plan, keyed = self.plan, self.plan.experiments[setup.name]
        version = plan.sources.version(framework)
        if keyed.upstream or plan.lacks_files(setup):
            # Other weights take the same time, and these may not exist yet.
            setup = _changed(setup, weights=None)
        return ContenderJob(
            key=key_of(
                speed_key(setup, keyed.keys.data), framework.name, framework.backend, version
            ),
            setup=_changed(setup, resume_from=None),
            framework=framework,
            seed=min(plan.study.seeds),
            data=plan.results.data(keyed.keys.data),
            graph=plan.results.graph(keyed.keys.model),
        )

    def _original(self, setup: Setup) -> ContenderJob:
        kept = {"threads", "device", "deterministic", "resources"}
        own = setup.experiment.execution.model_dump(include=kept)
        plain = _changed(setup, execution=Execution(preset="stock", **own))
        job = self._contender(plain, source_framework(setup))
        return job.model_copy(update={"key": key_of(job.key, ORIGINAL), "is_original": True})

    def _contrasts(self) -> Iterator[dict[str, float]]:
        plan, keys = self.plan, {name: job.key for name, job in self._contenders.items()}
        if plan.study.benchmark:
            # A score is a mean over the workloads, and stands with nothing to be set against.
            for framework in plan.study.frameworks:
                own = {key for (_, name), key in keys.items() if name == framework.name}
                yield from [dict.fromkeys(sorted(own), 1 / len(own))] if own else ()
            return
        # Runs from before this stage existed may be another machine's, so only asking times them.
        is_asked = "timing" in plan.study.model_fields_set
        for pair in self._pairs():
            if not (keys.keys() >= set(pair) and keys[pair[0]] != keys[pair[1]]):
                continue
            cached = {self._contenders[name].setup.experiment.cache_features for name in pair}
            if len(cached) == 1 and (is_asked or not all(plan.predates_timing(*n) for n in pair)):
                yield {keys[pair[0]]: 1, keys[pair[1]]: -1}

    def _pairs(self) -> Iterator[tuple[Name, Name]]:
        loaded = self.plan.loaded
        for _, names in itertools.groupby(self._contenders, lambda name: name[0]):
            yield from itertools.combinations(names, 2)
        data = {name: keyed.keys.data for name, keyed in self.plan.experiments.items()}
        for framework in loaded.study.frameworks:
            setups = [each for each in loaded.setups if framework in loaded.frameworks_of(each)]
            for name, base in (*baselines(setups, loaded.parents, data), *fewest_workers(setups)):
                yield (name, framework.name), (base, framework.name)

    def _machine(self, job: ContenderJob) -> object:
        """A GPU's machine has a processor too, but a pod holds one image."""
        resources = tuple(sorted(job.setup.experiment.execution.resources.items()))
        if not self.plan.site.uses_pods:
            return resources
        return resources, self.plan.environment_of(job.setup, job.framework)


def _changed(setup: Setup, **changes: object) -> Setup:
    return setup.model_copy(update={"experiment": setup.experiment.model_copy(update=changes)})


def _why_untimed(setup: Setup) -> str | None:
    experiment = setup.experiment
    if experiment.distribute.launcher != "local":
        return "its workers run on several machines"
    if experiment.distribute.strategy != "all_reduce":
        return "its workers take their steps asynchronously"
    return "it does not train" if 0 in (experiment.epochs, experiment.max_steps) else None


def has_plain_loop(setup: Setup) -> bool:
    """Say whether a plain loop round the original would do the same work as the experiment."""
    experiment = setup.experiment
    is_plain = experiment.precision in ("float32", "tf32") and experiment.distribute.workers == 1
    is_whole = experiment.micro_batches == 1 and not experiment.cache_features
    return is_plain and is_whole and len(imported_layers(setup.model)) == 1


def overlapping(job: TimingJob, results: Results) -> Iterator[tuple[Path, TimingRecord | None]]:
    """List the stored records that this job would replace. A damaged one is None."""
    for file in results.timing_records():
        record = None
        with suppress(CrosstrainError):
            record = TimingRecord.read(file)
        if record is None or not record.keys.isdisjoint(each.key for each in job.members):
            yield file, record


def imports_of(job: TimingJob) -> dict[str, str]:
    """A contender's key is known before its model is imported, so it cannot hold these."""
    found = {}
    for member in (each for each in job.members if imported_layers(each.setup.model)):
        record = ImportRecord.read(ModelFiles(member.graph.parent).record)
        found[member.key] = key_of(record.graph, sorted(record.sources.values()))
    return found


def is_current(record: TimingRecord, job: TimingJob) -> bool:
    now = imports_of(job)
    is_same = all(now.get(key, digest) == digest for key, digest in record.imports.items())
    return is_same and record.options == job.options


def is_timed(job: TimingJob, results: Results) -> bool:
    """Rounds serve any study whose contenders they hold, wherever it is planned."""
    wanted, apart = {each.key for each in job.members if not each.is_original}, False
    for file, record in overlapping(job, results):
        stamps = map(read_stamp, file.parent.glob("timing-*.key"))
        if record is None:
            return False
        if any(stamps) and is_current(record, job):
            if file == job.record or record.keys >= {each.key for each in job.members}:
                return True
            wanted, apart = wanted - record.keys, apart or record.one_image
    return apart and not wanted
