"""Which of a dataset's fields an experiment uses, and what its graph calls them.

The model's first input is INPUTS, and an objective's label is LABELS. Every other field keeps its
name behind a prefix, so that no user's name can meet one of the graph's own.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.graph.graph import INPUTS, LABELS, Input
from crosstrain.graph.operations import BATCH, DType, describe_shape
from crosstrain.results.records import FieldSpec, Manifest
from crosstrain.study.losses import Loss
from crosstrain.study.schema import ExperimentConfig
from crosstrain.wording import listed

INPUT, LABEL = "input", "label"
"""The fields of a pair, and of every dataset that crosstrain's own readers make."""
_PREFIX = "field/"


def with_roles(manifest: Manifest, config: ExperimentConfig) -> Manifest:
    """Describe a dataset as an experiment sees it."""
    experiment, place = config.experiment, config.place
    names = list(manifest.fields or (INPUT, LABEL))
    targets = [name for each in experiment.traced for name in each.targets or ()]
    for name in (*experiment.input_fields, *targets):
        if name not in names:
            raise CrosstrainError(
                f'{place}: the dataset "{experiment.dataset}" has no field "{name}"; '
                f"{suggest(name, names)}"
            )
    if not manifest.fields:
        if experiment.input_fields and INPUT not in experiment.input_fields:
            raise CrosstrainError(f'{place}.model_inputs: it must include "{INPUT}"')
        return manifest
    # A prediction needs the first input, so a label that the model is given does not come first.
    given = experiment.input_fields or (_only_input(names, targets, place),)
    inputs = sorted(given, key=lambda name: name in (LABEL, f"{LABEL}s"))
    others = [
        n
        for n in names
        if n not in inputs and n.removesuffix("_length") not in names[: names.index(n)]
    ]
    usual = [name for name in (LABEL, f"{LABEL}s") if name in names]
    label = next(iter(usual or (others if len(others) == 1 else targets)), None)
    has_objective = bool(experiment.objective or not experiment.loss)
    if label is None and (has_objective or any(_takes_label(each) for each in experiment.traced)):
        raise CrosstrainError(
            f'{place}: none of the fields {listed(names)} is called "{LABEL}"; rename one, or name '
            "the `targets` of your own loss, which are [] if it takes none"
        )
    roles = {INPUTS: inputs[0]} | ({LABELS: label} if label else {})
    roles |= {_PREFIX + n: n for n in (*inputs, *targets) if n not in roles.values()}
    first = manifest.fields[inputs[0]]
    vocabulary = manifest.vocabulary if first.kind == "tokens" else None
    seen: dict[str, Any] = {"roles": roles, "shape": first.shape, "vocabulary": vocabulary}
    if label and has_objective:
        seen |= _labelled(config, label, manifest.fields[label])
    elif label and (field := manifest.fields[label]).class_counts:
        seen |= {"classes": field.classes, "class_counts": field.class_counts}
    manifest = manifest.model_copy(update=seen)
    if label and has_objective and label_field(manifest) != _as_taken(manifest.fields[label]):
        # The objective gets its label reshaped or cast, and the user's code gets it as it is.
        roles = {INPUTS: inputs[0], _PREFIX + label: label} | roles
        return manifest.model_copy(update={"roles": roles})
    return manifest


def is_label_converted(manifest: Manifest) -> bool:
    return LABELS in manifest.roles and _PREFIX + manifest.roles[LABELS] in manifest.roles


def label_field(manifest: Manifest) -> FieldSpec:
    """Describe the label as the built-in objective takes it."""
    shape, dtype = {
        "classification": ((), "int64"),
        "regression": ((len(manifest.targets),), "float32"),
        "multi_label": ((len(manifest.classes),), "float32"),
    }.get(str(manifest.objective), ((), ""))
    if not dtype and manifest.fields:
        return _as_taken(manifest.fields[manifest.roles[LABELS]])
    area = manifest.shape[:2] if manifest.objective == "segmentation" else manifest.shape
    return FieldSpec(shape=shape, dtype=dtype) if dtype else FieldSpec(shape=area, dtype="int64")


