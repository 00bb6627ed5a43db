"""The framework's side of lab.py: `crosstrain worker`'s own entry point, for each queued job."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from crosstrain.backends import load_part
from crosstrain.launch.worker import run_worker
from harness import patches

queue = Path(sys.argv[1])
for item in json.loads(queue.read_text()):
    worker_spec, (name, *arguments) = item["worker_spec"], item["patch"] or [None]
    backend = load_part(worker_spec["job"]["framework"]["backend"], "backend")
    file = queue.with_name("worker.json")
    file.write_text(json.dumps(worker_spec | {"started_at": time.time()}))
    with getattr(patches, name)(backend, *arguments) if name else nullcontext():
        run_worker(file, rank=0, host=None)
