"""The train stage on parameter servers: a coordinator, an evaluator, workers and servers."""

import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from crosstrain.backends import load_backend, load_part
from crosstrain.backends.api import NetworkSpec, ProcessGroup, Session, State
from crosstrain.backends.roles import COORDINATOR, EVALUATOR, Order, ServerRanks
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.machine.usage import UsageMeter
from crosstrain.models.graph import build_graph
from crosstrain.results.records import Usage
from crosstrain.stages.job import WorkerSpec
from crosstrain.stages.train import Run, TrainJob
from crosstrain.training.batches import Batches
from crosstrain.training.evaluator_queue import EvaluatorQueue, Score
from crosstrain.training.history import Tally
from crosstrain.training.loop import Loop, _Launched
from crosstrain.training.scoring import Scorer
from crosstrain.training.specs import network_spec
from crosstrain.training.transforms import Preprocessing

_USAGE_INTERVAL_S = 1.0


def run(job: TrainJob, worker_spec: WorkerSpec, rank: int) -> None:
    assert worker_spec.scratch
    roles = ServerRanks(worker_spec.placement.workers, job.setup.experiment.distribute.servers or 1)
    queue = EvaluatorQueue(worker_spec.scratch)
    if rank == COORDINATOR:
        try:
            CoordinatedRun(job, worker_spec, roles, queue).train()
        finally:
            queue.close()
        return
    # The coordinator decides when to stop, and needs all the others for its last checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    assistant = Assistant(job, worker_spec, rank, queue)
    if rank == EVALUATOR:
        assistant.evaluate()
    else:
        assistant.serve(roles)


class Assistant:
    """Any member but the coordinator."""

    def __init__(
        self, job: TrainJob, worker_spec: WorkerSpec, rank: int, queue: EvaluatorQueue
    ) -> None:
        self.job, self.placement, self.queue = job, worker_spec.placement, queue
        self.process_group, self.manifest = worker_spec.process_group(rank), read_manifest(job.data)
        self.graph = build_graph(job.setup, self.manifest)
        self.transform = Preprocessing.of(job.setup)

    def serve(self, roles: ServerRanks) -> None:
        job = self.job
        batches = Batches(
            open_split(job.data, "train"),
            self.transform,
            self.manifest.class_counts["train"],
            job.setup.experiment,
            self.graph,
            job.seed,
        )
        servers = load_part(job.framework.backend, "servers")
        serving = servers.serve(self._spec(), self.process_group, roles, batches.at)
        self._attend(serving.session, lambda: None)

    def evaluate(self) -> None:
        # The GPUs are the workers'.
        spec = replace(self._spec(), device="cpu", precision="float32")
        session = load_backend(self.job.framework.backend).start(spec, ProcessGroup())
        network, experiment = session.build(spec), self.job.setup.experiment
        size = experiment.eval_batch_size or experiment.batch_size
        scorer = Scorer(network, self.transform, size, session, ProcessGroup())
        held_out = open_split(self.job.data, self.manifest.scoring_split)

        def score() -> None:
            if (weights := self.queue.submitted()) is not None:
                network.write_state(State(weights))
                predictions = scorer.answer(held_out)
                assert predictions
                self.queue.answer(Score(loss=predictions.loss, accuracy=predictions.accuracy))

        self._attend(session, score)

    def _spec(self) -> NetworkSpec:
        return network_spec(self.job.setup, self.graph, self.placement, trains=False)

    def _attend(self, session: Session, job: Callable[[], None]) -> None:
        meter, due = UsageMeter(session, ProcessGroup(), self.placement, Usage()), 0.0
        for _ in self.queue.while_open():
            if time.monotonic() > due:
                self.queue.report_usage(self.process_group.rank, meter.read())
                due = time.monotonic() + _USAGE_INTERVAL_S
            job()


class CoordinatedRun(Run):
    def __init__(
        self, job: TrainJob, worker_spec: WorkerSpec, roles: ServerRanks, queue: EvaluatorQueue
    ) -> None:
        self.cluster, self.roles, self.queue = worker_spec.process_group(COORDINATOR), roles, queue
        super().__init__(job, worker_spec.model_copy(update={"addresses": ()}), COORDINATOR)
        self.marks.add("asynchronous")

    def _start_session(self) -> Session:
        servers = load_part(self.job.framework.backend, "servers")
        return servers.coordinate(self.spec, self.cluster, self.roles)

    def _start_meter(self) -> UsageMeter:
        return _GroupMeter(self)

    def _loop(self) -> Loop:
        loop = super()._loop()
        parts = {field.name: getattr(loop, field.name) for field in fields(loop)}
        parts["batch_at"] = self._order
        return AsynchronousLoop(**parts, queue=self.queue, workers=self.roles.worker_count)

    def _order(self, step: int) -> Order:
        nothing = np.empty(0)
        return Order(nothing, nothing, nothing, {}, self.schedule.batch_size(step), step=step)


@dataclass(kw_only=True)
class AsynchronousLoop(Loop):
    """Steps overlap, and so does each epoch's scoring with the next epoch.

    All steps in flight end before a checkpoint or a score, so those are of a definite step.
    """

    queue: EvaluatorQueue
    workers: int
    _being_scored: Tally | None = None

    def run(self) -> None:
        super().run()
        self._collect()

    def _steps_ahead(self) -> int:
        # One at each worker, and one more waiting for it.
        return 2 * self.workers - 1

    def _end_epoch(self) -> None:
        step, epochs = self.position.step, self.history.epochs
        if self._being_scored == self.history.tally or step == (epochs[-1].step if epochs else 0):
            return
        self._collect()
        self.queue.submit(self.network.read_state().weights)
        self._being_scored = self.history.tally
        self.stopwatch.lap("evaluation")

    def _record(self, launched: _Launched) -> None:
        super()._record(launched)
        if self._being_scored is not None and self.queue.has_score:
            self._collect()

    def _save(self, is_last: bool) -> None:
        # A resumed run can score the checkpoint's own weights again, but no earlier ones.
        if self._being_scored != self.history.tally:
            self._collect()
        super()._save(is_last)

    def _collect(self) -> None:
        if (tally := self._being_scored) is not None:
            score, self._being_scored = self.queue.collect(), None
            self._add_epoch(tally.row(self.scored_on, score.loss, score.accuracy))


class _GroupMeter(UsageMeter):
    def __init__(self, run: CoordinatedRun) -> None:
        super().__init__(run.session, run.process_group, run.placement, Usage())
        self._queue, self._roles, self._before = run.queue, run.roles, run.earlier_usage

    def read(self) -> Usage:
        others = (self._queue.usage_of(rank) for rank in range(1, self._roles.servers.stop))
        members, before = [super().read(), *others], self._before
        memory = sum(each.peak_memory_mb or 0 for each in members)
        device = sum(each.peak_device_memory_mb or 0 for each in members)
        shares = [members[rank].foreign_cpu_share for rank in self._roles.workers]
        known = [share for share in shares if share is not None]
        return Usage(
            peak_memory_mb=max(memory, before.peak_memory_mb or 0),
            peak_device_memory_mb=max(device, before.peak_device_memory_mb or 0) or None,
            foreign_cpu_share=statistics.mean(known) if known else None,
        )
