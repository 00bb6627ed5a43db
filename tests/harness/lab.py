"""Run many small pieces of work in the real frameworks, with one process for each preset.

A framework takes seconds to import, so tests of its arithmetic skip Snakemake and share processes.
"""

import json
import os
import time
from collections import defaultdict
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from crosstrain.backends import load_info
from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import read_manifest
from crosstrain.environments.virtual import Environment
from crosstrain.machine.description import describe_machine, processor
from crosstrain.pipeline.keys import key_of
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Evaluation, Keys, ParityRecord, Placement, RunRecord
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.job import WorkerSpec
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.loading import resolve_study
from crosstrain.study.schema import Framework
from crosstrain.training.specs import graph_of
from harness.support import IMPORT_PATH, REPOSITORY, read_rows, run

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

    def __init__(self, folder, threads=2):
        self.folder, self.threads = folder, threads
        self._queue = defaultdict(list)
        self._count = 0

    def setup(self, study, **changes):
        """The study's last experiment, with `changes` to its keys."""
        *_, name = study["experiments"]
        changed = study["experiments"] | {name: study["experiments"][name] | changes}
        return resolve_study(study | {"experiments": changed}, Path("study.yaml")).setups[-1]

    def train(self, setup, framework, seed=0, *, checkpoints=None, evaluate=False, patch=None):
        output = self._new_folder()
        outcome = Outcome(RunFiles(output), checkpoints or output / "checkpoints")
        shared = self._shared(setup, framework, seed)
        keys = Keys(**dict.fromkeys(Keys.model_fields, key_of(framework, str(shared["data"]))))
        self._add(TrainJob(**shared, run=output, checkpoints=outcome.checkpoints, keys=keys), patch)
        if evaluate:
            self._add(EvaluateJob(**shared, weights=outcome.files.model, output=output))
        return outcome

    def compare(self, setup, seed=0, *, patch=None):
        """Paddle, with `patch` applied, against TensorFlow. Returns a reader of the record."""
        output = self._new_folder()
        probe, record = output / "probe.safetensors", output / "parity.json"
        self._add(ProbeJob(**self._shared(setup, "tensorflow", seed), probe=probe))
        shared = self._shared(setup, "paddle", seed)
        self._add(ParityJob(**shared, probe=probe, reference="tensorflow", record=record), patch)
        return lambda: ParityRecord.read(record)

    def run(self):
        """Returns what the processes printed."""
        printed = ""
        # TensorFlow goes first, since its probes are the reference.
        for (backend, *_), queue in sorted(self._queue.items(), reverse=True):
            environment = Environment.bundled(backend)
            environment.build()
            file = self.folder / "queue.json"
            file.write_text(json.dumps(queue))
            variables = os.environ | queue[0]["worker_spec"]["placement"]["settings"]
            variables["PYTHONPATH"] = IMPORT_PATH
            command = [environment.python, REPOSITORY / "tests/harness/lab_worker.py", file]
            printed += run(command, cwd=self.folder, env=variables).stdout
        self._queue.clear()
        assert "Traceback" not in printed, printed[-6000:]
        return printed

    def _new_folder(self):
        self._count += 1
        return self.folder / f"work{self._count}"

    def _shared(self, setup, framework, seed):
        data = self.folder / f"data-{key_of(setup.dataset.model_dump_json())}"
        if not data.exists():
            with chdir(self.folder):
                prepare(setup.dataset, data)
        chosen = Framework(name=framework, backend=framework)
        graph = self._new_folder() / "graph.json"
        graph_of(setup, read_manifest(data)).write(graph)
        return {"setup": setup, "framework": chosen, "seed": seed, "data": data, "graph": graph}

    def _add(self, job, patch=None):
        backend, preset = job.framework.backend, job.setup.experiment.execution.preset
        settings = load_info(backend).variables(preset, "cpu", self.threads, processor())
        worker_spec = WorkerSpec(
            job=job,
            machine=describe_machine(None, None),
            placement=Placement(device="cpu", threads=self.threads, settings=settings),
            started_at=time.time(),
        )
        described = worker_spec.model_dump(mode="json", exclude_none=True)
        self._queue[backend, preset, job.setup.experiment.execution.xla].append(
            {"worker_spec": described, "patch": patch}
        )
