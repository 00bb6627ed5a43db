"""TensorBoard event files, written with TensorBoard's own writer."""

import json
import textwrap
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from crosstrain.tracking import TENSORBOARD_FOLDER, Watch


class Tracker:
    def __init__(self, watch: Watch) -> None:
        self._writer = EventFileWriter(
            str(watch.run.absolute() / TENSORBOARD_FOLDER), max_queue_size=1000
        )
        self._text("config", watch.config)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step, Summary(value=values))

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, outcome: dict[str, Any]) -> None:
        self._text("outcome", outcome)
        self._writer.close()

    def _text(self, tag: str, content: dict[str, Any]) -> None:
        # Text is shown as Markdown, where an indent makes a block of code.
        block = textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")
        self._write(0, text_pb(tag, block))

    def _write(self, step: int, summary: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
