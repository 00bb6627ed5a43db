"""Deal a source's examples into splits, and cut each to its limit. Order is always kept."""

from dataclasses import replace

import numpy as np

from crosstrain.data.sources.naming import SPLITS, in_class_order, some_of
from crosstrain.data.sources.source import TEST, TRAIN, UNUSED, VALIDATION, Source
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Limit, Split


def without(source: Source, broken: list[int]) -> Source:
    """Leave broken examples out, and with them any class that has no other."""
    source.splits[broken] = UNUSED
    names = [source.rows.name(index) for index in broken]
    warnings = (*source.warnings, f"broken images skipped: {len(broken):,} ({some_of(names, 3)})")
    counts = np.sum([source.class_counts(split) for split in range(len(SPLITS))], axis=0)
    emptied = {source.classes[label] for label in source.labels[broken] if not counts[label]}
    if not emptied:
        return replace(source, warnings=warnings)
    left_out = f"empty classes, with only broken images, were left out: {some_of(sorted(emptied))}"
    classes = in_class_order(set(source.classes) - emptied)
    return replace(source.with_classes(classes), warnings=(*warnings, left_out))


def as_test_split(source: Source, classes: tuple[str, ...]) -> Source:
    """Keep the test split, or the only one, numbered by the classes of a trained model."""
    found = [split for split in range(len(SPLITS)) if split in source.splits]
    if TEST not in found and len(found) != 1:
        raise CrosstrainError("the source has no test split")
    scored = source.splits == (TEST if TEST in found else found[0])
    source.splits[:] = UNUSED
    source.splits[scored] = TEST
    known = set(classes)
    counts = zip(source.classes, source.class_counts(TEST), strict=True)
    if unknown := [name for name, count in counts if count and name not in known]:
        raise CrosstrainError(
            f"the model was not trained on {some_of(unknown)}; its classes are "
            f"{some_of(classes, 20)}"
        )
    return source.with_classes(classes)


def fill_missing_splits(source: Source, split: Split) -> None:
    total = int(source.class_counts(TRAIN).sum())
    if not total:
        raise CrosstrainError("the source has no training examples")
    shares = {TEST: split.test, VALIDATION: split.validation}
    lacking = {each: share for each, share in shares.items() if each not in source.splits}
    if sum(lacking.values()) >= 1:
        raise CrosstrainError("split: validation and test together leave nothing to train on")
    if lacking.get(TEST) == 0:
        raise CrosstrainError(
            "split.test is 0 and the source has no test split; nothing is scored on training data"
        )
    # The test split goes first, so that it stays the same whatever share validation takes.
    for target, share in lacking.items():
        if not share:
            continue
        counts = source.class_counts(TRAIN)
        quotas = _apportion(max(1, round(share * total)), counts, np.maximum(counts - 1, 0))
        if not quotas.any():
            raise CrosstrainError(
                f"too few examples for a {SPLITS[target]} split: each class needs one to train on"
            )
        _move(source, TRAIN, target, quotas, np.random.default_rng([split.seed, target]))


def apply_limit(source: Source, limit: Limit) -> None:
    for split, name in enumerate(SPLITS):
        counts, most = source.class_counts(split), getattr(limit, name)
        if most is not None and most < counts.sum():
            # A rare class keeps one example wherever the limit has room for that.
            floor = np.minimum(counts, int(most >= np.count_nonzero(counts)))
            kept = floor + _apportion(most - int(floor.sum()), counts - floor, counts - floor)
            _move(source, split, UNUSED, counts - kept, np.random.default_rng(split))


def _apportion(total: int, counts: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Share `total` out in proportion to `counts`, by largest remainder, within `most`."""
    exact = counts * (total / counts.sum())
    quotas: np.ndarray = np.minimum(exact.astype(np.int64), most)
    while (left := total - int(quotas.sum())) and (quotas < most).any():
        order = np.argsort(quotas - exact, kind="stable")
        quotas[order[(quotas < most)[order]][:left]] += 1
    return quotas


def _move(
    source: Source, origin: int, target: int, quotas: np.ndarray, rng: np.random.Generator
) -> None:
    """Move a uniform sample of `quotas[c]` examples of each class c to another split."""
    counts = source.class_counts(origin)
    starts = np.cumsum(counts) - counts
    # One flag an example, class after class.
    chosen = np.zeros(counts.sum(), bool)
    for start, count, quota in zip(starts, counts, quotas, strict=True):
        chosen[start : start + quota] = True
        rng.shuffle(chosen[start : start + count])
    for indices in source.indices(origin):
        by_class = indices[np.argsort(source.labels[indices], kind="stable")]
        labels = source.labels[by_class]
        rank = np.arange(len(labels)) - np.searchsorted(labels, labels)
        source.splits[by_class[chosen[starts[labels] + rank]]] = target
        starts += np.bincount(labels, minlength=len(starts))
