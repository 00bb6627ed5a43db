"""Put a run's parts together, drive the loop, and write what it leaves."""

import platform
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from crosstrain import __version__, events
from crosstrain.backends import start_backend
from crosstrain.backends.api import AVERAGE, Network, NetworkSpec, State
from crosstrain.backends.attention import attention_kernels
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.files import as_keyed
from crosstrain.graph.graph import Graph
from crosstrain.graph.rewrites.modes import split_frozen_prefix
from crosstrain.launch.job import WorkerSpec
from crosstrain.machine.usage import DISTURBED_SHARE, UsageMeter
from crosstrain.models.weights import Tensors, write_weights
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Mark, ParityRecord, RunRecord, Timing, Usage
from crosstrain.results.stamps import NUMERICS
from crosstrain.stages.train import TrainJob
from crosstrain.training import loop
from crosstrain.training.batches import Batches, Transform
from crosstrain.training.checkpoint_folder import CheckpointFolder, given_checkpoint
from crosstrain.training.checkpoints import Header, Origin, Position
from crosstrain.training.device_dataset import DeviceDataset, should_reside
from crosstrain.training.features import FrozenPrefix
from crosstrain.training.history import History
from crosstrain.training.keeping import Keeper
from crosstrain.training.profiling import Profiler, Stopwatch
from crosstrain.training.schedule import Schedule
from crosstrain.training.scoring import Scorer
from crosstrain.training.specs import network_spec, starting_weights
from crosstrain.training.transforms import Preprocessing


def train(job: TrainJob, worker: WorkerSpec, rank: int) -> None:
    config, manifest, graph = job.config, job.manifest, Graph.read(job.graph)
    experiment, group = config.experiment, worker.process_group(rank)
    frozen, trained = split_frozen_prefix(graph) if experiment.cache_features else (None, graph)
    spec = network_spec(config, manifest, trained, worker.placement)
    backend = start_backend(job.framework.backend, spec, group)
    network = build_network(backend, spec)
    trainer = Trainer(job, worker, rank, graph, spec, backend, network)

    examples, held_out = (job.examples(each) for each in ("train", manifest.scoring_split))
    preprocessing, l2_loss = Preprocessing.of(config, graph.normalisation), 0.0
    transform: Transform = preprocessing
    if frozen:
        keys, machine = job.keys, worker.machine
        conditions = (keys.data, keys.software, machine.cpu, machine.gpu, worker.placement)
        prefix = FrozenPrefix(
            backend,
            replace(spec, graph=frozen, groups=()),
            trainer.prefix_weights,
            preprocessing,
            experiment.scoring_batch_size,
            repr(conditions),
        )
        examples = prefix.features_of("train", examples)
        held_out = prefix.features_of(manifest.scoring_split, held_out)
        transform, l2_loss = np.asarray, prefix.l2_loss
    on_device = None
    if should_reside(examples, spec, experiment.augment):
        on_device = DeviceDataset(backend, examples, None if frozen else preprocessing)
        trainer.tuning.append(on_device.description)
    batches = Batches(examples, transform, experiment, spec, job.seed, group, on_device)
    scorer = Scorer(backend, network, spec.objective, transform, experiment.scoring_batch_size)
    if experiment.execution.profile:
        trainer.marks.add("profiled")
        steps = range(trainer.position.step, trainer.schedule.total_steps)
        if steps and not rank:
            trainer.profiler = Profiler(backend, trainer.files.profile, steps)

    def score() -> tuple[float, ...] | None:
        return scorer.means(held_out, lambda: trainer.asked_to_stop)

    meter = UsageMeter(backend, worker.placement, trainer.earlier_usage)
    with trainer.training(meter, l2_loss) as train_state:
        loop.train(trainer, train_state, network, batches.at, score)


