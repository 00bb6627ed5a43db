"""The base of every mapping in a study file, and the kinds of value that they share."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from crosstrain.errors import suggest

MAX_NAME_BYTES = 100


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        """Turn a section's short form, where it has one, into its mapping."""
        return raw

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, raw: Any) -> Any:
        raw = cls.expand_shorthand(raw)
        if isinstance(raw, dict):
            for key in raw:
                if key not in cls.model_fields:
                    hint = suggest(str(key), cls.model_fields)
                    raise PydanticCustomError(
                        "unknown_key", "unknown key; {hint}", {"key": str(key), "hint": hint}
                    )
        return raw


class _Spelled:
    """A number such as 01 or 1.10. A text field takes its `str`, which is what was typed."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpelledInt(_Spelled, int): ...


class SpelledFloat(_Spelled, float): ...


def respelled(value: Any, *, as_text: bool) -> Any:
    """Turn each number that has a spelling of its own into that text, or into a plain number."""
    if isinstance(value, dict):
        return {key: respelled(item, as_text=as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [respelled(item, as_text=as_text) for item in value]
    if isinstance(value, SpelledInt | SpelledFloat):
        return value.text if as_text else value.real
    return value


def _not_a_boolean(raw: Any) -> Any:
    if isinstance(raw, bool):
        raise ValueError(f"expected a number, not {str(raw).lower()}")
    return raw


Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_not_a_boolean)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_boolean)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_boolean)]


def expecting(description: str, section: type[Section] | None = None) -> WrapValidator:
    """Give a union one message, where pydantic would give one for each of its members.

    A mapping is taken for `section`, and gets that section's own messages.
    """

    def validate(raw: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if section and isinstance(raw, dict):
            return section.model_validate(raw)
        try:
            return handler(raw)
        except ValidationError:
            raise ValueError(f"expected {description}, not {raw!r}") from None

    return WrapValidator(validate)


def or_mapping(section: type[Section]) -> WrapValidator:
    """Take a path or this section, with the messages of whichever was meant."""

    def validate(raw: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(raw, dict | section):
            return section.model_validate(raw)
        return Path(_as_path(raw))

    return WrapValidator(validate)


def as_list(raw: Any) -> Any:
    return raw if isinstance(raw, list | tuple) else [raw]


def _as_pair(raw: Any) -> Any:
    if isinstance(raw, list | tuple) and len(raw) != 2:
        raise ValueError("expected a number or [height, width]")
    return raw if isinstance(raw, list | tuple) else (raw, raw)


Size = Annotated[
    tuple[Count, Count], BeforeValidator(_as_pair, json_schema_input_type=int | tuple[int, int])
]
Globs = Annotated[tuple[str, ...], BeforeValidator(as_list, json_schema_input_type=str | list[str])]


def _check_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not name or name != name.strip():
        raise ValueError("a name cannot be empty, or start or end with a space")
    if re.search(r"[/\\\x00-\x1f\x7f]", name) or name.startswith("."):
        raise ValueError(
            "a name becomes a folder, so it cannot start with a dot or hold a slash or a control "
            "character"
        )
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name has at most {MAX_NAME_BYTES} bytes")
    return name


Name = Annotated[str, AfterValidator(_check_name)]


def _as_path(raw: Any) -> Any:
    if isinstance(raw, int | float) and not isinstance(raw, bool):
        raw = str(raw)
    if not isinstance(raw, str | Path) or not str(raw).strip() or "\0" in str(raw):
        raise ValueError("expected a path")
    # A study written on Windows must find the same files here.
    return os.path.expanduser(str(raw).replace("\\", "/"))  # noqa: PTH111 (JSON mode takes no Path)


FilePath = Annotated[Path, BeforeValidator(_as_path, json_schema_input_type=str)]
