"""The expressions with which train.py reads the prepared arrays and makes a batch of them."""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from crosstrain.data.prepared import field_file, numbered_file
from crosstrain.data.roles import field_of, graph_input, is_label_converted, label_field
from crosstrain.graph.graph import INPUTS, LABELS, PADDING
from crosstrain.importers.input_spec import MASK
from crosstrain.port.recipe.recipe import Recipe
from crosstrain.port.summary import Argument
from crosstrain.training.transforms import Preprocessing

_INPUT_NAMES = {"image": "images", "tokens": "tokens", "features": "features"}
# The templates add these to a batch.
_RESERVED = (LABELS, MASK, "labelled", "weights", "partners", "partner_weights", "share")
_DTYPES = {"float": "float32", "int": "int64", "bool": "bool_"}


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def transposed(axes: Sequence[int] | None) -> bool:
    return axes is not None and list(axes) != sorted(axes)


class Fields:
    """`examples` holds rows as they are stored, and `batch` as the model and the loss take them."""

    def __init__(self, recipe: Recipe) -> None:
        run, summary = recipe.run, recipe.summary
        self._recipe, self._manifest = recipe, run.manifest
        self.preprocessing = Preprocessing.of(run.config, run.graph.normalisation)
        self.inputs, self.draws = _INPUT_NAMES[run.manifest.kind], run.manifest.draws
        self.has_windows = run.manifest.objective == "language_model"
        self._names = {INPUTS: self.inputs}
        self.batch: dict[str, str] = {}
        """The expression for each array of a batch."""
        self._labels = self._objective_labels()
        self.arguments = [self._take(each) for each in summary.arguments]
        self.targets = [self._take(each) for each in summary.loss_arguments or ()]
        self.batch |= self._labels

    @property
    def stored(self) -> dict[str, str]:
        """The expression that opens each array of a split."""
        return {name: self._opened(role) for role, name in self._names.items()}

    @property
    def moved(self) -> dict[str, bool]:
        """The arrays that augmentation moves, and whether each is a mask."""
        manifest, found = self._manifest, {}
        for role, name in (
            self._names.items() if self._recipe.experiment.augment.moves_pixels else ()
        ):
            if not manifest.roles:
                is_image, is_mask = role == INPUTS, manifest.objective == "segmentation"
            else:
                field = manifest.fields[manifest.roles[role]]
                is_image = field.kind == "image" and field.shape[:2] == manifest.shape[:2]
                is_mask = field.kind == "mask"
            if is_image or is_mask:
                found[name] = not is_image
        return found

    @property
    def unlabelled(self) -> int:
        return self._manifest.ignore or 0

    @property
    def is_scaled(self) -> bool:
        return not self.preprocessing.as_stored and np.dtype(self._manifest.dtype).kind in "uf"

    @property
    def constants(self) -> dict[str, str]:
        found = {}
        for name, values, neutral in (
            ("MEAN", self.preprocessing.mean, 0),
            ("STD", self.preprocessing.std, 1),
        ):
            if self.is_scaled and set(values) != {neutral}:
                is_one = len(set(values)) == 1
                found[name] = repr(values[0]) if is_one else f"np.float32({list(values)})"
        return found

    @property
    def resizers(self) -> set[str]:
        """The resizing functions that the script needs."""
        options, found = self.preprocessing.options, set[str]()
        if self.is_scaled and options.size:
            found.add(options.resize)
        if self._recipe.experiment.augment.resized_crop:
            found |= {"nearest" if is_mask else "bilinear" for is_mask in self.moved.values()}
        return found

    @property
    def steps(self) -> list[str]:
        """The values that the inputs' variable takes in turn."""
        name, options, dtype = self.inputs, self.preprocessing.options, self._manifest.dtype
        if not self.is_scaled:
            return [self._cast(INPUTS)]
        first = f"examples[{name!r}]" + ("" if dtype == "float32" else ".astype(np.float32)")
        steps = [f"{first} / 255" if dtype == "uint8" else first]
        centred = f"{name} - MEAN"
        if "STD" in self.constants:
            steps.append(f"({centred}) / STD" if "MEAN" in self.constants else f"{name} / STD")
        elif "MEAN" in self.constants:
            steps.append(centred)
        if self.preprocessing.channels:
            steps.append(f"{name}[..., {list(self.preprocessing.channels)}]")
        if options.size:
            (height, width), resize = options.size, options.resize
            steps.append(f"{resize}({resize}({name}, {width}, axis=2), {height}, axis=1)")
        return steps

    def _objective_labels(self) -> dict[str, str]:
        recipe = self._recipe
        if not recipe.objective:
            return {}
        labels = self._cast(LABELS)
        if recipe.ignore is None:
            return {LABELS: labels}
        labelled = f"examples[{LABELS!r}] != IGNORE"
        return {
            LABELS: f"np.where({labelled}, {labels}, 0)",
            "labelled": f"({labelled}).astype(np.float32)",
        }

    def _take(self, argument: Argument) -> str:
        """Add an argument to the batch, and return the expression that reads it."""
        role, vocabulary = argument.role or INPUTS, self._manifest.vocabulary
        if role == MASK:
            name, value = MASK, f"({self.inputs} != {PADDING}).astype(np.int64)"
        else:
            name, value = self._name(role), self.inputs if role == INPUTS else self._cast(role)
            is_padded = role != INPUTS or (vocabulary and vocabulary.padding is not None)
            if graph_input(self._manifest, role).kind == "tokens" and is_padded:
                padding = (vocabulary.padding if vocabulary else None) or 0
                value = f"np.where({value} == {PADDING}, {padding}, {value})"
        if transposed(argument.axes):
            value += f".transpose{argument.axes}.copy()"
        others = {key for key, each in (self.batch | self._labels).items() if each != value}
        self.batch[name := unused_name(name, others)] = value
        return f"batch[{name!r}]"

    def _name(self, role: str) -> str:
        if role not in self._names:
            taken = (*_RESERVED, *self._names.values())
            own = unused_name(field_of(self._manifest, role), taken)
            self._names[role] = LABELS if role == LABELS else own
        return self._names[role]

    def _cast(self, role: str) -> str:
        manifest, value = self._manifest, f"examples[{self._name(role)!r}]"
        source = graph_input(manifest, role)
        if source.kind == "image" and role != INPUTS:
            return f"{value}.astype(np.float32) / 255"
        wanted, stored = _DTYPES[source.dtype], manifest.dtype if role == INPUTS else None
        if manifest.roles:
            stored = manifest.fields[manifest.roles[role]].dtype
        elif role == LABELS and manifest.objective not in ("segmentation", "language_model"):
            stored = label_field(manifest).dtype
        if role == LABELS and is_label_converted(manifest):
            shape = ", ".join(map(str, (-1, *label_field(manifest).shape)))
            value += f".reshape({shape})"
        return value if stored == wanted else f"{value}.astype(np.{wanted})"

    def _opened(self, role: str) -> str:
        manifest = self._manifest
        if self.has_windows:
            return "windows[:, :-1]" if role == INPUTS else "windows[:, 1:]"
        if manifest.roles:
            number = list(manifest.fields).index(manifest.roles[role])
            file = numbered_file(Path(), "{split}", number)
        else:
            file = field_file(Path(), "{split}", role)
        return f"np.load(folder / f{file.name!r}, mmap_mode='r')"
