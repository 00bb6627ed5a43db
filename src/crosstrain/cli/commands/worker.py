"""`crosstrain worker`: the process that imports a framework."""

import argparse
import os
import sys
from pathlib import Path

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "worker",
        run,
        summary="one framework process of a job (internal: `stage` starts it)",
        example="crosstrain worker worker.json --rank 0",
    )
    parser.add_argument("worker_spec", type=Path)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--parent", type=int, help="end when this process does")
    parser.add_argument("--cores", type=int, nargs="*", help="run on these")
    parser.add_argument("--host", help="this machine's name, to its peers; default: loopback only")
    parser.add_argument("--agent", action="store_true", help="start the worker for Slurm or Spark")


def run(arguments: argparse.Namespace) -> None:
    # Before any import starts a thread, which would keep the cores that it was born with.
    if arguments.cores:
        os.sched_setaffinity(0, arguments.cores)
    from crosstrain.launch.processes import end_with_parent

    if arguments.parent:
        end_with_parent(arguments.parent)
    if arguments.agent:
        from crosstrain.launch.agent import run_agent

        run_agent(arguments.worker_spec, arguments.rank)
        return
    from crosstrain.launch.worker import run_worker

    status = run_worker(arguments.worker_spec, arguments.rank, arguments.host)
    # A framework takes most of a second to unload, and may wait for a peer that is gone.
    sys.stdout.flush()
    os._exit(status)