class Trainer:
    """One worker's part in a run. All do the same, but only the first writes files."""

    def __init__(
        self,
        job: TrainJob,
        worker: WorkerSpec,
        rank: int,
        graph: Graph,
        spec: NetworkSpec,
        backend: Backend,
        network: Network,
    ) -> None:
        """Start from the run's checkpoint, if there is one."""
        self.job, self.graph, self.spec, self.network = job, graph, spec, network
        self._writes, self._backend, self._keys = rank == 0, backend, job.keys
        self._stopwatch, experiment = Stopwatch(worker.started_at), job.config.experiment
        self._origin = Origin(
            config=job.config,
            dataset=job.manifest,
            framework=job.framework,
            seed=job.seed,
            machine=worker.machine,
            placement=worker.placement,
            numerics=NUMERICS,
            software=job.keys.software,
            graph=graph.to_json() if graph.imports else None,
        )
        self.files = RunFiles(job.folder)
        self.schedule = Schedule(experiment, self._origin.dataset.count("train"))
        self._folder = CheckpointFolder(
            job.checkpoints, experiment.keep_checkpoints, job.pinned_steps
        )
        self._every = self.schedule.in_steps(experiment.checkpoint_every)
        self._kept_steps = {*job.pinned_steps, self.schedule.total_steps}
        self.marks: set[Mark] = {"cached_features"} if experiment.cache_features else set()
        if not spec.deterministic:
            self.marks.add("nondeterministic")
        if any(ParityRecord.read(file).device != spec.device for file in job.parity):
            self.marks.add("unchecked")
        self.tuning, self._attention = list(network.tuning), attention_kernels(graph, backend.ops)
        self.asked_to_stop = False
        self.profiler: Profiler | None = None
        self.position, self._history, self.earlier_usage = Position(), History(), Usage()
        self._finished_timing: Timing | None = None
        self._keeper = Keeper(experiment, spec, network)
        state, inside = self._restore(), spec.graph.parameters
        self.prefix_weights = {n: value for n, value in state.weights.items() if n not in inside}
        # A moving average starts from the weights, unless a checkpoint has one.
        slots = {name + AVERAGE: state.weights[name] for name in spec.averaged}
        slots |= {name: state.slots[name] for name in spec.slots if name in state.slots}
        network.write_state(State({name: state.weights[name] for name in inside}, slots))

    def _restore(self) -> State:
        job, config, origin = self.job, self.job.config, self._origin
        checkpoint = self._folder.newest(origin, self.schedule.total_steps)
        is_own = checkpoint is not None
        if checkpoint is None:
            with as_keyed(job.digests):
                checkpoint = given_checkpoint(config, self.graph, self.spec.groups, self.schedule)
                if checkpoint is None:
                    return State(starting_weights(config, self.graph, job.seed, job.graph))
        header = checkpoint.header
        self.position, self._history = header.position, checkpoint.history
        events.note(f"resuming from step {self.position.step}")
        self._keeper.restore(checkpoint, origin, is_own=is_own)
        is_finished = self._ends_at(self.position.step)
        timed_alike = header.origin.is_timed_like(origin) and (
            is_finished or header.origin.software == origin.software
        )
        if timed_alike:
            self.earlier_usage = header.usage
            self._stopwatch.carry_over(header.timing)
            self.marks |= set(header.marks)
        else:
            self._history = self._history.without_timings()
        if timed_alike and is_finished:
            self._finished_timing = header.timing
            self._keys = self._keys.model_copy(update=dict(header.origin.software))
        else:
            self.marks.add("resumed")
        return checkpoint.state

    @contextmanager
    def training(self, meter: UsageMeter, l2_loss: float = 0.0) -> Iterator[loop.TrainState]:
        """Yield the state for a loop to drive, and then write the run's model and record."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "asked_to_stop", True))
        if self._writes:
            self._history.write_to(self.files, self.spec.objective.metrics)
        scored_on, self._meter = self._origin.dataset.scoring_split, meter
        progress = (self._history, self.position, self._stopwatch, self._keeper)
        self._train_state = loop.TrainState(self.spec, self.schedule, scored_on, *progress, l2_loss)
        try:
            with self.profiler or nullcontext():
                self._stopwatch.lap("startup")
                yield self._train_state
            state = self._state()
            if not all(np.isfinite(value).all() for value in state.weights.values()):
                raise loop.Diverged(max(0, self._history.tally.step - 1))
        except loop.Diverged as divergence:
            self._finish(None, divergence.step)
        else:
            self._finish(self._keeper.model(state), None)

    def before_step(self, step: int) -> None:
        self._meter.tick()
        if self.profiler:
            self.profiler.before_step(step)

    def is_checkpoint(self, done: int) -> bool:
        return done % self._every == 0 or done in self._kept_steps

    def save(self, *, stops: bool = False) -> None:
        position = self._train_state.position
        if not stops and self._spares(position.step):
            return
        self._history.flush()
        usage = self._meter.read()
        if self._writes:
            header = Header(
                origin=self._origin,
                position=position,
                timing=self._stopwatch.read(),
                usage=usage,
                marks=self._marks(usage),
                best=self._keeper.best,
            )
            is_last = stops or self._ends_at(position.step)
            self._folder.save(header, self._state(), self._history, is_last=is_last)
        self._stopwatch.lap("checkpoint")
        if stops:
            raise loop.Stopped(position.step)

    def _ends_at(self, step: int) -> bool:
        return step == self.schedule.total_steps or self._keeper.is_out_of_patience

    def _spares(self, step: int) -> bool:
        if not self.job.spares_checkpoints or step in self._kept_steps or self._ends_at(step):
            return False
        size = 4 * (self.graph.parameter_count + 2 * self.graph.trainable_count)
        wanted = self._writes and self._folder.can_afford(size, self._stopwatch.read())
        # All workers take part in a checkpoint, so the first one's clock decides for them.
        return not self._backend.total(np.array([float(wanted)]))[0]

    def _state(self) -> State:
        state = self.network.read_state()
        return State(
            self.prefix_weights | dict(state.weights), self._keeper.slots | dict(state.slots)
        )

    def _marks(self, usage: Usage) -> tuple[Mark, ...]:
        if (usage.foreign_cpu_share or 0) > DISTURBED_SHARE:
            return tuple(sorted(self.marks | {"disturbed"}))
        return tuple(sorted(self.marks))

    def _finish(self, weights: Tensors | None, diverged_at: int | None) -> None:
        self._history.flush()
        usage = self._meter.read()
        if not self._writes:
            return
        steps, kept_epoch = self._history.tally.step, None
        if stopped_early := weights is not None and steps < self.schedule.total_steps:
            events.note(f"stopped early, after epoch {self._history.tally.epoch}")
        if weights is None:
            events.warn(f"diverged at step {diverged_at}: the loss or a weight is not finite")
        else:
            write_weights(self.files.model, weights)
            if kept_epoch := self._keeper.kept_epoch:
                events.note(f"kept epoch {kept_epoch}, the best on the validation split")
            elif steps and self.job.config.experiment.keep == "best":
                events.warn("no epoch has a finite validation score, so the last one is kept")
        self._stopwatch.lap("checkpoint")
        # A run that is remade from its last checkpoint keeps the figures that it was measured with.
        usage = self.earlier_usage if self._finished_timing else usage
        own_versions = {"python": platform.python_version(), "numpy": np.__version__}
        RunRecord(
            config=self.job.config,
            framework=self.job.framework.name,
            backend=self.job.framework.backend,
            seed=self.job.seed,
            status="diverged" if weights is None else "ok",
            diverged_at=diverged_at,
            steps=steps,
            kept_epoch=kept_epoch,
            stopped_early=stopped_early,
            parameters=self.graph.parameter_count,
            trainable_parameters=self.graph.trainable_count,
            flops_per_sample=self.spec.graph.training_flops,
            dataset=self._origin.dataset,
            keys=self._keys,
            numerics=NUMERICS,
            machine=self._origin.machine,
            placement=self._origin.placement,
            versions={"crosstrain": __version__, **own_versions, **self._backend.versions},
            tuning=tuple(self.tuning),
            attention=self._attention,
            timing=self._finished_timing or self._stopwatch.read(),
            usage=usage,
            marks=self._marks(usage),
            graph=self._origin.graph,
            finished_at=datetime.now(UTC).replace(microsecond=0),
        ).write(self.files.record)
