"""Examples for the page: a language model's sample, a classifier's worst mistakes, or masks."""

import base64
import io
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crosstrain.data.mask_pictures import UNLABELLED, class_colours, mask_classes, spread
from crosstrain.data.prepared import open_split
from crosstrain.data.tokenizing import Tokenizer, find_tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.report.analysis.groups import Group
from crosstrain.report.measures import capitalised
from crosstrain.report.render.table import Column, Row, Table
from crosstrain.report.runs import Run
from crosstrain.results.layout import damaged
from crosstrain.results.records import Mistake

MAX_PICTURES, MAX_TEXTS, MAX_LEGEND = 16, 6, 40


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
    rows = open_split(run.data, "test", run.record.dataset).inputs
    return [
        (tokenizer.decode([token for token in rows[each.index].tolist() if token != PADDING]), each)
        for each in run.evaluation.mistakes[:MAX_TEXTS]
    ]


def mistaken_pictures(run: Run) -> list[tuple[str, Mistake]]:
    """Give each of the worst mistakes a data URL. Feature vectors have none."""
    mistakes = run.evaluation.mistakes[:MAX_PICTURES] if run.evaluation else ()
    return list(zip(_addresses(run), mistakes, strict=False))


def masks(run: Run) -> list[tuple[int, list[str]]]:
    """Give a few test examples' indices, each with its image, true mask and predicted mask."""
    manifest = run.record.dataset
    addresses = _addresses(run) if mask_classes(manifest) else []
    indices = spread(manifest.count("test"), len(addresses) // 3)
    return [(index, addresses[3 * n : 3 * n + 3]) for n, index in enumerate(indices)]


def mask_legend(run: Run) -> list[tuple[str, tuple[int, ...]]]:
    classes = mask_classes(run.record.dataset)
    legend = list(zip(classes, class_colours(len(classes)), strict=True))[:MAX_LEGEND]
    return legend if run.record.dataset.ignore is None else [*legend, ("left out", UNLABELLED)]


def breakdowns(run: Run) -> list[Table]:
    """Give each class's scores, where there is no confusion matrix to show them."""
    tables = []
    if run.evaluation and run.record.dataset.labelled_for:
        for _, (titles, *rows), alignment in run.evaluation.breakdowns():
            sides = zip(titles, alignment, strict=True)
            columns = (Column(title, capitalised(title), to == ">", False) for title, to in sides)
            cells: list[Row] = [dict(zip(titles, row, strict=True)) for row in rows]
            tables.append(Table("classes", tuple(columns), tuple(cells)))
    return tables


def _addresses(run: Run) -> list[str]:
    if not run.files.mistakes.exists():
        return []
    try:
        images = np.load(run.files.mistakes, allow_pickle=False)
        return list(map(_address, images.reshape(-1, *images.shape[-3:])))
    except (ValueError, EOFError, TypeError, IndexError):
        raise damaged(run.files.mistakes) from None


def _address(pixels: NDArray[np.uint8]) -> str:
    png = io.BytesIO()
    Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _tokenizer(run: Run) -> Tokenizer | None:
    if vocabulary := run.record.dataset.vocabulary:
        with suppress(CrosstrainError):
            return find_tokenizer(vocabulary, run.record.config.dataset, run.data)
    return None
