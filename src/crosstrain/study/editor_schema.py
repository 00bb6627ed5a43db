"""The study's JSON Schema, for editors. `make schema` writes it to workflow/schemas/."""

import json
from typing import Any

from pydantic._internal._docs_extraction import extract_docstrings_from_cls
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from crosstrain.sections import Section
from crosstrain.study.schema import Study

# `extends` and `sweep` can supply any key of these, so an editor cannot require one.
_INHERITABLE = (
    "Experiment",
    "Sgd",
    "Rmsprop",
    "Adam",
    "AdamW",
    "Exponential",
    "Step",
    "Cosine",
    "Linear",
    "Weights",
    "Spark",
)


class _WithDocstrings(GenerateJsonSchema):
    """Describe each key by its docstring. `use_attribute_docstrings` would slow every start."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described, section = super().model_schema(schema), schema["cls"]
        docstrings: dict[str, str] = {}
        for base in reversed(section.__mro__):
            if issubclass(base, Section):
                docstrings |= extract_docstrings_from_cls(base, use_inspect=True)
        for name, field in section.model_fields.items():
            if name in docstrings:
                described["properties"][field.alias or name]["description"] = docstrings[name]
        return described


def editor_schema() -> str:
    schema = _loosen(Study.model_json_schema(schema_generator=_WithDocstrings))
    for name in _INHERITABLE:
        definition = schema["$defs"][name]
        definition.pop("required", None)
        for key, value in definition["properties"].items():
            about = {"description": value.pop("description")} if "description" in value else {}
            definition["properties"][key] = {"anyOf": [value, {"type": "null"}], **about}
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


def _loosen(value: Any) -> Any:
    """Without its `name`, an inherited optimizer fits more than one kind."""
    if isinstance(value, list):
        return [_loosen(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: _loosen(item) for key, item in value.items() if key not in ("discriminator", "title")
    }
    return {"anyOf" if key == "oneOf" else key: item for key, item in kept.items()}


if __name__ == "__main__":
    print(editor_schema(), end="")
