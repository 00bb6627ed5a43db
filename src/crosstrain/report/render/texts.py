"""Text for the page: a language model's sample, and the texts that a classifier got most wrong."""

from contextlib import suppress
from dataclasses import dataclass

from crosstrain.data.prepared import open_split
from crosstrain.data.tokenizing import Tokenizer, find_tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.report.analysis.groups import Group
from crosstrain.report.runs import Run

MAX_TEXTS = 6


@dataclass(frozen=True)
class MistakenText:
    text: str
    label: str
    predicted: str
    confidence: float


def sample_of(group: Group) -> tuple[str, str] | None:
    """Return the prompt and the continuation of the group's first seed."""
    for run in group.finished[:1]:
        if run.evaluation and (sample := run.evaluation.sample) and (own := _tokenizer(run)):
            return own.decode_both(sample.prompt, sample.continuation)
    return None


def mistaken_texts(group: Group) -> list[MistakenText]:
    """They are read from the prepared dataset, so a report without that has none."""
    run = group.finished[0]
    if not (run.evaluation and run.data.exists() and (tokenizer := _tokenizer(run))):
        return []
    rows, classes = open_split(run.data, "test").inputs, run.evaluation.classes
    return [
        MistakenText(
            tokenizer.decode([token for token in rows[each.index].tolist() if token != PADDING]),
            classes[each.label],
            classes[each.predicted],
            each.confidence,
        )
        for each in run.evaluation.mistakes[:MAX_TEXTS]
    ]


def _tokenizer(run: Run) -> Tokenizer | None:
    if vocabulary := run.record.dataset.vocabulary:
        with suppress(CrosstrainError):
            return find_tokenizer(vocabulary, run.record.config.dataset, run.data)
    return None
