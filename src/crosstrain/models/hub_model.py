"""What is fetched from the Hugging Face hub, and where the cache keeps it."""

import hashlib
import re
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from crosstrain.files import cache_root


@dataclass(frozen=True, config=ConfigDict(defer_build=True))
class HubModel:
    repository: str
    revision: str | None = None
    part: Literal["weights", "config", "tokenizer"] = "weights"

    @property
    def needs_timm(self) -> bool:
        """Only timm knows which weights a name without a tag stands for."""
        return self.repository.startswith("timm/") and "." not in self.repository

    @property
    def folder(self) -> Path:
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return cache_root() / "pretrained" / f"hub-{key}"


def is_repository(name: str) -> bool:
    """Any other name is a folder's."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).is_dir()
