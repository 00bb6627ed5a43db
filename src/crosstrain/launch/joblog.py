"""A job's output: all of it to its log, and what matters now to the terminal."""

import io
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from crosstrain import workspace
from crosstrain.events import Event, Feed, sent_to

TAIL_LINES = 25


def feed_of(job_file: Path) -> Path:
    return workspace.FEEDS / job_file.stem


class JobLog(io.TextIOBase):
    def __init__(self, title: str, path: Path | None, feed: Feed | None = None) -> None:
        """A feed takes the terminal's place. Without a path, the terminal takes the log's."""
        self.title, self.path, self._feed = title, path, feed
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._terminal = sys.stderr
        self._unfinished = ""
        self._writing = threading.RLock()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        if feed:
            with suppress(OSError):
                feed.write(Event("ready"))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Take this process's own events, and what it prints."""
        with redirect_stdout(self), sent_to(self.hear):
            yield

    def write(self, text: str) -> int:
        with self._writing:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                self.line(line)
        return len(text)

    def hear(self, event: Event) -> None:
        """The terminal gets the first line of a note or a warning, and the log all of it."""
        with self._writing, suppress(OSError):
            first, *rest = str(event).split("\n")
            if event.kind != "progress":
                self.line(first, shown=event.kind != "output" and not self._feed)
                for text in rest:
                    self.line(text)
            if self._feed and event.kind != "output":
                self._feed.write(event._replace(text=event.text.partition("\n")[0]))

    def line(self, text: str, *, shown: bool = False) -> None:
        # Neither a full disk nor a closed terminal may hide the job's own outcome.
        with self._writing, suppress(OSError):
            self.tail.append(text)
            if self.path is None or shown:
                # One write with its newline, or the lines of two jobs could run together.
                print(f"{self.title}: {text}\n", end="", file=self._terminal, flush=True)
            if self.path:
                with self.path.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(text + "\n")
