"""Failures that the user can put right, and the wording that they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

TRANSIENT_STATUS = 75
"""A worker ends with this, which is EX_TEMPFAIL, when another attempt may succeed."""


class CrosstrainError(Exception):
    """Shown without a traceback, so its text names the place, the cause and the way out."""


class TransientError(CrosstrainError):
    """The cause may lie with the machine, so a cluster tries the job again."""


def explained(error: CrosstrainError | OSError) -> str:
    if not isinstance(error, OSError):
        return str(error)
    return f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Start each line of a failure's message with `place`, but for indented ones."""
    try:
        yield
    except CrosstrainError as error:
        lines = (e if e.startswith(" ") else f"{place}: {e}" for e in str(error).splitlines())
        kind = TransientError if isinstance(error, TransientError) else CrosstrainError
        raise kind("\n".join(lines)) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """Name the nearest known word, or all of them when none is near."""
    choices = list(known)
    nearest = get_close_matches(word, choices, n=1) or get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f'did you mean "{nearest[0]}"?'
    if not choices:
        return "none is defined"
    return "expected one of: " + ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
