"""The commands that crosstrain starts for itself, which `--help` does not list."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from crosstrain.cli.commands import command, option


@command(
    "run one planned job by hand, as its rule does (for debugging)",
    "crosstrain stage train .crosstrain/jobs/train-0123456789abcdef.json --threads 2",
    option("stage", nargs="?", help="the rule's name, for whoever reads the command"),
    option("job", type=Path, help="`crosstrain run -p --verbose` shows each job's file"),
    option("--threads", type=int, default=1),
    option("--log", type=Path, help="default: the terminal"),
    option("--parent", type=int, help="the fork server that started it"),
    is_listed=False,
)
def stage(arguments: argparse.Namespace) -> int:
    from crosstrain.launch.forking import run_forked

    if not arguments.parent and (status := run_forked(sys.argv[1:])) is not None:
        return status
    from crosstrain.launch.processes import end_with_parent
    from crosstrain.pipeline.execution import run_job
    from crosstrain.pipeline.watching.orphans import end_with_invocation

    end_with_invocation()
    if arguments.parent:
        end_with_parent(arguments.parent)
    return run_job(arguments.job, arguments.threads, arguments.log)


@command(
    "one framework process of a job (internal: `stage` starts it)",
    "crosstrain worker worker.json --rank 0",
    option("spec", type=Path),
    option("--rank", type=int, default=0),
    option("--parent", type=int, help="end when this process does"),
    option("--cores", type=int, nargs="*", help="run on these"),
    option("--host", help="this machine's name, to its peers; default: loopback only"),
    option("--watch-ports", action="store_true", help="since its agent cannot"),
    option("--agent", action="store_true", help="start the worker for Slurm or Spark"),
    option("--serve", metavar="BACKEND", help="be its fork server, or that of `jobs`"),
    is_listed=False,
)
def worker(arguments: argparse.Namespace) -> None:
    # Before any import starts a thread, which would keep the cores that it was born with.
    if arguments.cores:
        os.sched_setaffinity(0, arguments.cores)
    from crosstrain.launch.processes import end_with_parent

    if arguments.parent:
        end_with_parent(arguments.parent)
    if arguments.agent:
        from crosstrain.launch.agent import run_agent

        run_agent(arguments.spec, arguments.rank)
        return
    from crosstrain.launch.worker import run_worker

    if arguments.serve:
        from crosstrain.cli import main
        from crosstrain.launch.forking import serve

        serve(arguments.spec, lambda: _preload(arguments.serve), main)
        os._exit(0)
    status = run_worker(arguments.spec, arguments.rank, arguments.host, arguments.watch_ports)
    # A framework takes most of a second to unload, and may wait for a peer that is gone.
    sys.stdout.flush()
    os._exit(status)


def _preload(loads: str) -> None:
    """Do for a fork server all that its children would repeat, short of starting the framework."""
    from crosstrain.backends import load_part
    from crosstrain.launch.forking import JOBS
    from crosstrain.launch.job import WorkerSpec
    from crosstrain.results.records import RunRecord
    from crosstrain.stages.evaluate import EvaluateJob
    from crosstrain.stages.train import TrainJob
    from crosstrain.timing.contender import ContenderJob

    if loads == JOBS:
        from crosstrain.pipeline.planned import JobSpec

        JobSpec.model_rebuild()
    else:
        load_part(loads, "backend")
        importlib.import_module("crosstrain.stages.train_on_servers")
    for record in (TrainJob, EvaluateJob, ContenderJob, WorkerSpec, RunRecord):
        record.model_rebuild()


@command(
    "one tracker's process beside a run (internal: `stage` starts it)",
    "crosstrain tracker watch.json",
    option("watch", type=Path),
    is_listed=False,
)
def tracker(arguments: argparse.Namespace) -> int:
    from crosstrain import events
    from crosstrain.tracking import Watch
    from crosstrain.tracking.following import follow

    events.connect()
    try:
        follow(Watch.model_validate_json(arguments.watch.read_bytes()))
    except Exception as error:  # A tracker's client may raise anything.
        events.error(f"{type(error).__name__}: {error}")
        return 1
    return 0


@command(
    "one model's work, in its framework's process (internal: `diff` and `port` start it)",
    "crosstrain side crosstrain.diff.job:SideJob job.json",
    option("kind", help="the job's class"),
    option("job", type=Path),
    option("--parent", type=int, help="end when this process does"),
    is_listed=False,
)
def side(arguments: argparse.Namespace) -> None:
    from crosstrain.diff.job import run_side
    from crosstrain.launch.processes import end_with_parent

    if arguments.parent:
        end_with_parent(arguments.parent)
    status = run_side(arguments.kind, arguments.job)
    sys.stdout.flush()
    os._exit(status)
