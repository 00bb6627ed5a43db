"""The one place that decides whether a job's stored results are out of date."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from crosstrain.errors import CrosstrainError
from crosstrain.files import remove
from crosstrain.importers.reads import changes_since
from crosstrain.launch.job import Job
from crosstrain.pipeline.content import settle
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.pipeline.own_data import stored_data_stands
from crosstrain.pipeline.planned import JobSpec, PlannedJob
from crosstrain.results.layout import ModelFiles, RunFiles
from crosstrain.results.records import ImportRecord, ParityRecord, RunId, RunRecord
from crosstrain.results.stamps import NUMERICS, read_stamp, remove_stamp
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.prepare_called import CalledJob
from crosstrain.stages.train import TrainJob
from crosstrain.timing.job import TimingJob
from crosstrain.training.numerics import Trained

FILLING_THE_CACHE = ("environment", "image", "download")
ON_DEMAND = (*FILLING_THE_CACHE, "prepare", "model", "check", "probe")
"""The rules whose jobs run only for another pending job, or when their files are asked for."""


class Staleness:
    def __init__(
        self, study: KeyedStudy, deployment: Deployment, training: Mapping[RunId, PlannedJob]
    ) -> None:
        self._study, self._deployment, self._training = study, deployment, training
        self._pending: dict[PlannedJob, bool] = {}
        self._forced: set[PlannedJob] = set()
        self._faults: dict[PlannedJob, str | None] = {}
        self._is_current: dict[str, Callable[[PlannedJob, Any], bool]] = {
            "environment": lambda _, job: job.is_cached,
            "download": lambda _, job: job.is_cached,
            "prepare": self._is_prepared,
            "importing": self._is_imported,
            # The disk's free space is in no key.
            "check": lambda *_: False,
            # One that an earlier invocation left may be of other weights, or of another device.
            "probe": lambda *_: False,
            "parity": self._has_parity,
            "timing": lambda _, job: job.is_timed(),
        }

    def is_pending(self, planned: PlannedJob) -> bool:
        if planned not in self._pending:
            is_current = self._is_current.get(planned.stage, self._is_stamped)
            self._pending[planned] = (
                planned in self._forced
                or any(map(self.is_pending, planned.reads))
                or not is_current(planned, planned.spec.job)
                or self.fault(planned) is not None
            )
        return self._pending[planned]

    def force(self, jobs: Collection[PlannedJob]) -> None:
        """Have these jobs do their work again, however current it is."""
        if not self._forced.issuperset(jobs):
            self._forced.update(jobs)
            self._pending.clear()

    def is_redone(self, planned: PlannedJob) -> bool:
        return planned in self._forced or self.fault(planned) is not None

    def fault(self, planned: PlannedJob) -> str | None:
        """Name the corrected fault for which a finished run is made again."""
        if planned not in self._faults:
            self._faults[planned], job, spec = None, planned.spec.job, planned.spec
            stamp = read_stamp(spec.stamp) if isinstance(job, TrainJob) else None
            if stamp and stamp.numerics < NUMERICS and stamp.key == spec.key:
                assert isinstance(job, TrainJob)
                self._faults[planned] = Trained.of(RunFiles(job.folder), job.data).fault
        return self._faults[planned]

    def withdraw(self, jobs: Iterable[PlannedJob], scheduled: Collection[PlannedJob]) -> None:
        """Remove the stamps that these jobs outdate, so that none survives an interruption."""
        outdated = set[PlannedJob]()
        for planned in filter(self.is_pending, jobs):
            if planned not in scheduled and outdated.isdisjoint(planned.reads):
                continue
            outdated.add(planned)
            spec, stamp = planned.spec, read_stamp(planned.spec.stamp)
            # Under another key, or after the user's code, the job may yet find its work done.
            may_stand = stamp and (stamp.key != spec.key or spec.is_of_own_code)
            if self.is_redone(planned) or not may_stand:
                remove_stamp(spec.stamp)
            if isinstance(spec.job, CalledJob):
                spec.job.note_what_is_absent()
            for record in spec.job.overlapping() if isinstance(spec.job, TimingJob) else ():
                remove_stamp(record.with_name(spec.stamp.name))
                if planned in self._forced:
                    remove(record)

    def _is_stamped(self, planned: PlannedJob, _: Job) -> bool:
        """Say whether the stamp is of what the job would make from its inputs as they are now."""
        if not (stamp := read_stamp(planned.spec.stamp)):
            return False
        with suppress(CrosstrainError):
            digest, device = self._study.sources.digest, self._deployment.expected_device
            return stamp.content == settle(planned.spec, digest, device).content
        return False

    def _is_prepared(self, planned: PlannedJob, job: Job) -> bool:
        """The content key differs from the folder's only if a tokenizer's padding has changed."""
        spec, stamp = planned.spec, read_stamp(planned.spec.stamp)
        if stamp and isinstance(job, CalledJob):
            return stored_data_stands(job)
        return stamp is not None and spec.content in (spec.key, stamp.content)

    def _is_imported(self, planned: PlannedJob, job: ImportingJob) -> bool:
        """Only the last import knows what else the user's code read."""
        if not self._is_stamped(planned, job):
            return False
        record = ImportRecord.read(ModelFiles(job.graph.parent).record)
        _, differs, absent = changes_since(record, self._study.sources.unrecorded_digest)
        if any(file in absent.values() for _, file in job.local_files):
            # It cannot run without the files that the study names, so its record stands in.
            return True
        return not differs and absent.keys() <= {*record.reads.required}

    def _has_parity(self, planned: PlannedJob, job: ParityJob) -> bool:
        loaded = self._study.loaded
        runs = (
            self._training[RunId(experiment=job.config.name, framework=framework.name, seed=seed)]
            for framework in loaded.frameworks_of(job.config)
            for seed in loaded.study.seeds
        )
        if any(map(self.is_pending, runs)):
            # What trains must be vouched for on the kind of device that it trains on.
            found = self._is_stamped(planned, job)
        else:
            stamp = read_stamp(planned.spec.stamp)
            cannot_run = self._study.lacks_files(job.config) and job.record.exists()
            found = cannot_run or (stamp is not None and stamp.key == planned.spec.key)
        # A disagreement that was let through with a warning must stop a stricter study.
        return found and not (job.stops_on_disagreement and ParityRecord.read(job.record).failure)


def discard_checkpoints(spec: JobSpec) -> None:
    job = cast(TrainJob, spec.job)
    remove(job.checkpoints)
    # Their folder is named after the file that the run started from, which only it recorded.
    if spec.unsettled and (record := RunRecord.find(RunFiles(job.folder).record)):
        remove(job.checkpoints.with_name(record.keys.trajectory))
