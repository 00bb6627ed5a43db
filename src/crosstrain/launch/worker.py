"""A worker process's life: join the process group, run the job, and leave together."""

import os
import traceback
import warnings
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from crosstrain import events
from crosstrain.backends import load_part
from crosstrain.backends.loopback import LOOPBACK, can_confine
from crosstrain.errors import TRANSIENT_STATUS, CrosstrainError, TransientError, explained
from crosstrain.launch.firewall.peers import LOOPBACK_NETWORKS, announced_networks, trusts_everyone
from crosstrain.launch.firewall.watch import start_watch
from crosstrain.launch.job import LONE_JOB, AnyJob, WorkerSpec
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.training.loop import Stopped


def run_worker(file: Path, rank: int, host: str | None, watches_ports: bool = False) -> int:
    """Return the process's exit status."""
    events.connect()
    warnings.filterwarnings("ignore", "No ccache found")
    try:
        if file.name == LONE_JOB:
            TypeAdapter[Any](AnyJob).validate_json(file.read_bytes()).compute_alone()
            return 0
        spec = WorkerSpec.model_validate_json(file.read_bytes())
        if spec.world_size == 1:
            _perform(spec, rank)
        else:
            rendezvous = Rendezvous(file.parent, spec.world_size)
            _perform_in_group(spec, rendezvous, rank, host, watches_ports)
    except CrosstrainError as error:
        events.error(str(error))
        return TRANSIENT_STATUS if isinstance(error, TransientError) else 1
    except OSError as error:
        events.error(explained(error))
        return TRANSIENT_STATUS
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _perform_in_group(
    spec: WorkerSpec, rendezvous: Rendezvous, rank: int, host: str | None, watches_ports: bool
) -> None:
    # The slow import comes first, so that all connect at once and no port lies free for long.
    load_part(spec.job.framework.backend, "backend")
    addresses = rendezvous.arrive(rank, host or LOOPBACK)
    if watches_ports:
        start_watch(announced_networks(rendezvous))
    elif not (host or can_confine() or trusts_everyone()):
        start_watch(list(map(ip_network, LOOPBACK_NETWORKS)))
    # gRPC would ask any proxy for the peers. Downloads do not read this, and keep their proxy.
    os.environ["no_grpc_proxy"] = ",".join(  # noqa: SIM112
        sorted({address.rpartition(":")[0] for address in addresses})
    )
    try:
        _perform(spec.model_copy(update={"addresses": addresses}), rank)
    except Stopped:
        rendezvous.leave(rank)
        raise
    rendezvous.leave(rank)


def _perform(spec: WorkerSpec, rank: int) -> None:
    spec.job.compute(spec, rank)
