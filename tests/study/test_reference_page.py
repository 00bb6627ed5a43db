"""The schema, the editors' copy of it and the manual's page about it say the same."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from harness.support import REPOSITORY, tiny_study

from crosstrain.study.document import parse_yaml, read_document
from crosstrain.study.editor_schema import editor_schema
from crosstrain.study.loading import resolve_study

PAGE = (REPOSITORY / "docs/study.md").read_text()
SCHEMA = json.loads(editor_schema())
SECTIONS = [SCHEMA, *SCHEMA["$defs"].values()]
KEYS = {key for section in SECTIONS for key in section["properties"]}
CHOICES = {
    choice
    for listed, single in re.findall(r'"enum": (\[.*?\])|"const": "(\w+)"', json.dumps(SCHEMA))
    for choice in (json.loads(listed) if listed else [single])
}


def test_the_page_names_every_key():
    assert KEYS - set(re.findall(r"`(\w+)`", PAGE)) == set()


def test_the_pages_tables_name_nothing_that_the_schema_lacks():
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", PAGE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) - KEYS - CHOICES == set()


def test_the_pages_example_is_a_valid_study():
    example = parse_yaml(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1], "the page")
    assert len(resolve_study(example, Path("study.yaml")).configs) == 3


def test_the_committed_schema_is_current():
    committed = (REPOSITORY / "workflow/schemas/study.schema.json").read_text()
    assert json.loads(committed) == SCHEMA, "run `make schema`"


def test_an_editor_accepts_the_bundled_studies_and_flags_a_typo():
    for file in [
        *REPOSITORY.glob("config/**/*.yaml"),
        *REPOSITORY.glob("tests/reference/*/*.yaml"),
    ]:
        jsonschema.validate(read_document(file), SCHEMA)
    with pytest.raises(jsonschema.ValidationError, match="optimiser"):
        jsonschema.validate(tiny_study(optimiser={}), SCHEMA)
