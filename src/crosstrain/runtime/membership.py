"""A worker process's life: meet the team, do the work, and leave together."""

import importlib
import traceback
import warnings
from pathlib import Path

from crosstrain import events
from crosstrain.backends import load_backend
from crosstrain.backends.loopback import LOOPBACK
from crosstrain.errors import CrosstrainError
from crosstrain.runtime.meetings import Meeting
from crosstrain.runtime.teams import uses_servers
from crosstrain.training.loop import Stopped
from crosstrain.training.work import Assignment


def take_part(file: Path, rank: int, host: str | None) -> int:
    """Returns the process's exit status."""
    events.connect()
    warnings.filterwarnings("ignore", "No ccache found")
    try:
        assignment = Assignment.model_validate_json(file.read_bytes())
        if assignment.members == 1:
            _perform(assignment, rank)
        else:
            _perform_in_team(assignment, Meeting(file.parent, assignment.members), rank, host)
    except CrosstrainError as error:
        events.error(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        events.error(f"{place}{error.strerror or error}")
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
    else:
        return 0
    return 1


def _perform_in_team(assignment: Assignment, meeting: Meeting, rank: int, host: str | None) -> None:
    # The slow import comes first, so that all connect at once and no port lies free for long.
    load_backend(assignment.work.framework.backend)
    addresses = meeting.arrive(rank, host or LOOPBACK)
    try:
        _perform(assignment.model_copy(update={"addresses": addresses}), rank)
    except Stopped:
        meeting.leave(rank)
        raise
    meeting.leave(rank)


def _perform(assignment: Assignment, rank: int) -> None:
    entry = "asynchronous:train" if uses_servers(assignment.work) else assignment.work.entry
    module, function = entry.split(":")
    perform = getattr(importlib.import_module(f"crosstrain.training.{module}"), function)
    perform(assignment.work, assignment, rank)
