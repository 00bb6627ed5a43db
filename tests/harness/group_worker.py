"""The framework's side of group_lab.py: `crosstrain worker`, doing a queue of work for its one."""

import json
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from pydantic import TypeAdapter

from crosstrain.backends import _started, load_part
from crosstrain.cli import main
from crosstrain.launch import worker
from crosstrain.launch.job import AnyWorkerJob
from crosstrain.training.loop import Stopped
from harness import patches


def listeners():
    """Each listening socket's address, and the device that it is tied to."""
    for each in psutil.Process().net_connections("inet"):
        if each.status == psutil.CONN_LISTEN:
            with socket.socket(fileno=os.dup(each.fd)) as copy:
                device = copy.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
            yield each.laddr.ip, device.rstrip(b"\0").decode()


def perform_all(worker_spec, rank, perform=worker._perform):
    name = worker_spec.job.framework.backend
    backend = load_part(name, "backend")
    for described, patch in json.loads(Path(sys.argv[1]).read_text()):
        job = TypeAdapter(AnyWorkerJob).validate_python(described)
        with ExitStack() as stack:
            # Only the last member is disturbed, so that the others must learn of it from that one.
            if patch and rank == worker_spec.world_size - 1:
                stack.enter_context(getattr(patches, patch[0])(backend, *patch[1:]))
            try:
                own = {"job": job, "started_at": time.time()}
                perform(worker_spec.model_copy(update=own), rank)
            except Stopped as stop:
                print(stop)
        if _started:
            # The next piece of work may read what the first worker is still writing.
            _started[name].total(np.zeros(1))
    name = f"listeners-{worker_spec.job.framework.backend}-{worker_spec.world_size}-{rank}.json"
    Path(name).write_text(json.dumps(list(listeners())))


with mock.patch.object(worker, "_perform", perform_all):
    main(sys.argv[2:])
