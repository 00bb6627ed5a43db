"""Write a trained model in its framework's own format, with a description beside it."""

import shutil
from pathlib import Path
from typing import Literal

from crosstrain.data.prepared import MANIFEST
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk, remove
from crosstrain.inference.launching import Launch, scratch_folder
from crosstrain.inference.trained import TrainedModel
from crosstrain.results.records import Record, Stored
from crosstrain.stages.export import ExportJob
from crosstrain.study.schema import BackendName

DESCRIPTION = "export.json"


class InputForm(Record):
    name: str = "inputs"
    dtype: Literal["uint8", "float32"]
    shape: tuple[int | None, ...]
    """None stands for the batch's size."""
    fit: str | None
    """It says how the training's images were brought to that shape, and is None for vectors."""


class ExportRecord(Stored):
    framework: BackendName
    classes: tuple[str, ...]
    input: InputForm
    outputs: tuple[str, ...] = ("logits", "probabilities")
    files: tuple[str, ...]
    """The framework wrote these beside this file."""


def export(
    model: TrainedModel, framework: BackendName, folder: Path, python: Path | None = None
) -> None:
    earlier = _earlier_export(folder)
    is_image = model.manifest.has_images
    with scratch_folder() as scratch, explaining_full_disk(folder):
        model.manifest.write(scratch / MANIFEST)
        draft = scratch / "export"
        launch = Launch(framework, "cpu", preset="stock", python=python)
        launch.perform(ExportJob, model, scratch, draft, scratch)
        description = ExportRecord(
            framework=framework,
            classes=model.manifest.classes,
            input=InputForm(
                dtype="uint8" if is_image else "float32",
                shape=(None, *model.manifest.shape),
                fit=model.setup.dataset.fit if is_image else None,
            ),
            files=tuple(sorted(path.name for path in draft.iterdir())),
        )
        for path in earlier:
            remove(path)
        # First, so that an export that is cut short can be replaced like any other.
        description.write(folder / DESCRIPTION)
        for name in description.files:
            shutil.move(draft / name, folder / name)


def _earlier_export(folder: Path) -> list[Path]:
    """List its files, once it is known that the folder holds nothing else."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise CrosstrainError(f"{folder}: is a file, and an export is a folder; choose another")
    present, known = sorted(folder.iterdir()), set()
    if (folder / DESCRIPTION).exists():
        try:
            known = {DESCRIPTION, *ExportRecord.read(folder / DESCRIPTION).files}
        except CrosstrainError:
            known = set()
    if foreign := [path.name for path in present if path.name not in known]:
        raise CrosstrainError(
            f"{folder}: holds {foreign[0]}, which is no part of an earlier export; choose another "
            "folder with --output"
        )
    return present
