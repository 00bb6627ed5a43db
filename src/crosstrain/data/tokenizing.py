"""Turn text into tokens' ids, and back."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from crosstrain.data.padding import own_padding
from crosstrain.data.prepared import TOKENIZER
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.locks import hold
from crosstrain.results.records import Vocabulary
from crosstrain.study.datasets import Dataset

_SETTLED = 256
"""No token depends on text that is this many tokens further on."""


class Tokenizer(ABC):
    vocabulary: Vocabulary
    cut = 0
    """How many texts `row` has cut short."""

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

    def row(self, text: str, length: int) -> np.ndarray:
        """Give a text to classify its special tokens, and cut or pad it at its end."""
        ids, is_cut = self._truncated(text, length)
        if not len(ids):
            raise CrosstrainError("the text has no tokens")
        self.cut += is_cut
        return np.pad(ids, (0, length - len(ids)), constant_values=PADDING)

    def save(self, folder: Path) -> None:  # noqa: B027 (most need no file)
        """Write what the vocabulary alone cannot say."""

    def _truncated(self, text: str, length: int) -> tuple[np.ndarray, bool]:
        # Cut first, so that an unknown character which the model never sees is no error.
        ids = self.encode(text[:length])
        return ids[:length], max(len(text), len(ids)) > length


class Characters(Tokenizer):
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

    def _truncated(self, text: str, length: int) -> tuple[np.ndarray, bool]:
        if length <= self._special:
            raise CrosstrainError(
                f"max_tokens leaves no room beside {self._special} special tokens"
            )
        whole = self._own.encode(text)
        if is_cut := len(whole) > length:
            whole = self._own.encode(text, truncation=self._truncation(length))
        return np.array(whole.ids, np.int32), is_cut


def make_tokenizer(dataset: Dataset, texts: Iterable[str]) -> Tokenizer:
    """Make the dataset's tokenizer. Only `characters` reads the texts."""
    if file := _named_file(dataset):
        return FromFile(file)
    if dataset.tokenizer == "bytes":
        return Bytes()
    characters: set[str] = set()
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
