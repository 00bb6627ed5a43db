"""The train stage: put a run's parts together, drive the loop, and write what it leaves."""

import platform
import signal
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from crosstrain import __version__, events
from crosstrain.backends import load_backend
from crosstrain.backends.api import Session, State
from crosstrain.data.prepared import Examples, open_split, read_manifest
from crosstrain.files import as_keyed
from crosstrain.machine.usage import DISTURBED_SHARE, UsageMeter
from crosstrain.models.graph import build_graph
from crosstrain.models.weights import Tensors, starting_weights, write_weights
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Keys, Mark, ParityRecord, RunRecord, Timing, Usage
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.study.schema import Tracking
from crosstrain.training.batches import Batches, Transform
from crosstrain.training.checkpoint_folder import CheckpointFolder
from crosstrain.training.checkpoints import Header, Origin, Position
from crosstrain.training.device_dataset import DeviceDataset, should_reside
from crosstrain.training.features import FrozenPrefix
from crosstrain.training.history import History
from crosstrain.training.loop import Diverged, Loop
from crosstrain.training.numerics import NUMERICS
from crosstrain.training.profiling import Profiler
from crosstrain.training.resuming import given_checkpoint
from crosstrain.training.schedule import Schedule
from crosstrain.training.scoring import Scorer
from crosstrain.training.specs import describe_rewrites, network_spec
from crosstrain.training.stopwatch import Stopwatch
from crosstrain.training.transforms import Preprocessing


class TrainJob(WorkerJob):
    stage: Literal["train"] = "train"
    run: Path
    checkpoints: Path
    keys: Keys
    tracking: Tracking | None = None
    spares_checkpoints: bool = False
    """The study asks for no interval, so those that would slow the run are left out."""
    pinned_steps: tuple[int, ...] = ()
    """Other experiments start from these checkpoints."""
    parity: tuple[Path, ...] = ()
    """The records that vouch for this run."""


def run(job: TrainJob, worker_spec: WorkerSpec, rank: int) -> None:
    Run(job, worker_spec, rank).train()


