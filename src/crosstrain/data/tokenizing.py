"""Turn text into tokens' ids, and back."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.data.padding import own_padding
from crosstrain.data.prepared import TOKENIZER
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.locks import hold
from crosstrain.results.records import Vocabulary
from crosstrain.study.datasets import MAX_TOKENS, Dataset

_SETTLED = 256
"""No token depends on text that is this many tokens further on."""
_LAST_CODE_POINT = "\U0010ffff"
"""Unicode reserves it for a program's own use, so it can stand between the texts of a pair."""


Text = str | tuple[str, str]


class Tokenizer(ABC):
    vocabulary: Vocabulary
    cut = 0
    """How many texts `row` has cut short."""
    separator = ""
    """What joins a pair, in a tokenizer that has no template for that."""

    @abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Encode without special tokens."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def decode_both(self, prompt: Sequence[int], continuation: Sequence[int]) -> tuple[str, str]:
        """Decode both as one, since the space between them may belong to neither."""
        whole = self.decode([*prompt, *continuation])
        start = self.decode(prompt).rstrip("\ufffd")
        start = start if whole.startswith(start) else ""
        return start, whole[len(start) :]

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the tokens that the pieces would have as one text."""
        return map(self.encode, pieces)

    def row(self, text: Text, length: int) -> np.ndarray:
        """Give a text or a pair its special tokens, and cut or pad it at its end."""
        ids, is_cut = self._truncated(text, length)
        if not len(ids):
            raise CrosstrainError("the text has no tokens")
        self.cut += is_cut
        return np.pad(ids, (0, length - len(ids)), constant_values=PADDING)

    def types(self, text: Text, length: int) -> np.ndarray:
        """Give the type id of each token of a `row`. Padding has 0."""
        return np.zeros(length, np.int32)

    def describe(self, dataset: Dataset) -> Vocabulary:
        """Give the vocabulary as a manifest of this dataset has it."""
        if len(dataset.columns.texts) < 2:
            return self.vocabulary
        has_types = bool(self.types(("a", "a"), MAX_TOKENS).any())
        return self.vocabulary.model_copy(update={"is_paired": True, "has_types": has_types})

    def save(self, folder: Path) -> None:  # noqa: B027 (most need no file)
        """Write what the vocabulary alone cannot say."""

    def _truncated(self, text: Text, length: int) -> tuple[np.ndarray, bool]:
        if not isinstance(text, str):
            return self._joined(text, length)
        # Cut first, so that an unknown character which the model never sees is no error.
        ids = self.encode(text[:length])
        return ids[:length], max(len(text), len(ids)) > length

    def _joined(self, pair: tuple[str, str], length: int) -> tuple[np.ndarray, bool]:
        """Cut the longer text first, as Hugging Face's tokenizers do."""
        if length < 3:
            raise CrosstrainError("max_tokens leaves no room for two texts and their separator")
        if self.separator in pair[0] + pair[1]:
            raise CrosstrainError(f"{self.separator!a} is kept for joining two texts; remove it")
        (first, _), (second, _) = (self._truncated(each, length) for each in pair)
        room = length - 1
        kept = min(len(first), max((room + (len(first) > len(second))) // 2, room - len(second)))
        ids = np.concatenate([first[:kept], self.encode(self.separator), second[: room - kept]])
        return ids, len(first) + len(second) > room


class Characters(Tokenizer):
    separator = _LAST_CODE_POINT

    def __init__(self, characters: str) -> None:
        self._characters, self._points = characters, _code_points(characters)
        self.vocabulary = Vocabulary(
            kind="characters", size=len(characters), characters=characters, padding=0
        )

    def encode(self, text: str) -> np.ndarray:
        points = _code_points(text)
        ids = np.searchsorted(self._points, points).clip(max=len(self._points) - 1)
        if (unknown := self._points[ids] != points).any():
            character = text[unknown.argmax()]
            raise CrosstrainError(f"the character {character!r} was not in the model's dataset")
        return ids.astype(np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[each] for each in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Bytes(Tokenizer):
    vocabulary = Vocabulary(kind="bytes", size=256, padding=0)
    separator = "\udcff"  # The byte 255, which UTF-8 never has.

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class FromFile(Tokenizer):
    def __init__(self, file: Path, commit: str | None = None) -> None:
        import tokenizers

        try:
            self._content = file.read_bytes()
            spec = tokenizers.Tokenizer.from_str(self._content.decode("utf-8-sig"))
            # A file may come with these on, which would cut running text short in silence.
            spec.padding = spec.truncation = None
            self._own = own = spec.compile()
        except Exception as error:  # The library has no error of its own.
            raise CrosstrainError(f"{file}: cannot be read as a tokenizer ({error})") from None
        self.vocabulary = Vocabulary(
            kind="file",
            size=max(own.get_vocab().values(), default=0) + 1,
            sha256=hashlib.sha256(self._content).hexdigest(),
            padding=own_padding(file),
            commit=commit,
        )
        self._truncation, self._special = tokenizers.Truncation, len(own.encode(""))
        self._special_in_pair = len(own.encode(("", "")))

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._own.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._own.decode(list(ids), skip_special_tokens=False)

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """A piece's last tokens wait for the next one, with the text that leads up to them.

        That text is kept only once it is seen to give those same tokens by itself.
        """
        text, given = "", 0
        for piece in pieces:
            if len(ids := self.encode(text := text + piece)) < given + 4 * _SETTLED:
                continue
            rest = text[-(4 * _SETTLED * len(text) // len(ids)) :]
            again = self.encode(rest)
            if np.array_equal(again[-2 * _SETTLED :], ids[-2 * _SETTLED :]):
                yield ids[given:-_SETTLED]
                text, given = rest, len(again) - _SETTLED
        yield self.encode(text)[given:]

    def save(self, folder: Path) -> None:
        (folder / TOKENIZER).write_bytes(self._content)

    def types(self, text: Text, length: int) -> np.ndarray:
        types = np.array(self._encoded(text, length)[0].type_ids, np.int32)
        return np.pad(types, (0, length - len(types)))

    def _truncated(self, text: Text, length: int) -> tuple[np.ndarray, bool]:
        encoded, is_cut = self._encoded(text, length)
        return np.array(encoded.ids, np.int32), is_cut

    def _encoded(self, text: Text, length: int) -> tuple[Any, bool]:
        special, texts = (self._special, 1) if isinstance(text, str) else (self._special_in_pair, 2)
        if length < special + texts:
            raise CrosstrainError(f"max_tokens leaves no room beside {special} special tokens")
        whole = self._own.encode(text)
        if is_cut := len(whole) > length:
            whole = self._own.encode(text, truncation=self._truncation(length))
        return whole, is_cut


def make_tokenizer(dataset: Dataset, texts: Iterable[str]) -> Tokenizer:
    """Make the dataset's tokenizer. Only `characters` reads the texts."""
    if file := _named_file(dataset):
        return FromFile(file)
    if dataset.tokenizer == "bytes":
        return Bytes()
    characters = {Characters.separator} if len(dataset.columns.texts) > 1 else set()
    for text in texts:
        characters.update(text)
    return Characters("".join(sorted(characters)))


def find_tokenizer(vocabulary: Vocabulary, dataset: Dataset, folder: Path | None) -> Tokenizer:
    """Return the tokenizer that a model was trained with. `folder` may hold a copy."""
    if vocabulary.kind != "file":
        return Characters(vocabulary.characters) if vocabulary.characters else Bytes()
    for file in (folder and folder / TOKENIZER, _named_file(dataset)):
        if file and file.is_file():
            found = FromFile(file)
            if found.vocabulary.sha256 == vocabulary.sha256:
                return found
    raise CrosstrainError(
        f"the tokenizer {dataset.tokenizer} is missing, or has changed since the model was "
        "trained; restore it, or the study's prepared data"
    )


def _named_file(dataset: Dataset) -> Path | None:
    if model := dataset.hub_tokenizer:
        hold(model.folder)
        return model.folder / TOKENIZER
    return dataset.tokenizer_file
