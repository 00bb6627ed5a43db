"""Run many small pieces of work in the real frameworks, with one process for each preset.

A framework takes seconds to import, so tests of its arithmetic skip Snakemake and share processes.
"""

import json
import time
from collections import defaultdict
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from crosstrain.backends.info import KernelOptions
from crosstrain.bundle import import_lock
from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import read_manifest
from crosstrain.files import key_of
from crosstrain.importers.datasets import prepare_called
from crosstrain.launch.job import WorkerSpec
from crosstrain.launch.specs import kernel_settings
from crosstrain.machine.description import describe_machine
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.imports import on_one_cpu, source_framework
from crosstrain.pipeline.keys import model_key
from crosstrain.results.layout import ModelFiles, RunFiles
from crosstrain.results.records import Evaluation, Keys, ParityRecord, RunRecord, WorkerPlacement
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.document import read_document
from crosstrain.study.loading import resolve_study
from crosstrain.training.specs import graph_of
from harness.backends import Target, framework_of, run_script
from harness.support import REPOSITORY, read_rows

FRAMEWORKS = ("tensorflow", "paddle")
PRESETS = ("tuned", "stock")


@dataclass(frozen=True)
class Outcome:
    files: RunFiles
    checkpoints: Path

    @property
    def losses(self):
        return [float(row["loss"]) for row in read_rows(self.files.steps)]

    @property
    def weights(self):
        return load_file(self.files.model)

    @property
    def record(self):
        return RunRecord.read(self.files.record)

    @property
    def evaluation(self):
        return Evaluation.read(self.files.evaluation)


class Lab:
    """Queue work with `train` and `compare`, then call `run`. Paths start from `folder`."""

    def __init__(self, folder, threads=2, device="cpu", reference="tensorflow"):
        self.folder, self.threads, self.device, self.reference = folder, threads, device, reference
        self._queue = defaultdict(list)
        self._count, self._imports = 0, {}

    def config(self, study, **changes):
        """The study's last experiment, with `changes` to its keys."""
        *_, name = study["experiments"]
        changed = study["experiments"] | {name: study["experiments"][name] | changes}
        with chdir(self.folder):
            return resolve_study(study | {"experiments": changed}, Path("study.yaml")).configs[-1]

    def train(self, config, framework, seed=0, *, checkpoints=None, evaluate=False, patch=None):
        output = self._new_folder()
        outcome = Outcome(RunFiles(output), checkpoints or output / "checkpoints")
        shared = self.shared(config, framework, seed)
        keys = Keys(**dict.fromkeys(Keys.model_fields, key_of(framework, str(shared["data"]))))
        self.add(
            TrainJob(**shared, folder=output, checkpoints=outcome.checkpoints, keys=keys), patch
        )
        if evaluate:
            self.add(EvaluateJob(**shared, weights=outcome.files.model, output=output))
        return outcome

    def import_model(self, config, seeds=(0,), patch=None):
        """Work on this model that is queued after the next `run` takes this graph."""
        files, own = ModelFiles(self._new_folder()), source_framework(config)
        self._imports[_model_key(config)] = files.folder / "graph.json"
        shared = self.shared(on_one_cpu(config), own.backend, seeds[0])
        self.add(ImportingJob(**shared, seeds=seeds, study_file="study.yaml"), patch)
        return files

    def compare(self, config, seed=0, *, patch=None):
        """Check Paddle, with `patch` applied, against the reference."""
        return self.against(self.probe(config, seed=seed), config, patch, seed=seed)

    def probe(self, config, patch=None, *, seed=0):
        """It is slow, so one probe may serve many checks."""
        file = self._new_folder() / "probe.npz"
        self.add(ProbeJob(**self.shared(config, self.reference, seed), probe=file), patch)
        return file

    def against(self, probe, config, patch=None, *, seed=0, framework="paddle"):
        """Return a reader of the record."""
        record, shared = self._new_folder() / "parity.json", self.shared(config, framework, seed)
        self.add(ParityJob(**shared, probe=probe, reference=self.reference, record=record), patch)
        return lambda: ParityRecord.read(record)

    def run(self):
        """Return what the processes printed."""
        printed, file = "", self.folder / "queue.json"
        for key in sorted(self._queue, key=lambda key: key[0] != self.reference):
            (backend, settings, (*_, lock)), script = (
                key,
                REPOSITORY / "tests/harness/lab_worker.py",
            )
            file.write_text(json.dumps(self._queue[key]))
            how = {"cwd": self.folder, "settings": dict(settings), "lock": lock}
            printed += run_script(Target(backend, self.device), script, file, **how)
        self._queue.clear()
        assert "Traceback" not in printed, printed[-6000:]
        return printed

    def _new_folder(self):
        self._count += 1
        return self.folder / f"work{self._count}"

    def shared(self, config, framework, seed):
        data = self.folder / f"data-{key_of(config.dataset.model_dump_json(), config.objective)}"
        if not data.exists():
            with chdir(self.folder):
                if config.dataset.call:
                    prepare_called(config.dataset, data)
                else:
                    prepare(config.dataset, data, objective=config.objective)
        chosen = framework_of(framework)
        if not (graph := self._imports.get(_model_key(config))):
            graph = self._new_folder() / "graph.json"
            graph_of(config, read_manifest(data, config)).write(graph)
        return {"config": config, "framework": chosen, "seed": seed, "data": data, "graph": graph}

    def add(self, job, patch=None):
        backend, experiment = job.framework.backend, job.config.experiment
        settings = kernel_settings(backend, KernelOptions.of(experiment, self.device, self.threads))
        worker_spec = WorkerSpec(
            job=job,
            machine=describe_machine(None, None),
            placement=WorkerPlacement(device=self.device, threads=self.threads, settings=settings),
            started_at=time.time(),
        )
        described = worker_spec.model_dump(mode="json", exclude_none=True)
        # A process's first job fixes these.
        fixed = experiment.execution.model_dump_json(include={"preset", "deterministic"})
        layers = imported_layers(job.config.model).values() if isinstance(job, ImportingJob) else ()
        is_by_name = any(each.kind == "huggingface" or each.lock for each in layers)
        lock = import_lock(backend) if is_by_name else None
        key = (backend, tuple(settings.items()), (fixed, experiment.execution.is_compiled, lock))
        self._queue[key].append({"worker_spec": described, "patch": patch})


def _model_key(config):
    return model_key(config, config.dataset.model_dump_json())


TRACES = sorted(path.parent for path in (REPOSITORY / "tests/reference").glob("*/study.yaml"))


def trace_config(lab, trace, **changes):
    study = read_document(trace / "study.yaml")
    study["datasets"]["sample"]["npz"] = str(trace / "data.npz")
    return lab.config(study, weights=str(trace / "initial.safetensors"), **changes)


def assert_same_training(outcome, losses, weights):
    np.testing.assert_allclose(outcome.losses, losses, rtol=1e-5)
    assert outcome.weights.keys() == weights.keys()
    for name, value in outcome.weights.items():
        np.testing.assert_allclose(value, weights[name], rtol=0, atol=5e-5, err_msg=name)