class Run:
    """One worker's part in a run. All of them do the same, but only the first writes files."""

    def __init__(self, job: TrainJob, worker_spec: WorkerSpec, rank: int) -> None:
        self.job, self.placement, self.process_group = (
            job,
            worker_spec.placement,
            worker_spec.process_group(rank),
        )
        self.stopwatch = Stopwatch(worker_spec.started_at)
        setup, self.experiment = job.setup, job.setup.experiment
        self.files, self.keys = RunFiles(job.run), job.keys
        keep = self.experiment.keep_checkpoints
        self.checkpoints = CheckpointFolder(job.checkpoints, keep, job.pinned_steps)
        self.manifest = read_manifest(job.data)
        self.schedule = Schedule(self.experiment, self.manifest.count("train"))
        self.origin = Origin(
            setup=setup,
            dataset=self.manifest,
            framework=job.framework,
            seed=job.seed,
            machine=worker_spec.machine,
            placement=self.placement,
            numerics=NUMERICS,
            software=job.keys.software,
        )
        self.graph = build_graph(setup, self.manifest)
        cached = self.experiment.cache_features
        trained = self.graph.split_frozen_prefix()[1] if cached else self.graph
        self.spec = network_spec(setup, trained, self.placement, trains=True)
        self.eval_batch_size = self.experiment.eval_batch_size or self.experiment.batch_size
        self.marks: set[Mark] = {"cached_features"} if cached else set()
        if any(ParityRecord.read(file).device != self.placement.device for file in job.parity):
            self.marks.add("unchecked")
        self.session = self._start_session()
        self.network = self.session.build(self.spec)
        self.asked_to_stop = False
        self.profiler: Profiler | None = None

    def _start_session(self) -> Session:
        return load_backend(self.job.framework.backend).start(self.spec, self.process_group)

    def _start_meter(self) -> UsageMeter:
        return UsageMeter(self.session, self.process_group, self.placement, self.earlier_usage)

    def train(self) -> None:
        self._restore()
        loop = self._loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "asked_to_stop", True))
        if self.process_group.rank == 0:
            self.history.write_to(self.files)
        if self.experiment.execution.profile:
            self.marks.add("profiled")
            steps = range(self.position.step, self.schedule.total_steps)
            if self.process_group.rank == 0 and steps:
                self.profiler = Profiler(self.job.framework.backend, self.files.profile, steps)
        self.meter = self._start_meter()
        try:
            with self.profiler or nullcontext():
                loop.run()
            weights = self.state().weights
            if not all(np.isfinite(value).all() for value in weights.values()):
                raise Diverged(max(0, self.history.tally.step - 1))
        except Diverged as divergence:
            self.finish(None, divergence.step)
        else:
            self.finish(weights, None)

    def _restore(self) -> None:
        setup, checkpoint = (
            self.job.setup,
            self.checkpoints.newest(self.origin, self.schedule.total_steps),
        )
        self.position, self.history, self.earlier_usage = Position(), History(), Usage()
        self.finished_timing: Timing | None = None
        if checkpoint is None:
            with as_keyed(self.job.digests):
                checkpoint = given_checkpoint(setup, self.graph, self.spec.groups, self.schedule)
                if checkpoint is None:
                    state = State(starting_weights(setup, self.graph, self.job.seed))
        if checkpoint:
            state, header = checkpoint.state, checkpoint.header
            self.position, self.history = header.position, checkpoint.history
            events.note(f"resuming from step {self.position.step}")
            is_finished = self.position.step == self.schedule.total_steps
            timed_alike = header.origin.is_timed_like(self.origin) and (
                is_finished or header.origin.software == self.origin.software
            )
            if timed_alike:
                self.earlier_usage = header.usage
                self.stopwatch.carry_over(header.timing)
                self.marks |= set(header.marks)
            else:
                self.history = self.history.without_timings()
            if timed_alike and is_finished:
                self.finished_timing = header.timing
                self.keys = self.keys.model_copy(update=dict(header.origin.software))
            else:
                self.marks.add("resumed")
        inside = self.spec.graph.tensors
        self.prefix_weights = {n: value for n, value in state.weights.items() if n not in inside}
        self.network.write_state(replace(state, weights={n: state.weights[n] for n in inside}))

    def _loop(self) -> Loop:
        scored_on = self.manifest.scoring_split
        transform: Transform = np.asarray if self._prefix else Preprocessing.of(self.job.setup)
        batches = Batches(
            self._examples("train"),
            transform,
            self.manifest.class_counts["train"],
            self.experiment,
            self.spec.graph,
            self.job.seed,
            self.process_group,
            self._device_dataset,
        )
        scorer = Scorer(
            self.network, transform, self.eval_batch_size, self.session, self.process_group
        )
        held_out = self._examples(scored_on)
        every = self.schedule.in_steps(self.experiment.checkpoint_every)
        return Loop(
            network=self.network,
            spec=self.spec,
            schedule=self.schedule,
            batch_at=batches.at,
            score=lambda: scorer.answer(held_out, lambda: self.asked_to_stop),
            scored_on=scored_on,
            save=self.save,
            is_checkpoint=lambda step: step % every == 0 or step in self._kept_steps,
            skips_checkpoint=self._skips_checkpoint,
            wants_to_stop=lambda: self.asked_to_stop,
            before_step=self.before_step,
            history=self.history,
            position=self.position,
            stopwatch=self.stopwatch,
            constant_l2_loss=self._prefix.l2_loss if self._prefix else 0.0,
        )

    @cached_property
    def _prefix(self) -> FrozenPrefix | None:
        if not self.experiment.cache_features:
            return None
        keys, machine = self.job.keys, self.origin.machine
        return FrozenPrefix(
            self.session,
            replace(self.spec, graph=self.graph.split_frozen_prefix()[0], groups=()),
            self.prefix_weights,
            Preprocessing.of(self.job.setup),
            self.eval_batch_size,
            repr((keys.data, keys.code, keys.lock, machine.cpu, machine.gpu, self.placement)),
        )

    @cached_property
    def _device_dataset(self) -> DeviceDataset | None:
        examples = self._examples("train")
        served = self.experiment.distribute.strategy == "parameter_server"
        if served or not should_reside(examples, self.spec):
            return None
        preprocessing = None if self._prefix else Preprocessing.of(self.job.setup)
        return DeviceDataset(self.session.storage, examples, preprocessing)

    def _examples(self, split: str) -> Examples:
        examples = open_split(self.job.data, split)
        return self._prefix.features_of(split, examples) if self._prefix else examples

    def before_step(self, step: int) -> None:
        self.meter.tick()
        if self.profiler:
            self.profiler.before_step(step)

    def state(self) -> State:
        state = self.network.read_state()
        return replace(state, weights=self.prefix_weights | state.weights)

    @cached_property
    def _kept_steps(self) -> set[int]:
        return {*self.job.pinned_steps, self.schedule.total_steps}

    def _skips_checkpoint(self, step: int) -> bool:
        if not self.job.spares_checkpoints or step in self._kept_steps:
            return False
        size = 4 * (self.graph.parameters + 2 * self.graph.trainable_parameters)
        wanted = self.process_group.rank == 0 and self.checkpoints.can_afford(
            size, self.stopwatch.read()
        )
        # All workers take part in a checkpoint, so the first one's clock decides for them.
        return not self.session.total(np.array([float(wanted)]))[0]

    def save(self, position: Position, is_last: bool) -> None:
        self.history.flush()
        usage = self.meter.read()
        if self.process_group.rank == 0:
            header = Header(
                origin=self.origin,
                position=position,
                timing=self.stopwatch.read(),
                usage=usage,
                marks=self._marks(usage),
            )
            self.checkpoints.save(header, self.state(), self.history, is_last=is_last)

    def _marks(self, usage: Usage) -> tuple[Mark, ...]:
        disturbed: set[Mark] = set()
        if (usage.foreign_cpu_share or 0) > DISTURBED_SHARE:
            disturbed.add("disturbed")
        return tuple(sorted(self.marks | disturbed))

    def finish(self, weights: Tensors | None, diverged_at: int | None) -> None:
        self.history.flush()
        usage = self.meter.read()
        if self.process_group.rank:
            return
        if weights is None:
            events.warn(f"diverged at step {diverged_at}: the loss or a weight is not finite")
        else:
            write_weights(self.files.model, weights)
        self.stopwatch.lap("checkpoint")
        # A run that is remade from its last checkpoint keeps the figures that it was measured with.
        usage = self.earlier_usage if self.finished_timing else usage
        own_versions = {"python": platform.python_version(), "numpy": np.__version__}
        kept = [self._device_dataset.description] if self._device_dataset else []
        RunRecord(
            setup=self.job.setup,
            framework=self.job.framework.name,
            backend=self.job.framework.backend,
            seed=self.job.seed,
            status="diverged" if weights is None else "ok",
            diverged_at=diverged_at,
            steps=self.history.tally.step,
            parameters=self.graph.parameters,
            trainable_parameters=self.graph.trainable_parameters,
            flops_per_sample=self.spec.graph.training_flops,
            dataset=self.manifest,
            keys=self.keys,
            numerics=NUMERICS,
            machine=self.origin.machine,
            placement=self.placement,
            versions={"crosstrain": __version__, **own_versions, **self.session.versions},
            tuning=(*describe_rewrites(self.spec), *self.network.tuning, *kept),
            timing=self.finished_timing or self.stopwatch.read(),
            usage=usage,
            marks=self._marks(usage),
        ).write(self.files.record)
