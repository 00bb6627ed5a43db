"""Weights & Biases. Its client finds the API key by itself, and crosstrain never passes one."""

import os
from typing import Any

import wandb

from crosstrain.tracking import Watch


class Tracker:
    def __init__(self, watch: Watch) -> None:
        assert watch.wandb
        # The console, the packages and the load that it would record are this process's.
        settings = wandb.Settings(
            console="off",
            silent=True,
            symlink=False,
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=watch.wandb.project,
            entity=watch.wandb.entity,
            # As W&B's users expect, the environment can take an online study offline.
            mode=os.environ.get("WANDB_MODE") if watch.wandb.mode == "online" else "offline",
            dir=os.environ.get("WANDB_DIR") or watch.results.absolute(),
            name=watch.name,
            group=watch.hardware,
            job_type="train",
            config=watch.config,
            settings=settings,
        )
        # W&B's own step may only rise, and an epoch's row can arrive after later steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def flush(self) -> None:
        pass

    def finish(self, outcome: dict[str, Any]) -> None:
        self._run.summary.update(outcome)
        self._run.finish(exit_code=int(outcome["status"] != "ok"))
