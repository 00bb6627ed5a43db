"""Say how the settings of two steps of one kind differ."""

import math
from collections.abc import Iterator

from crosstrain.diff.findings import contrast, dimensions, number
from crosstrain.diff.tracing.tape import Step, Tape, Window

# These decide what is stored, or the gradient, and never a step's output.
_UNSEEN = ("momentum", "slope", "padding_idx")
_SUBJECTS = {"function": "the activation"}


def differ(a: object, b: object) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return not math.isclose(a, b, rel_tol=1e-6)
    return a != b


def setting_causes(
    theirs: Tape, a: Step, ours: Tape, b: Step, was_resized: bool = False
) -> list[str]:
    """`was_resized` says that B's output had another size, before A's replaced it."""
    if a.kind == "dropout":
        return list(_dropout(a, b))
    sizes_differ = was_resized or theirs.values[a.outputs[0]].size != ours.values[b.outputs[0]].size
    causes = [
        contrast(_SUBJECTS.get(name, name), value, b.settings[name])
        for name, value in a.settings.items()
        if name not in _UNSEEN and differ(value, b.settings.get(name, value))
    ]
    if a.settings.get("the norm") != b.settings.get("the norm"):
        return causes[:1]
    if "those stored" in (
        a.settings.get(key := "the source of the statistics"),
        b.settings.get(key),
    ):
        hint = " (see `use_global_stats` in Paddle, `trainable` in Keras and `eval()` in PyTorch)"
        causes = [each + hint if each.startswith(key) else each for each in causes]
    if a.window and b.window:
        causes += _window(a, b, sizes_differ)
    if a.kind == "norm":
        roles = [{each.role for each in step.weights} for step in (a, b)]
        for role in sorted((roles[0] ^ roles[1]) & {"scale", "shift"}):
            causes.append(f"only {'A' if role in roles[0] else 'B'}'s norm has a {role}")
    if a.matrix and b.matrix and (shapes := _matrix_shapes(a, b)):
        causes.append(shapes)
    if not causes and a.kind == "softmax":
        causes.append("the softmax is over other axes")
    if not causes and sizes_differ and a.kind in ("resize", "pad", "pool"):
        shapes_of = (
            dimensions(t.values[e.outputs[0]].shape[1:]) for t, e in ((theirs, a), (ours, b))
        )
        causes.append(contrast("the output's shape", *shapes_of))
    return causes


def _matrix_shapes(a: Step, b: Step) -> str:
    """Only for matrices that are not paired, since a fused one differs from its parts."""
    assert a.matrix and a.matrix.axes and b.matrix and b.matrix.axes
    theirs, ours = (
        [math.prod(m.shape[n] for n in axes) for axes in m.axes or ()] for m in (a.matrix, b.matrix)
    )
    if theirs[1] != ours[1] and theirs[2] == ours[2]:
        return contrast("the number of inputs to each unit", theirs[1], ours[1])
    return ""


def _window(a: Step, b: Step, sizes_differ: bool) -> Iterator[str]:
    theirs, ours = a.window, b.window
    assert theirs and ours
    for name, subject in (
        ("size", "the kernel's size"),
        ("stride", "the stride"),
        ("dilation", "the dilation"),
    ):
        if (x := getattr(theirs, name)) != (y := getattr(ours, name)):
            yield contrast(subject, _per_axis(x), _per_axis(y))
    # Under a stride, padding at the end may never be read.
    read = [[pair if sizes_differ else pair[0] for pair in each.padding] for each in (theirs, ours)]
    if read[0] != read[1] and not (theirs.is_same and ours.is_same):
        yield contrast("the padding", _padding(theirs), _padding(ours))
    elif theirs.fill != ours.fill and any(map(any, theirs.padding + ours.padding)):
        zeros, other = "AB" if theirs.fill == "zeros" else "BA"
        if {theirs.fill, ours.fill} != {"zeros", "nothing"}:
            yield contrast("the padding's fill", theirs.fill, ours.fill)
        elif a.settings["the pooling"] == "the maximum":
            yield f"{zeros} pads with zeros, which win the max-pool, and {other} does not"
        else:
            yield (
                f"the padding is counted in the average in {zeros} and not in {other} "
                "(`count_include_pad`, or `exclusive` in Paddle)"
            )


def _per_axis(sizes: tuple[int, ...]) -> str:
    return dimensions(sizes[:1] if len(set(sizes)) == 1 else sizes)


def _padding(window: Window) -> str:
    sides = [
        f"{a} on each side" if a == b else f"{a} before and {b} after" for a, b in window.padding
    ]
    text = " by ".join(dict.fromkeys(sides))
    return f'"same" ({text})' if window.is_same else text


def _dropout(a: Step, b: Step) -> Iterator[str]:
    theirs, ours = a.settings, b.settings
    rates = float(theirs["rate"]), float(ours["rate"])
    if differ(*rates):
        is_swapped = not differ(rates[0], 1 - rates[1])
        yield contrast("the dropout rate", *rates) + (
            ": one is the keep rate" if is_swapped else ""
        )
    elif theirs["active"] != ours["active"]:
        yield f"dropout is on in {'A and off in B' if theirs['active'] else 'B and off in A'}"
    elif theirs["active"] and theirs["draws"] != ours["draws"]:
        yield (
            contrast("the size of the dropout mask", theirs["draws"], ours["draws"])
            + ": one drops whole channels or rows"
        )
    scaling = dropout_scaling("A", a) or dropout_scaling("B", b)
    if scaling and differ(theirs.get("mean", 1.0), ours.get("mean", 1.0)):
        yield scaling


def dropout_scaling(label: str, step: Step) -> str:
    if math.isclose(mean := float(step.settings.get("mean", 1)), 1, rel_tol=1e-5):
        return ""
    if step.settings.get("mode") == "downscale_in_infer":
        return f"{label}'s dropout is `downscale_in_infer`, and does not scale up in training"
    return f"{label}'s dropout scales its values by {number(mean)} on average"