def _as_taken(field: FieldSpec) -> FieldSpec:
    is_whole = np.dtype(field.dtype).kind in "iu"
    return FieldSpec(shape=field.shape, dtype="int64" if is_whole else field.dtype)


def role_of(manifest: Manifest, field: str) -> str:
    roles = manifest.roles or {INPUTS: INPUT, LABELS: LABEL}
    return next(role for role, name in roles.items() if name == field)


def field_of(manifest: Manifest, role: str) -> str:
    return (manifest.roles or {INPUTS: INPUT, LABELS: LABEL}).get(role, role)


def target_roles(manifest: Manifest, loss: Loss) -> tuple[str, ...]:
    if _takes_label(loss):
        return (role_of(manifest, field_of(manifest, LABELS)),)
    return tuple(role_of(manifest, name) for name in loss.targets or ())


def model_input(config: ExperimentConfig, manifest: Manifest) -> Input:
    """Declare the model's first input."""
    source, size = graph_input(manifest, INPUTS), config.experiment.input.size
    if size and manifest.has_images:
        return replace(source, shape=(BATCH, *size, manifest.shape[2]))
    return source


def graph_input(manifest: Manifest, role: str) -> Input:
    """Declare a field, as it is once preprocessed, but for any resizing."""
    if role == INPUTS and manifest.kind != "features":
        dtype: DType = "int" if manifest.vocabulary else "float"
        return Input(role, (BATCH, *manifest.shape), dtype, manifest.kind)
    is_named = manifest.roles and not (role == LABELS and is_label_converted(manifest))
    field = manifest.fields[manifest.roles[role]] if is_named else _own_field(manifest, role)
    kinds: dict[str, DType] = {"f": "float", "b": "bool"}
    dtype = "float" if field.kind == "image" else kinds.get(np.dtype(field.dtype).kind, "int")
    if field.kind == "image" or field.kind == "tokens":
        return Input(role, (BATCH, *field.shape), dtype, field.kind)
    return Input(role, (BATCH, *field.shape), dtype, "features" if role == INPUTS else "target")


def _own_field(manifest: Manifest, role: str) -> FieldSpec:
    if role == LABELS:
        return label_field(manifest)
    return FieldSpec(shape=manifest.shape, dtype="float32" if role == INPUTS else "int64")


def _takes_label(loss: Loss) -> bool:
    return bool(loss.call) and loss.targets is None


def _only_input(names: list[str], targets: list[str], place: str) -> str:
    if INPUT in names or len(names) == 1:
        return INPUT if INPUT in names else names[0]
    left = [n for n in names if n not in (LABEL, f"{LABEL}s", *targets)]
    left = [n for n in left if n.removesuffix("_length") not in names[: names.index(n)]]
    if len(left) != 1 and len(names) != 2:
        raise CrosstrainError(
            f"{place}.model_inputs: say which of the fields {listed(names)} the model takes, as in "
            f"`model_inputs: [{names[0]}]`"
        )
    return (left or names)[0]


def _labelled(config: ExperimentConfig, name: str, field: FieldSpec) -> dict[str, Any]:
    """Give the part of a manifest that one of crosstrain's objectives reads."""
    objective, size = config.objective, math.prod(field.shape)
    numbered = (name,) if size == 1 else tuple(f"{name}{n}" for n in range(size))
    if objective == "classification" and field.class_counts:
        return {"classes": field.classes, "class_counts": field.class_counts}
    if objective == "regression" and len(field.shape) < 2:
        return {"targets": numbered}
    if objective == "multi_label" and len(field.shape) == 1 and len(field.classes) in (1, 2):
        return {"classes": numbered, "labelled_for": objective}
    if objective == "segmentation" and len(field.shape) == 2 and field.classes:
        return {"classes": field.classes, "labelled_for": objective}
    needed = {
        "classification": "one whole number from 0 up",
        "regression": "a number or a vector",
        "multi_label": "a vector of 0s and 1s",
        "segmentation": "a height×width mask of whole numbers",
    }[objective]
    raise CrosstrainError(
        f'{config.place}: {objective} needs {needed} for each example, and "{name}" holds '
        f"{field.dtype} of the shape {describe_shape(field.shape) or '()'}; set `objective`, or "
        "give a `loss` of your own"
    )
