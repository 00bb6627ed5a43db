"""lab.py for teams: the real launcher starts each team once, and all its cases go through it."""

import json
import os
import subprocess
import time
from collections import defaultdict
from contextlib import chdir, contextmanager, suppress
from unittest import mock

import psutil

from crosstrain.bundle import OWN_COMMAND
from crosstrain.environments.interpreter import environment_of
from crosstrain.environments.virtual import Environment
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.launch.joblog import JobLog
from crosstrain.pipeline.planned import JobSpec
from harness.lab import Lab
from harness.support import IMPORT_PATH, REPOSITORY


class GroupLab(Lab):
    """Teams run in the order in which each was first given work."""

    def __init__(self, folder):
        super().__init__(folder)
        self._teams = defaultdict(list)

    @classmethod
    def beside(cls, lab):
        """It shares that lab's folder and its imported models."""
        team = cls(lab.folder)
        team._count, team._imports = lab._count + 1000, lab._imports
        return team

    def run(self):
        log = JobLog("team", self.folder / "team.log")
        file = self.folder / "queue.json"
        script = [str(REPOSITORY / "tests/harness/group_worker.py"), str(file)]
        command = property(lambda environment: [str(environment.python), "-u", *script])
        with (
            chdir(self.folder),
            log.capturing(),
            mock.patch.object(Environment, "command", command),
            mock.patch.dict(os.environ, PYTHONPATH=IMPORT_PATH),
        ):
            while self._teams:
                queue = self._teams.pop(next(iter(self._teams)))
                described = [(w.model_dump(mode="json", exclude_none=True), p) for w, p in queue]
                file.write_text(json.dumps(described))
                run_group(queue[0][0], Placement(4))
        return log.path.read_text()

    def add(self, job, patch=None):
        distribute = job.config.experiment.distribute
        self._teams[job.framework.backend, distribute.model_dump_json()].append((job, patch))


class JobLab(Lab):
    """Makes each piece of work a job, for `crosstrain stage` to run as a rule would."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.jobs = []

    def add(self, job, patch=None):
        environment_of(job.framework, self.device).build()
        name = self.folder / f"job{len(self.jobs)}"
        job = job.model_copy(update={"results": name})
        job = JobSpec(job=job, title="run", stamp=name / "job.stamp", study_file=name)
        name.with_suffix(".json").write_text(job.model_dump_json(exclude_none=True))
        self.jobs.append(name.with_suffix(".json"))

    def command(self, job=-1):
        file = self.jobs[job]
        return [*OWN_COMMAND, "stage", file, "--threads=2", f"--log={file}.log"]

    @contextmanager
    def started(self, job=-1, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with psutil.Popen(self.command(job), cwd=self.folder, **pipes, **options) as process:
            try:
                yield process
            finally:
                with suppress(psutil.Error):
                    for each in (*process.children(recursive=True), process):
                        each.kill()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
