"""How a study names the user's own code, and the environment that the code needs."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from crosstrain.sections import FilePath, Globs, Section, respelled

CALL = re.compile(r"(.+\.py|[\w.]+):[\w.]+")


def _names_something(call: str) -> str:
    if not CALL.fullmatch(call):
        raise ValueError(f'expected FILE.py:NAME or module:NAME, not "{call}"')
    return call.replace("\\", "/")


Call = Annotated[str, AfterValidator(_names_something)]
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda raw: respelled(raw, as_text=False))]


def files_of(call: str | None) -> list[Path]:
    """List the file that a call names. A call of a module names none."""
    source = str(call).rpartition(":")[0]
    return [Path(source)] if source.endswith(".py") else []


class WithEnvironment(Section):
    packages: Globs = ()
    """Requirements to add to the environment that its code runs in."""
    lock: FilePath | None = None
    """A requirements file with hashes, for the environment that its code needs."""
    python: FilePath | None = None
    """An interpreter that has what its code needs, in place of a lock."""

    @model_validator(mode="after")
    def _has_one_environment(self) -> Self:
        if self.lock and self.python:
            raise ValueError("give lock or python, not both")
        if self.packages and self.python:
            raise ValueError("crosstrain installs nothing in `python`; install the packages there")
        return self
