"""Tokenize running text once, and cut each split into windows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.data.prepared import windows_file
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.data.writing import write_array
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

_PIECE = 1 << 16
"""How many characters, or tokens, are in memory at once."""


def read_pieces(file: Path, encoding: str | None) -> Iterator[str]:
    advice = "set the dataset's `encoding`, as in `encoding: cp1252`, or save it as UTF-8"
    is_blank = True
    try:
        with file.open(encoding=encoding or "utf-8") as text:
            piece = text.read(_PIECE).removeprefix("\ufeff")
            while piece:
                if "\0" in piece:
                    raise CrosstrainError(
                        f"{file}: holds null characters, as UTF-16 does; {advice}"
                    )
                is_blank &= piece.isspace()
                yield piece
                piece = text.read(_PIECE)
    except OSError as error:
        raise CrosstrainError(f"{file}: {error.strerror}") from None
    except UnicodeError:
        raise CrosstrainError(f"{file}: not {encoding or 'UTF-8'} text; {advice}") from None
    if is_blank:
        raise CrosstrainError(f"{file}: the text is empty")


def write_windows(
    file: Path, dataset: Dataset, tokenizer: Tokenizer, folder: Path, scratch: Path, only_test: bool
) -> dict[str, int]:
    """Return how many windows each split has."""
    assert dataset.context
    context, progress, counts = dataset.context, events.Progress("read", None, "tokens"), {}
    with (scratch / "tokens").open("w+b") as tokens:
        for ids in tokenizer.stream(read_pieces(file, dataset.encoding)):
            tokens.write(ids.data)
            progress.advance(len(ids))
        total = tokens.tell() // 4

        def windows(start: int, count: int) -> Iterator[np.ndarray]:
            for first in range(0, count, step := max(1, _PIECE // context)):
                tokens.seek(4 * (start + first * context))
                run = tokens.read(4 * (min(step, count - first) * context + 1))
                ids = np.frombuffer(run, np.int32)
                yield np.lib.stride_tricks.sliding_window_view(ids, context + 1)[::context]

        splits = {"test": range(total)} if only_test else _splits(total, dataset)
        for split, own in splits.items():
            if len(own) <= context:
                raise CrosstrainError(
                    f"{file}: too short: of its {total:,} tokens the {split} split has "
                    f"{len(own):,}, and one window takes {context + 1:,}; give more text or a "
                    "shorter context, or change `split`"
                )
            whole = (len(own) - 1) // context
            counts[split] = min(whole, getattr(dataset.limit, split) or whole)
            write_array(windows_file(folder, split), windows(own.start, counts[split]))
    return counts


def _splits(total: int, dataset: Dataset) -> dict[str, range]:
    test = total - round(dataset.split.test * total)
    validation = max(0, test - round(dataset.split.validation * total))
    held_out = {"validation": range(validation, test)} if dataset.split.validation else {}
    return {"train": range(validation), **held_out, "test": range(test, total)}
