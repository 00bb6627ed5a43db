"""Which of Snakemake's own messages reach the terminal."""

import logging
import re
from typing import Any

from crosstrain.streams import write_whole_lines

LOGGER = logging.getLogger("snakemake.logging")
# Each only repeats that a job has failed, which the job or its scheduler has explained.
_ECHOES = re.compile(
    r"\s*(RuleException:\s+CalledProcessError|Exiting because a job execution failed"
    r"|WorkflowError:\s+At least one job did not complete)"
)
_ASIDES = (
    "Assuming unrestricted shared filesystem",
    # If Slurm needs an account, it refuses the job and says so.
    *("No SLURM account given", "No account was given", "Unable to guess SLURM account"),
)


def event_of(record: logging.LogRecord) -> str | None:
    return getattr(getattr(record, "event", None), "value", None)


def quieten(settings: Any) -> None:
    """`settings` are Snakemake's for its output."""
    write_whole_lines()
    for handler in LOGGER.handlers:
        if settings.verbose:
            for each in handler.filters:
                vars(each)["quiet"] = set()
        elif handler.name == "DefaultStreamHandler":
            # First, since a filter that refuses a message keeps it from the later ones.
            handler.filters.insert(0, _Quiet(is_dry=settings.dryrun))


class _Quiet(logging.Filter):
    def __init__(self, *, is_dry: bool) -> None:
        self._is_dry, self._executes = is_dry, False

    def filter(self, record: logging.LogRecord) -> bool:
        event, text = event_of(record), str(record.msg)
        # Commands such as --summary execute nothing, and their answer is a message too.
        self._executes |= event == "workflow_started"
        if text.startswith(_ASIDES):
            return False
        if not self._executes or event == "shellcmd" or text.startswith("Nothing to be done"):
            return True
        if event == "job_error" or _ECHOES.match(text):
            return False
        return self._is_dry or record.levelno > logging.INFO
