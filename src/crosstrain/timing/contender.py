"""A contender's worker: warm up, then take turns as the timing job asks for them."""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import Batch, NetworkSpec, State, StepResult, Update
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import Examples
from crosstrain.graph.graph import INPUTS, Fields, Graph
from crosstrain.graph.rewrites.modes import split_frozen_prefix
from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.machine.usage import peak_memory_mb
from crosstrain.models.draws import generator
from crosstrain.timing.kernels import kernel_shares
from crosstrain.training.batches import Batches, Transform, batches_ahead
from crosstrain.training.device_dataset import DeviceDataset, should_reside
from crosstrain.training.loop import steps_in_flight
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import network_spec, starting_weights
from crosstrain.training.transforms import Preprocessing

_WARMUP_S, _PREDICTING_S = 0.05, 0.015
_CACHED_BATCHES = 16


class ContenderJob(WorkerJob):
    stage = "contender"
    is_sharded = True
    key: str
    address: Path = Path()
    """The socket at which the timing job asks for turns."""
    predicts: bool = False
    """Warm up the predictions too, while the other contenders are also starting."""
    is_original: bool = False
    """Run an imported model's own code, in a plain loop."""
    is_stock_twin: bool = False
    """A `tuned` experiment under `stock`, which no experiment of the study trains."""

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        """Each line from the job names a method and its arguments, and gets one line in answer."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.address))
            contender, lines = Contender(self, worker, rank), connection.makefile("rw", buffering=1)
            print(json.dumps([rank, os.getpid(), contender.warm_up()]), file=lines, flush=True)
            for line in lines:
                method, *arguments = json.loads(line)
                print(json.dumps(getattr(contender, method)(*arguments)), file=lines, flush=True)


class Steps(Protocol):
    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]: ...

    def predict(self, fields: Fields) -> Fields: ...


class Contender:
    def __init__(self, job: ContenderJob, worker: WorkerSpec, rank: int) -> None:
        config, manifest, graph = job.config, job.manifest, Graph.read(job.graph)
        experiment, group = config.experiment, worker.process_group(rank)
        trained = split_frozen_prefix(graph)[1] if experiment.cache_features else graph
        self._spec = spec = network_spec(config, manifest, trained, worker.placement)
        self._backend = backend = start_backend(job.framework.backend, spec, group)
        self._network = _network(job, backend, spec, graph)
        examples = job.examples("train")
        preprocessing = Preprocessing.of(config, graph.normalisation)
        transform: Transform = preprocessing
        self._inputs: Fields = {}
        if experiment.cache_features:
            examples, transform = _features(examples, trained, experiment.batch_size), np.asarray
        else:
            fields = examples.rows(slice(experiment.scoring_batch_size), transform)
            self._inputs = {name: x for name, x in fields.items() if name in graph.inputs}
        on_device = None
        if should_reside(examples, spec, experiment.augment):
            own = None if experiment.cache_features else preprocessing
            on_device = DeviceDataset(backend, examples, own)
        batches = Batches(examples, transform, experiment, spec, job.seed, group, on_device)
        schedule = Schedule(experiment, len(examples))
        # An epoch's smaller last batch would compile again, in the middle of a turn.
        self._size, self._numbers = schedule.batch_size(0), itertools.count(1)
        steps = (n for n in itertools.count() if schedule.batch_size(n) == self._size)
        self._batches: Iterator[Batch] = batches_ahead(batches.at, steps, spec)
        self._warm, self._worker, self._predicts = cache(self._predict), worker, job.predicts

    def warm_up(self) -> dict[str, Any]:
        first, later = self._train(1), [self._train(1)]
        # All workers must take the same steps, so they decide together.
        while self._backend.total(np.array([float(sum(later) < _WARMUP_S)]))[0]:
            later.append(self._train(1))
        step_s = float(np.median(later))
        for count in (1, len(self._inputs[INPUTS])) if self._predicts and self._inputs else ():
            self._warm(count)
        return {"step_s": step_s, "compile_s": max(0.0, first - step_s)}

    def turn(self, work: str, steps: int, lead_in: bool) -> tuple[int, float] | None:
        if work == "training":
            self._train(int(lead_in))
            return steps * self._size, self._train(steps)
        if not self._inputs:
            return None
        count = 1 if work == "latency" else len(self._inputs[INPUTS])
        (self._predict if lead_in else self._warm)(count)
        calls, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < _PREDICTING_S:
            self._predict(count)
            calls += 1
        return calls * count, seconds

    def usage(self) -> dict[str, Any]:
        return {
            "memory_mb": peak_memory_mb(),
            "device_memory_mb": (self._backend.peak_device_memory() or 0) / 2**20,
            "versions": self._backend.versions,
            "machine": self._worker.machine.model_dump(),
            "placement": self._worker.placement.model_dump(),
        }

    def profile(self, steps: int, folder: str) -> dict[str, float]:
        own = Path(folder, str(os.getpid()))
        own.mkdir()
        with self._backend.trace(own, 0):
            seconds = self._train(steps)
        return kernel_shares(self._backend.kernels(own), seconds)

    def _train(self, steps: int) -> float:
        """A rate of zero costs the same arithmetic, and no contender can drift or diverge."""
        rates, lag = (0.0,) * len(self._spec.groups), steps_in_flight(self._spec)
        launched, start = [], time.perf_counter()
        for batch in itertools.islice(self._batches, steps):
            launched.append(self._network.train(batch, Update(rates, next(self._numbers))))
            if len(launched) > lag:
                launched.pop(0)()
        for result in launched:
            result()
        return time.perf_counter() - start

    def _predict(self, count: int) -> None:
        self._network.predict({name: x[:count] for name, x in self._inputs.items()})


def _network(job: ContenderJob, backend: Backend, spec: NetworkSpec, graph: Graph) -> Steps:
    weights = starting_weights(job.config, graph, job.seed, job.graph)
    if job.is_original:
        from crosstrain.timing.original import OriginalNetwork

        return OriginalNetwork(job, backend, spec, weights)
    network = build_network(backend, spec)
    network.write_state(State({name: weights[name] for name in spec.graph.parameters}))
    return network


def _features(examples: Examples, trained: Graph, batch_size: int) -> Examples:
    """Noise stands in for cached features, which would take far longer than the rounds."""
    count = min(len(examples), _CACHED_BATCHES * batch_size)
    noise = generator(0, "features").random((count, *trained.in_shape), np.float32)
    return Examples(examples.rows(slice(count), lambda _: noise))
