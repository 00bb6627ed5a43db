"""The train stage on parameter servers: a coordinator, an evaluator, workers and servers."""

import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from crosstrain.backends import load_part, start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.backends.roles import COORDINATOR, EVALUATOR, ServerRanks
from crosstrain.graph.graph import Graph
from crosstrain.launch.job import WorkerSpec
from crosstrain.machine.usage import UsageMeter
from crosstrain.results.records import Usage, WorkerPlacement
from crosstrain.stages.train import TrainJob
from crosstrain.stages.trainer import Trainer
from crosstrain.training.batches import Batches
from crosstrain.training.scoring import Scorer
from crosstrain.training.servers import EvaluatorQueue, train_asynchronously
from crosstrain.training.specs import network_spec
from crosstrain.training.transforms import Preprocessing

_USAGE_INTERVAL_S = 1.0


def train(job: TrainJob, worker: WorkerSpec, rank: int) -> None:
    assert worker.scratch
    config, placement, group = job.config, worker.placement, worker.process_group(rank)
    ranks = ServerRanks(placement.workers, config.experiment.distribute.servers or 1)
    spec = network_spec(config, job.manifest, Graph.read(job.graph), placement)
    queue = EvaluatorQueue(worker.scratch)
    servers = load_part(job.framework.backend, "servers")
    if rank == COORDINATOR:
        try:
            backend = servers.Coordinator(spec, group, ranks)
            trainer = Trainer(job, worker, rank, spec.graph, spec, backend, backend.network)
            trainer.marks.add("asynchronous")
            cluster = _ClusterMeter(backend, placement, trainer.earlier_usage, queue, ranks)
            with trainer.training(cluster) as train_state:
                train_asynchronously(trainer, train_state, backend.order, queue, ranks.worker_count)
        finally:
            queue.close()
        return
    # The coordinator decides when to stop, and needs all the others for its last checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    score = None
    if rank == EVALUATOR:
        backend, score = _evaluator(job, spec, queue)
    else:
        examples = job.examples("train")
        transform = Preprocessing.of(config, spec.graph.normalisation)
        batches = Batches(examples, transform, config.experiment, spec, job.seed)
        backend = servers.Server(spec, group, ranks, batches.at)
    meter, due = UsageMeter(backend, placement, Usage()), 0.0
    for _ in queue.while_open():
        if time.monotonic() > due:
            queue.report_usage(rank, meter.read())
            due = time.monotonic() + _USAGE_INTERVAL_S
        if score:
            score()


def _evaluator(
    job: TrainJob, spec: NetworkSpec, queue: EvaluatorQueue
) -> tuple[Backend, Callable[[], None]]:
    # The GPUs are the workers'.
    spec = replace(spec, groups=(), device="cpu", precision="float32")
    backend = start_backend(job.framework.backend, spec, ProcessGroup())
    network, size = build_network(backend, spec), job.config.experiment.scoring_batch_size
    transform = Preprocessing.of(job.config, spec.graph.normalisation)
    scorer = Scorer(backend, network, spec.objective, transform, size)
    held_out = job.examples(job.manifest.scoring_split)

    def score() -> None:
        if (weights := queue.submitted()) is not None:
            network.write_state(State(weights))
            queue.answer(scorer.means(held_out) or ())

    return backend, score


class _ClusterMeter(UsageMeter):
    def __init__(
        self,
        backend: Backend,
        placement: WorkerPlacement,
        earlier: Usage,
        queue: EvaluatorQueue,
        ranks: ServerRanks,
    ) -> None:
        super().__init__(backend, placement, Usage())
        self._queue, self._ranks, self._before = queue, ranks, earlier

    def read(self) -> Usage:
        others = (self._queue.usage_of(rank) for rank in range(1, self._ranks.servers.stop))
        usages, before = [super().read(), *others], self._before
        memory = sum(each.peak_memory_mb or 0 for each in usages)
        device = sum(each.peak_device_memory_mb or 0 for each in usages)
        shares = [usages[rank].foreign_cpu_share for rank in self._ranks.workers]
        known = [share for share in shares if share is not None]
        return Usage(
            peak_memory_mb=max(memory, before.peak_memory_mb or 0),
            peak_device_memory_mb=max(device, before.peak_device_memory_mb or 0) or None,
            foreign_cpu_share=statistics.mean(known) if known else None,
        )
