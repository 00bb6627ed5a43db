"""Tell the process that started this worker how far it is. That one owns the terminal."""

import json
import time

PROGRESS_PREFIX = "\x1eprogress "
_INTERVAL_S = 0.25


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._shown = 0.0

    def is_due(self) -> bool:
        return time.monotonic() - self._shown > _INTERVAL_S

    def show(self, done: int, text: str) -> None:
        self._shown = time.monotonic()
        print(PROGRESS_PREFIX + json.dumps([done, self._total, text]), flush=True)
