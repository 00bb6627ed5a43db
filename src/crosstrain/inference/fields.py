"""Read new examples for a model of named fields: from arrays, or from a dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from crosstrain.data.fields.spool import Example, Spool
from crosstrain.data.fields.storing import Store
from crosstrain.data.prepared import MANIFEST, numbered_file
from crosstrain.data.sources.naming import some_of
from crosstrain.data.sources.npz import array_names, map_arrays, map_npy
from crosstrain.data.writing import drafting
from crosstrain.errors import CrosstrainError, naming
from crosstrain.inference.trained import TrainedModel
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Limit

ARRAYS = (".npy", ".npz")


def prepare_arrays(model: TrainedModel, path: Path, folder: Path, like: Manifest) -> None:
    """Write a test split of the fields that `like` gives roles, padded as in training."""
    if not path.is_file():
        raise CrosstrainError(f"{path}: no such file")
    with drafting(folder) as (draft, scratch):
        arrays = _arrays(model, path, like, scratch)
        pad = {name: x for name, x in model.config.dataset.pad.items() if name in arrays}
        dataset = model.config.dataset.model_copy(update={"pad": pad, "limit": Limit()})
        spool = Spool(scratch, pad, dataset.ignore)
        passes = {"test": [spool.write(str(path), enumerate(_examples(model, arrays, like)))]}
        kinds = {name: each.kind for name, each in like.fields.items() if each.kind != "array"}
        with naming(path):
            store = Store(dataset, spool, passes, like, kinds=kinds, padded=["test"])
            store.write(draft).write(draft / MANIFEST)


def _arrays(model: TrainedModel, path: Path, like: Manifest, scratch: Path) -> Example:
    wanted = list(dict.fromkeys(like.roles.values()))
    # A padded field gives its own length.
    lengths = {f"{name}_length": name for name in model.config.dataset.pad}
    needed = list(dict.fromkeys(lengths.get(name, name) for name in wanted))
    is_packed = path.suffix.lower() == ".npz"
    held = array_names(path) if is_packed else ["one array"]
    if len(needed) == len(held) == 1 and held[0] not in like.fields:
        only = map_arrays(path, held, scratch)[held[0]] if is_packed else map_npy(path, str(path))
        arrays = {needed[0]: only.values}
    elif missing := [name for name in needed if name not in held]:
        raise CrosstrainError(
            f"{path}: lacks {some_of(missing, 20)}, and holds {some_of(held, 20) or 'nothing'}; "
            f"give an .npz with an array for each of the fields {some_of(needed, 20)}"
        )
    else:
        taken = [name for name in held if name in (*needed, *wanted)]
        arrays = {name: each.values for name, each in map_arrays(path, taken, scratch).items()}
    for name, values in arrays.items():
        is_text = like.fields[name].kind == "tokens" and like.vocabulary
        if values.dtype.kind not in ("biufU" if is_text else "biuf"):
            raise CrosstrainError(f'{path}: the field "{name}" holds {values.dtype}, not numbers')
    is_single = all(x.ndim == len(like.fields[n].shape) for n, x in arrays.items())
    if is_single and all(x.dtype.kind != "U" for x in arrays.values()):
        return {name: values[None] for name, values in arrays.items()}
    counts = {name: len(values) if values.ndim else 0 for name, values in arrays.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f'{count:,} of "{name}"' for name, count in counts.items())
        raise CrosstrainError(f"{path}: has {found}; give each field a row for each example")
    return arrays


def _examples(model: TrainedModel, arrays: Example, like: Manifest) -> Iterator[Example]:
    def reader(name: str) -> Callable[[np.ndarray], np.ndarray]:
        if arrays[name].dtype.kind != "U":
            return np.asarray
        return lambda text: model.tokenizer.row(str(text), like.fields[name].shape[0])

    readers = {name: reader(name) for name in arrays}
    for row in zip(*arrays.values(), strict=True):
        yield {name: read(x) for (name, read), x in zip(readers.items(), row, strict=True)}


def arrange_as_trained(folder: Path, like: Manifest) -> None:
    """Give a test split the trained model's list of fields, on which their roles depend.

    Plain arrays become the images, masks and tokens that they stand for. A field that the examples
    lack is never read, and gets zeros.
    """
    manifest, fields = Manifest.read(folder / MANIFEST), {}
    numbers = {name: number for number, name in enumerate(manifest.fields)}
    for number, (name, trained) in reversed(list(enumerate(like.fields.items()))):
        file = numbered_file(folder, "test", number)
        if found := manifest.fields.get(name):
            numbered_file(folder, "test", numbers[name]).replace(file)
        else:
            shape = (manifest.count("test"), *trained.shape)
            np.lib.format.open_memmap(file, "w+", trained.dtype, shape)
            found = trained.model_copy(update={"class_counts": {}})
        if trained.kind == "image" and found.dtype != "uint8":
            raise CrosstrainError(f'the field "{name}" is an image; give pixels from 0 to 255')
        fields[name] = found.model_copy(update={"kind": trained.kind})
    update = {
        "fields": {name: fields[name] for name in like.fields},
        "vocabulary": manifest.vocabulary or like.vocabulary,
    }
    manifest.model_copy(update=update).write(folder / MANIFEST)
