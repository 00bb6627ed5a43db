"""Find the id that a tokenizer pads with, in the settings that lie beside its file."""

import json
from pathlib import Path
from typing import Any

from crosstrain.data.prepared import TOKENIZER
from crosstrain.errors import CrosstrainError
from crosstrain.models.hub_model import TOKENIZER_SETTINGS
from crosstrain.sections import as_list

_USUAL_NAMES = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")


def own_padding(file: Path) -> int:
    """Read the files as plain JSON, since the planner loads no tokenizer."""
    spec = _read(file)
    vocabulary = spec.get("model", {}).get("vocab", {})
    # A unigram model lists its tokens with their scores.
    is_listed = isinstance(vocabulary, list)
    ids = {each[0]: n for n, each in enumerate(vocabulary)} if is_listed else dict(vocabulary)
    ids |= {each["content"]: each["id"] for each in spec.get("added_tokens") or ()}
    beside = [file.with_name(name) for name in TOKENIZER_SETTINGS if file.name == TOKENIZER]
    settings = [_read(each) for each in beside if each.is_file()]

    def named(key: str) -> list[int | None]:
        tokens = (each.get(key) for each in settings)
        return [ids.get(each.get("content") if isinstance(each, dict) else each) for each in tokens]

    def numbered(key: str) -> list[Any]:
        return [one for each in settings for one in as_list(each.get(key))]

    candidates = (
        *named("pad_token"),
        (spec.get("padding") or {}).get("pad_id"),
        *numbered("pad_token_id"),
        # The rest are for a tokenizer that names no padding, as GPT-2's and Llama's do not.
        *map(ids.get, _USUAL_NAMES),
        *named("eos_token"),
        *numbered("eos_token_id"),
    )
    known = set(ids.values())
    return next((each for each in candidates if isinstance(each, int) and each in known), 0)


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CrosstrainError(f"{file}: cannot be read as JSON ({error})") from None
    return content if isinstance(content, dict) else {}
