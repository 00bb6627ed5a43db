"""What the passes did not reach, or the map does not hold. None of it may pass for the same."""

from collections.abc import Sequence

from crosstrain.diff.causes.tensors import unmatched_differences
from crosstrain.diff.findings import Draft
from crosstrain.diff.matching.map_file import Ignored
from crosstrain.diff.matching.uses import Uses
from crosstrain.diff.matching.weight_map import WeightMap
from crosstrain.diff.tracing.tape import Tape
from crosstrain.wording import listed

BothTapes = tuple[Sequence[Tape], Sequence[Tape]]


def used_tensors(tapes: Sequence[Tape]) -> set[str]:
    operands = (each for tape in tapes for step in tape.steps for each in step.weights)
    return {name for each in operands for name in each.tensors}


def one_way_branches(tapes: Sequence[Tape]) -> list[str]:
    ways: dict[str, set[bool]] = {}
    for line, taken in (each for tape in tapes for each in tape.branches.items()):
        ways.setdefault(line, set()).update(taken)
    return [line for line, taken in ways.items() if len(taken) < 2]


def check_branches(draft: Draft, tapes: BothTapes, is_compiled: bool) -> None:
    for label, own in zip("AB", tapes, strict=True):
        for line in one_way_branches(own):
            draft.leave_out(f"the other way of {label}'s branch at {line}, which no input took")
    evaluation, training = tapes[1][:2]
    if is_compiled and evaluation.is_random:
        draft.leave_out("the compiled model, since it draws random numbers in evaluation too")
    elif is_compiled and training.is_random:
        draft.notes.append(
            "compiled, it ran in evaluation only, since training draws random numbers"
        )


def check_tensors(
    draft: Draft, weights: WeightMap, tapes: BothTapes, ignored: Ignored
) -> list[list[str]]:
    """Return the tensors of A and of B that have no counterpart."""
    theirs = [name for name, readers in weights.readers.items() if not readers]
    ours = [name for name in weights.b.weights if not weights.is_matched(name)]
    unmatched, faults = [], []
    sides = ("A", theirs, weights.pairing.a, ignored.a), ("B", ours, weights.pairing.b, ignored.b)
    for (label, names, uses, left_out), used in zip(sides, map(used_tensors, tapes), strict=True):
        counted = [n for n in uses.numbering.weights if n not in left_out and _counts(uses, n)]
        unmatched.append([name for name in names if name not in left_out])
        faults.append([name for name in unmatched[-1] if name in used and name in counted])
        if idle := [name for name in counted if name not in used]:
            draft.leave_out(f"{label}'s {_listed(idle)}, which no pass used")
        if fixed := [name for name in unmatched[-1] if name not in counted]:
            draft.notes.append(f"{label}'s {_listed(fixed)}: frozen and unmatched, so a constant")
        if left_out:
            draft.notes.append(f"{label}'s {_listed(left_out)}: ignored, as the map asks")
    explained = [each for each in draft.differences if each.explains_tensors]
    paths = {each.path_a for each in explained}, {each.path_b for each in explained}
    draft.add(unmatched_differences(weights, faults, paths))
    return unmatched


def _counts(uses: Uses, name: str) -> bool:
    """A frozen table that the other side computes is compared by its effect, as a constant is."""
    weight, use = uses.numbering.weights[name], uses.of_tensor(name)
    return weight.trainable or (use.role == "matrix" if use else len(weight.shape) > 1)


def _listed(names: Sequence[str]) -> str:
    return listed(f"`{name}`" for name in names)
