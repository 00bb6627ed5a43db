"""Write a first study that suits a dataset."""

import math
import os
import re
from pathlib import Path
from typing import Any

from crosstrain.data.sources.ambiguities import as_yaml
from crosstrain.data.survey import VALIDATION_SHARE, Survey
from crosstrain.study.datasets import SOURCES

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SMALL_SIDE, _PHOTO_SIDE = 48, 96
_STEPS = 1000
_MOST_EPOCHS = {"features": 50, "pairs": 5}
_PATHS = (*SOURCES, "masks")
_HEAD = "dense: {units: classes}"
_FROZEN = {"freeze": ["backbone"], "cache_features": True, "keep_checkpoints": 1}


def starter_study(found: Survey, folder: Path) -> str:
    """Write a study whose paths are relative to `folder`, where it is to be run."""
    dataset = {k: _moved(v, folder) if k in _PATHS else v for k, v in found.options.items()}
    about, options, layers, settings = _recipe(found)
    options |= {"split": {"validation": found.validation}} if found.validation else {}
    size = 12 if found.kind == "running text" else 16 if found.examples < 2000 else 64
    epochs = min(_MOST_EPOCHS.get(found.kind, 20), -(-_STEPS * size // max(1, found.examples)))
    experiment: dict[str, Any] = {"dataset": "mine", "model": "net"}
    experiment |= {} if found.objective == "classification" else {"objective": found.objective}
    layers += _rescaling(*found.targets)
    experiment |= settings | {"batch_size": size, "epochs": epochs}
    return "\n".join(
        [
            f"# {about}",
            "# Run: crosstrain run study.yaml",
            "name: first",
            "frameworks: [tensorflow, paddle] # torch and jax may join them",
            "seeds: [0, 1, 2]",
            "timing: {precision: 0.05}",
            "\ndatasets:\n  mine:",
            *(f"    # {remark}" for remark in found.remarks),
            *(f"    {key}: {as_yaml(value)}" for key, value in (dataset | options).items()),
            "\nmodels:\n  net:\n    layers:",
            *(f"      - {layer}" for layer in layers),
            "\nexperiments:\n  baseline:",
            *(f"    {key}: {as_yaml(value)}" for key, value in experiment.items()),
            "",
        ]
    )


def with_validation(study: str) -> str:
    """Give each dataset of a bundled study a validation split, and keep the study's comments."""
    share = f"validation: {VALIDATION_SHARE}"

    def extended(dataset: re.Match[str]) -> str:
        first, _, rest = dataset[0].partition("\n")
        if "split: {" in dataset[0]:
            return dataset[0].replace("split: {", f"split: {{{share}, ")
        if rest:
            return f"{dataset[0]}    split: {{{share}}}\n"
        return first.replace("}", f", split: {{{share}}}}}", 1) + "\n"

    section = re.search(r"(?m)^datasets:\n(?:  .*\n)+", study)
    assert section
    return study.replace(section[0], re.sub(r"(?m)^  \w.*\n(?:    .*\n)*", extended, section[0]))


def _moved(path: str | dict[str, str], folder: Path) -> Any:
    if isinstance(path, dict):
        return {split: _moved(each, folder) for split, each in path.items()}
    return path if Path(path).is_absolute() else os.path.relpath(path, folder.resolve())


def _rescaling(mean: float, deviation: float) -> list[str]:
    """A fresh network's outputs are near 1, and would take very long to reach a price."""
    if not deviation or (abs(mean) < 2 and 0.3 < deviation < 3):
        return []
    digits = 1 - math.floor(math.log10(deviation))
    scale, offset = (f"{round(each, digits):.12g}" for each in (deviation, mean))
    return [f"rescale: {{scale: {scale}, offset: {offset}}} # the targets' deviation and mean"]


def _recipe(found: Survey) -> tuple[str, dict[str, Any], list[str], dict[str, Any]]:
    """Return a description, the dataset's further options, the layers and the experiment's keys."""
    adam = {"optimizer": {"name": "adam", "lr": 0.003}}
    if found.kind == "running text":
        args = "{vocabulary: classes, context: 64, width: 128, heads: 4, depth: 4}"
        schedule = {"name": "cosine", "floor": 0.1, "warmup": 100}
        adamw = {"name": "adamw", "lr": 0.001, "weight_decay": 0.1, "clip_norm": 1}
        layers = [f"torch: {{call: gpt.py:GPT, args: {args}}}"]
        optimizer = {"optimizer": adamw | {"schedule": schedule}}
        return "A small GPT that learns this text's characters.", {}, layers, optimizer
    if found.kind in ("texts", "pairs"):
        layers = [f"huggingface: {{model: {_ENCODER}}}", "token_mean", _HEAD]
        options = {"tokenizer": _ENCODER, "max_tokens": 64}
        if found.kind == "pairs":
            # A frozen encoder's features do not say how two texts relate.
            tuned = {"optimizer": {"name": "adamw", "lr": 0.0001}, "keep_checkpoints": 1}
            about = "A pretrained sentence encoder, fine-tuned to read two texts at once."
            return about, options | {"max_tokens": 128}, layers, tuned
        return "A new last layer on a pretrained sentence encoder.", options, layers, _FROZEN | adam
    if found.kind == "features":
        layers = ["dense: {units: 64}", "relu", _HEAD]
        if "npz" not in found.options:
            return "A small dense network.", {}, layers, adam
        about = "A small dense network, which scales the features first."
        return about, {}, ["batch_norm", *layers], adam
    areas = {shape[:2] for shape in found.shapes}
    block = ["conv: {filters: 32, kernel: 3, padding: same}", "relu"]
    scaled = {"input": {"mean": 0.5, "std": 0.5}}
    if found.kind == "masks":
        layers = [*block * 3, "conv: {filters: classes, kernel: 1}"]
        is_small = len(areas) == 1 and max(min(areas)) <= _PHOTO_SIDE
        options = {} if is_small else {"size": _PHOTO_SIDE}
        return "A few convolutions that give each pixel a class.", options, layers, scaled | adam
    if len(areas) == 1 and (max(min(areas)) <= _SMALL_SIDE or min(found.shapes)[2] not in (1, 3)):
        pool = "max_pool: {size: 2, padding: same}"
        layers = [*block, pool, *block, pool, "flatten", _HEAD]
        return "A small convolutional network, trained from scratch.", {}, layers, scaled | adam
    layers = ["resnet18: {pretrained: true}", "global_avg_pool", _HEAD]
    options = {"size": _PHOTO_SIDE, "fit": "crop", "channels": 3}
    return "A new last layer on a pretrained ResNet-18.", options, layers, _FROZEN | adam
