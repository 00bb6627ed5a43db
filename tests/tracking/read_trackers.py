"""Print what the trackers recorded, as JSON. Runs in the tracking environment.

Arguments: a folder of event files, and then any .wandb files.
"""

import json
import struct
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

BLOCK, HEADER = 32768, 7


def events(folder):
    reader = EventAccumulator(folder, {"scalars": 0}).Reload()
    found = {t: [[e.step, e.value] for e in reader.Scalars(t)] for t in reader.Tags()["scalars"]}
    for tag in reader.Tags()["tensors"]:
        found[tag] = json.loads(reader.Tensors(tag)[0].tensor_proto.string_val[0])
    return found


def wandb_records(path):
    """The file is a LevelDB log of W&B's own protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + HEADER : (at := at + HEADER + length)]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_run(path):
    def mapping(items):
        return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

    found = {"history": [], "summary": {}}
    for record in wandb_records(path):
        if record.HasField("run"):
            run = record.run
            found |= {"project": run.project, "entity": run.entity, "group": run.run_group}
            found |= {"name": run.display_name, "config": mapping(run.config.update)}
        elif record.HasField("history"):
            found["history"].append(mapping(record.history.item))
        elif record.HasField("summary"):
            found["summary"] |= mapping(record.summary.update)
        elif record.HasField("exit"):
            found["exit_code"] = record.exit.exit_code
    return found


if __name__ == "__main__":
    print(json.dumps([events(sys.argv[1]), *(wandb_run(Path(each)) for each in sys.argv[2:])]))
