"""Read a study file as YAML 1.2, into plain mappings, lists and scalars."""

import codecs
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.scanner import Scanner

from crosstrain.errors import CrosstrainError, naming
from crosstrain.sections import SpelledFloat, SpelledInt

MAX_BYTES = 1_000_000
MAX_DEPTH = 64
MAX_VALUES = 200_000
_TOO_MANY = f"a study has at most {MAX_VALUES:,} values"
_TEXT = "tag:yaml.org,2002:str"


class _Constructor(SafeConstructor):
    _entries = 0

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        # Merges are expanded here, before any value exists. A merged entry is counted twice.
        self._entries += len(node.value)
        if self._entries > 2 * MAX_VALUES:
            raise CrosstrainError(_TOO_MANY)
        for n, (key, value) in enumerate(node.value):
            if isinstance(key, ScalarNode):
                node.value[n] = ScalarNode(_TEXT, key.value, key.start_mark), value

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) in (int, float) and str(value) != node.value:
            value = SpelledInt(value) if isinstance(value, int) else SpelledFloat(value)
            value.text = node.value
        return value


# YAML 1.2 has no dates, and `name: 2026-01-31` is a good name.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _ShallowScanner(Scanner):
    """Looking ahead over open brackets takes quadratic time, so their depth is limited here."""

    def fetch_flow_collection_start(self, TokenClass: Any, to_push: str) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass, to_push)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise CrosstrainError(f"{path}: a study file has at most {MAX_BYTES:,} bytes")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CrosstrainError(f"{path}: line {line}: not UTF-8; save the file as UTF-8") from None


def read_document(path: Path) -> dict[str, Any]:
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document, dict):
        raise CrosstrainError(
            f"{path}: expected a mapping with name, frameworks, seeds, datasets, models and "
            "experiments"
        )
    return document


def parse_yaml(text: str, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Scanner = _Constructor, _ShallowScanner
    too_deep = CrosstrainError(f"{origin}: a study nests at most {MAX_DEPTH} levels deep")
    try:
        with naming(origin):
            loaded = yaml.load(text)
    except RecursionError:
        raise too_deep from None
    except MarkedYAMLError as error:
        raise CrosstrainError(_describe(error, text, origin)) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise CrosstrainError(f"{origin}: not valid YAML: {error}") from None

    values = 0

    def copy(value: Any, depth: int) -> Any:
        # Copying unshares aliases, so counting here also stops one that expands without end.
        nonlocal values
        values += 1
        if depth > MAX_DEPTH:
            raise too_deep
        if values > MAX_VALUES:
            raise CrosstrainError(f"{origin}: {_TOO_MANY}")
        if isinstance(value, dict):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list) else value

    return copy(loaded, 0)


def _describe(error: MarkedYAMLError, text: str, origin: str) -> str:
    mark = error.problem_mark or error.context_mark
    place = f"{origin}: line {mark.line + 1}" if mark else origin
    problem = str(error.problem or error.context)
    if isinstance(error, DuplicateKeyError):
        key = re.search(r'key "(.*?)" with', problem)
        return f'{place}: the key "{key[1] if key else problem}" is repeated (duplicate); keep one'
    line = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
    before = text[: mark.index + len(line)] if mark else ""
    if "\t" in line:
        problem += "; YAML is indented with spaces, not tabs"
    elif odd_space := re.search(r"(?m)^[^#'\"\n]*\xa0", before):
        # The parser may only stumble some lines further on.
        number = text.count("\n", 0, odd_space.end()) + 1
        problem += f"; line {number} holds a no-break space: retype its spaces"
    elif error.context and error.context_mark:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return f"{place}: not valid YAML: {problem}"
