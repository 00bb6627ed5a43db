"""lab.py for teams: the real launcher starts each team once, and all its cases go through it."""

import json
import os
import time
from collections import defaultdict
from contextlib import chdir, redirect_stdout
from unittest import mock

from lab import Lab
from support import REPOSITORY

from crosstrain.runtime.environments import Environment
from crosstrain.runtime.joblog import JobLog
from crosstrain.runtime.workers import Allotment, run_work


class TeamLab(Lab):
    """Teams run in the order in which each was first given work."""

    def __init__(self, folder):
        super().__init__(folder)
        self._teams = defaultdict(list)

    def run(self):
        log = JobLog("team", self.folder / "team.log")
        file = self.folder / "queue.json"
        script = [str(REPOSITORY / "tests" / "team_lab_worker.py"), str(file)]
        command = property(lambda environment: [str(environment.python), "-u", *script])
        with (
            chdir(self.folder),
            redirect_stdout(log),
            mock.patch.object(Environment, "command", command),
            mock.patch.dict(os.environ, PYTHONPATH=str(REPOSITORY / "src")),
        ):
            while self._teams:
                queue = self._teams.pop(next(iter(self._teams)))
                described = [(w.model_dump(mode="json", exclude_none=True), p) for w, p in queue]
                file.write_text(json.dumps(described))
                run_work(queue[0][0], Allotment(1, log, time.time()))
        return log.path.read_text()

    def _add(self, work, patch=None):
        distribute = work.setup.experiment.distribute
        self._teams[work.framework.backend, distribute.model_dump_json()].append((work, patch))
