"""The train stage on parameter servers: a coordinator, an evaluator, workers and servers."""

import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from crosstrain.backends import load_backend, load_part
from crosstrain.backends.protocol import Blueprint, Session, State, Team
from crosstrain.backends.roles import COORDINATOR, EVALUATOR, Order, Roles
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.model.graph import build_graph
from crosstrain.study.records import Usage
from crosstrain.training.batches import Batches
from crosstrain.training.blueprints import make_blueprint
from crosstrain.training.desk import Desk, Score
from crosstrain.training.history import Tally
from crosstrain.training.inputs import Preprocessing
from crosstrain.training.loop import Loop, _Launched
from crosstrain.training.run import Run
from crosstrain.training.scoring import Scorer
from crosstrain.training.usage import UsageMeter
from crosstrain.training.work import Assignment, Training

_USAGE_INTERVAL_S = 1.0


def train(work: Training, assignment: Assignment, rank: int) -> None:
    assert assignment.scratch
    roles = Roles(assignment.placement.workers, work.setup.experiment.distribute.servers or 1)
    desk = Desk(assignment.scratch)
    if rank == COORDINATOR:
        try:
            CoordinatedRun(work, assignment, roles, desk).train()
        finally:
            desk.close()
        return
    # The coordinator decides when to stop, and needs all the others for its last checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    assistant = Assistant(work, assignment, rank, desk)
    if rank == EVALUATOR:
        assistant.evaluate()
    else:
        assistant.serve(roles)


class Assistant:
    """Any member but the coordinator."""

    def __init__(self, work: Training, assignment: Assignment, rank: int, desk: Desk) -> None:
        self.work, self.placement, self.desk = work, assignment.placement, desk
        self.team, self.manifest = assignment.team(rank), read_manifest(work.data)
        self.graph = build_graph(work.setup, self.manifest)
        self.transform = Preprocessing.of(work.setup)

    def serve(self, roles: Roles) -> None:
        work = self.work
        batches = Batches(
            open_split(work.data, "train"),
            self.transform,
            self.manifest.class_counts["train"],
            work.setup.experiment,
            self.graph,
            work.seed,
        )
        servers = load_part(work.framework.backend, "servers")
        serving = servers.serve(self._blueprint(), self.team, roles, batches.at)
        self._attend(serving.session, lambda: None)

    def evaluate(self) -> None:
        # The GPUs are the workers'.
        blueprint = replace(self._blueprint(), device="cpu", precision="float32")
        session = load_backend(self.work.framework.backend).start(blueprint, Team())
        network, experiment = session.build(blueprint), self.work.setup.experiment
        size = experiment.eval_batch_size or experiment.batch_size
        scorer = Scorer(network, self.transform, size, session, Team())
        held_out = open_split(self.work.data, self.manifest.scoring_split)

        def score() -> None:
            if (weights := self.desk.submitted()) is not None:
                network.write_state(State(weights))
                answers = scorer.answer(held_out)
                assert answers
                self.desk.answer(Score(loss=answers.loss, accuracy=answers.accuracy))

        self._attend(session, score)

    def _blueprint(self) -> Blueprint:
        return make_blueprint(self.work.setup, self.graph, self.placement, trains=False)

    def _attend(self, session: Session, duty: Callable[[], None]) -> None:
        meter, due = UsageMeter(session, Team(), self.placement, Usage()), 0.0
        for _ in self.desk.while_open():
            if time.monotonic() > due:
                self.desk.report_usage(self.team.rank, meter.read())
                due = time.monotonic() + _USAGE_INTERVAL_S
            duty()


class CoordinatedRun(Run):
    def __init__(self, work: Training, assignment: Assignment, roles: Roles, desk: Desk) -> None:
        self.cluster, self.roles, self.desk = assignment.team(COORDINATOR), roles, desk
        super().__init__(work, assignment.model_copy(update={"addresses": ()}), COORDINATOR)
        self.marks.add("asynchronous")

    def _start_session(self) -> Session:
        servers = load_part(self.work.framework.backend, "servers")
        return servers.coordinate(self.blueprint, self.cluster, self.roles)

    def _start_meter(self) -> UsageMeter:
        return _TeamMeter(self)

    def _loop(self) -> Loop:
        loop = super()._loop()
        parts = {field.name: getattr(loop, field.name) for field in fields(loop)}
        parts["batch_at"] = self._order
        return AsynchronousLoop(**parts, desk=self.desk, workers=self.roles.worker_count)

    def _order(self, step: int) -> Order:
        nothing = np.empty(0)
        return Order(nothing, nothing, nothing, {}, self.course.batch_size(step), step=step)


@dataclass(kw_only=True)
class AsynchronousLoop(Loop):
    """Steps overlap, and so does each epoch's scoring with the next epoch.

    All steps in flight end before a checkpoint or a score, so those are of a definite step.
    """

    desk: Desk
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
        self.desk.submit(self.network.read_state().weights)
        self._being_scored = self.history.tally
        self.stopwatch.lap("evaluation")

    def _record(self, launched: _Launched) -> None:
        super()._record(launched)
        if self._being_scored is not None and self.desk.has_score:
            self._collect()

    def _save(self, is_last: bool) -> None:
        # A resumed run can score the checkpoint's own weights again, but no earlier ones.
        if self._being_scored != self.history.tally:
            self._collect()
        super()._save(is_last)

    def _collect(self) -> None:
        if (tally := self._being_scored) is not None:
            score, self._being_scored = self.desk.collect(), None
            self._add_epoch(tally.row(self.scored_on, score.loss, score.accuracy))


class _TeamMeter(UsageMeter):
    def __init__(self, run: CoordinatedRun) -> None:
        super().__init__(run.session, run.team, run.placement, Usage())
        self._desk, self._roles, self._before = run.desk, run.roles, run.earlier_usage

    def read(self) -> Usage:
        others = (self._desk.usage_of(rank) for rank in range(1, self._roles.servers.stop))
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
