"""What is fetched from the Hugging Face hub, and where the cache keeps it."""

import hashlib
import re
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from crosstrain.files import cache_root

TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
"""The files beside a tokenizer.json that may name its padding, the most specific first."""


@dataclass(frozen=True, config=ConfigDict(defer_build=True))
class HubModel:
    repository: str
    revision: str | None = None
    part: Literal["weights", "config", "tokenizer_files"] = "weights"

    @property
    def needs_timm(self) -> bool:
        """Only timm knows which weights a name without a tag stands for."""
        return self.repository.startswith("timm/") and "." not in self.repository

    @property
    def folder(self) -> Path:
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return cache_root() / "pretrained" / f"hub-{key}"

    def is_of(self, other: "HubModel") -> bool:
        """Say whether both are parts of one revision of one repository."""
        revisions = {each.revision or "main" for each in (self, other)}
        return self.repository == other.repository and len(revisions) == 1


def is_repository(name: str) -> bool:
    """Say whether a name is a repository's on the hub, and not a folder's."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).is_dir()


def describe_hub_error(error: BaseException) -> str:
    """The client wraps a refusal or a network's failure in an error that does not mention it."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    said = {" ".join(str(each).split()): type(each).__name__ for each in chain}
    return "".join(f"\n  {kind}: {text}" for text, kind in said.items())
