"""A study's progress as it is shown: live in a terminal, and as a few plain lines in a log."""

import os
import sys
import threading
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from crosstrain.pipeline.watching.progress import Running, StudyProgress
from crosstrain.report.terminal import plain
from crosstrain.wording import counted

MOST_ROWS = 8
SILENCE_S = 300
"""A log says what is running when it has said nothing for this long."""


def duration(seconds: float) -> str:
    """Round a duration, since an estimate has no more digits than that."""
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def overall(progress: StudyProgress) -> str:
    left = progress.seconds_left()
    runs = f"{progress.runs_done} of {counted(progress.runs, 'run')}" if progress.runs else ""
    return ", ".join(filter(None, (runs, "" if left is None else f"about {duration(left)} left")))


class PlainView:
    def __init__(self, progress: StudyProgress) -> None:
        self.progress, self._spoke_at = progress, progress.clock()

    def say(self, text: str, style: str = "") -> None:
        self._spoke_at = self.progress.clock()
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)

    def finished(self, job: Running) -> None:
        if job.planned.stage in ("train", "timing") and job.last_status:
            self.say(f"{job.planned.spec.title}: {job.last_status} ({overall(self.progress)})")

    def refresh(self, *, is_stopping: bool) -> None:
        if self.progress.clock() - self._spoke_at > SILENCE_S and self.progress.running:
            first, *others = self.progress.running.values()
            more = f", and {len(others)} more" if others else ""
            self.say(
                f"{first.planned.spec.label}: {_status(first)}{more} ({overall(self.progress)})"
            )

    def close(self) -> None:
        pass


class LiveView(PlainView):
    """Redrawing would erase what jobs and their engines print, so that passes through it."""

    def __init__(self, progress: StudyProgress) -> None:
        super().__init__(progress)
        self._terminals = {stream: os.dup(stream) for stream in (1, 2) if os.isatty(stream)}
        screen = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace")
        self._console = Console(file=screen, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        reader, writer = os.pipe()
        for stream in self._terminals:
            os.dup2(writer, stream)
        os.close(writer)
        self._relay = threading.Thread(target=self._pass_on, args=(reader,), daemon=True)
        self._relay.start()
        self._live.start()
        # A kill would leave it hidden.
        self._console.show_cursor()

    def _pass_on(self, reader: int) -> None:
        with os.fdopen(reader, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with suppress(OSError):
                    self._console.print(Text.from_ansi(line.rstrip("\n")), soft_wrap=True)

    def say(self, text: str, style: str = "") -> None:
        for line in text.split("\n"):
            self._console.print(plain(self._console, line, style), soft_wrap=True)

    def finished(self, job: Running) -> None:
        pass

    def refresh(self, *, is_stopping: bool) -> None:
        # Rich would ask the standard streams, which are now a pipe.
        columns, lines = os.get_terminal_size(self._terminals[2])
        self._console.size = columns or 80, lines or 24
        self._live.update(self._picture(is_stopping), refresh=True)

    def _picture(self, is_stopping: bool) -> RenderableType:
        jobs = sorted(self.progress.running.values(), key=lambda each: each.started_at is None)
        rows = Table.grid(padding=(0, 2), expand=True)
        rows.add_column(no_wrap=True, max_width=self._console.width // 2)
        rows.add_column(width=10)
        rows.add_column(no_wrap=True, ratio=1)
        for job in jobs[:MOST_ROWS]:
            rows.add_row(
                plain(self._console, job.planned.spec.label),
                ProgressBar(job.total, job.done, width=10) if job.total else "",
                plain(self._console, _status(job), "dim"),
            )
        if len(jobs) > MOST_ROWS:
            rows.add_row(Text(f"and {len(jobs) - MOST_ROWS} more", "dim"))
        minutes, seconds = divmod(int(self.progress.clock() - self.progress.started_at), 60)
        state = "stopping; Ctrl-C again kills" if is_stopping else overall(self.progress)
        return Group(rows, Text(f"{minutes}:{seconds:02}  {state}", "bold", no_wrap=True))

    def close(self) -> None:
        for stream, terminal in self._terminals.items():
            os.dup2(terminal, stream)
        # A job that outlives Snakemake keeps the pipe open.
        self._relay.join(0.5)
        with suppress(OSError):
            self._live.stop()


def _status(job: Running) -> str:
    return "queued" if job.started_at is None else job.status or "running"


def open_view(progress: StudyProgress) -> PlainView:
    is_live = os.isatty(2) and os.environ.get("TERM") not in ("dumb", "unknown")
    return LiveView(progress) if is_live else PlainView(progress)
