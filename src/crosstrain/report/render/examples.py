"""Examples for the page: a language model's sample, and what a classifier got most wrong."""

import base64
import io
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crosstrain.data.prepared import open_split
from crosstrain.data.tokenizing import Tokenizer, find_tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.report.analysis.groups import Group
from crosstrain.report.runs import Run
from crosstrain.results.layout import damaged
from crosstrain.results.records import Mistake

MAX_PICTURES, MAX_TEXTS = 16, 6


def sample_of(group: Group) -> tuple[str, str] | None:
    """Return the prompt and the continuation of the group's first seed."""
    for run in group.finished[:1]:
        if run.evaluation and (sample := run.evaluation.sample) and (own := _tokenizer(run)):
            return own.decode_both(sample.prompt, sample.continuation)
    return None


def mistaken_texts(run: Run) -> list[tuple[str, Mistake]]:
    """Read the worst mistakes from the prepared dataset, so a report without that has none."""
    if not (run.evaluation and run.data.exists() and (tokenizer := _tokenizer(run))):
        return []
    rows = open_split(run.data, "test").inputs
    return [
        (tokenizer.decode([token for token in rows[each.index].tolist() if token != PADDING]), each)
        for each in run.evaluation.mistakes[:MAX_TEXTS]
    ]


def mistaken_pictures(run: Run) -> list[tuple[str, Mistake]]:
    """Give each of the worst mistakes a data URL. Feature vectors have none."""
    if not (run.evaluation and run.files.mistakes.exists()):
        return []
    try:
        images = np.load(run.files.mistakes, allow_pickle=False)
        addresses = [_address(image) for image in images[:MAX_PICTURES]]
    except (ValueError, EOFError, TypeError, IndexError):
        raise damaged(run.files.mistakes) from None
    return list(zip(addresses, run.evaluation.mistakes, strict=False))


def _address(pixels: NDArray[np.uint8]) -> str:
    png = io.BytesIO()
    Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _tokenizer(run: Run) -> Tokenizer | None:
    if vocabulary := run.record.dataset.vocabulary:
        with suppress(CrosstrainError):
            return find_tokenizer(vocabulary, run.record.config.dataset, run.data)
    return None
