"""Turn pydantic's errors into messages that name the place in the study and the cause."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from crosstrain.errors import CrosstrainError, suggest

ModelT = TypeVar("ModelT", bound=BaseModel)

_EXPECTED = {
    "model_type": "a mapping",
    "dict_type": "a mapping",
    "model_attributes_type": "a mapping",
    "tuple_type": "a list",
    "list_type": "a list",
}


def validate(section: type[ModelT], raw: Any, place: str = "") -> ModelT:
    try:
        return section.model_validate(raw)
    except ValidationError as error:
        details = error.errors()
    # A list whose only item is wrong is also reported as too short, which helps nobody.
    details = [d for d in details if d["type"] != "too_short" or not d["input"]] or details
    lines = (f"{_place(detail, raw, place)}: {_cause(detail)}" for detail in details)
    raise CrosstrainError("\n".join(dict.fromkeys(lines)))


def _place(detail: ErrorDetails, raw: Any, place: str) -> str:
    """Follow the error's path through what the user wrote, leaving out pydantic's own steps."""
    path = detail["loc"]
    for position, part in enumerate(path):
        if isinstance(raw, list) and isinstance(part, int) and part < len(raw):
            place, raw = f"{place}[{part}]", raw[part]
        elif isinstance(raw, dict) and part in raw:
            place, raw = f"{place}.{part}", raw[part]
        elif part == raw or (detail["type"] == "missing" and position == len(path) - 1):
            place += f".{part}"
    if detail["type"] == "unknown_key":
        place += "." + detail["ctx"]["key"]
    elif detail["type"].startswith("union_tag"):
        place += ".name"
    return place.removeprefix(".")


def _cause(detail: ErrorDetails) -> str:
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    if kind in ("missing", "union_tag_not_found"):
        return "this key is required"
    if kind == "unknown_key":
        return detail["msg"]
    if kind == "value_error":
        return str(context["error"])
    if kind == "too_short":
        return "cannot be empty"
    if kind == "union_tag_invalid":
        known = context["expected_tags"].replace("'", "").split(", ")
        return f'unknown name "{context["tag"]}"; {suggest(context["tag"], known)}'
    shown = "nothing" if given is None else repr(given)[:80]
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {shown}"
    return f"{detail['msg'].replace('Input should', 'should')}; got {shown}"
