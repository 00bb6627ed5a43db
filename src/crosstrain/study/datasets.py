"""Datasets as a study describes them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from crosstrain.sections import Count, FilePath, Natural, Section, ShareBelowOne, Size, as_list

SOURCES = ("tfds", "idx", "npz", "folder", "csv", "sample", "synthetic")
MAX_SIDE = 8192
# Leaves out community namespaces, which fetch code and run it.
_TFDS_NAME = r"[A-Za-z]\w*(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?"


class Split(Section):
    """Stratified shares of the training data, for the splits that the source lacks."""

    validation: ShareBelowOne = 0.0
    test: ShareBelowOne = 0.2
    seed: Natural = 0


class Limit(Section):
    """A fixed subset of each split."""

    train: Count | None = None
    validation: Count | None = None
    test: Count | None = None


class TfdsSplits(Section):
    """Which of a TFDS set's splits, or slices of them, fill each role."""

    train: str = "train"
    validation: str | None = None
    test: str | None = None


class Synthetic(Section):
    shape: Annotated[
        tuple[Count, ...],
        Field(min_length=1, max_length=3),
        BeforeValidator(as_list, json_schema_input_type=int | list[int]),
    ]
    """[height, width, channels] for images, or the number of features."""
    classes: Annotated[Count, Field(ge=2)]
    train: Count
    test: Count

    @model_validator(mode="after")
    def _has_every_class(self) -> Self:
        if self.train < self.classes:
            raise ValueError("train must be at least classes, so that each class has an example")
        if len(self.shape) == 3 and self.shape[2] not in (1, 3):
            raise ValueError("shape is [height, width, channels], with 1 or 3 channels")
        return self


class Dataset(Section):
    tfds: str | None = None
    """A TensorFlow Datasets image classification set: NAME, or NAME:VERSION."""
    idx: FilePath | None = None
    """A folder with the four MNIST-style files, gzipped or not."""
    npz: FilePath | None = None
    """A file with x_train, y_train, x_test and y_test."""
    folder: FilePath | None = None
    """Images as train/<class>/*, test/<class>/* and val/<class>/*, or just <class>/*."""
    csv: FilePath | None = None
    """A manifest with the columns path, label and optionally split."""
    sample: Literal["fashion-mnist"] | None = None
    """A small dataset that ships with crosstrain."""
    synthetic: Synthetic | None = None
    """Seeded random examples, for timing."""

    manual_dir: FilePath | None = None
    """Supplies a TFDS set's files offline."""
    label_key: str | None = None
    """The TFDS feature that holds the label."""
    tfds_splits: TfdsSplits | None = None
    url: str | None = None
    """Fetch the source from here first."""
    sha256: Annotated[str, StringConstraints(to_lower=True, pattern="^[0-9a-fA-F]{64}$")] | None = (
        None
    )
    split: Split = Field(default_factory=Split)
    size: Size | None = None
    """Resize while preparing."""
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    channels: Literal[1, 3] | None = None
    """Convert to grey or to colour while preparing."""
    limit: Limit = Field(default_factory=Limit)
    skip_broken: bool = False
    """Leave unreadable images out, and count them."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        given = [source for source in SOURCES if getattr(self, source) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"give exactly one of {', '.join(SOURCES)}; found {found}")
        for option in ("manual_dir", "label_key", "tfds_splits"):
            if getattr(self, option) is not None and self.tfds is None:
                raise ValueError(f"{option} applies only to a tfds source")
        if (self.url is None) != (self.sha256 is None):
            raise ValueError("url and sha256 go together: the checksum pins what is fetched")
        if self.url is not None and self.source in ("tfds", "sample", "synthetic"):
            raise ValueError(f"url does not apply to a {self.source} source")
        if self.url is not None and not re.match(r"(?i)https?://[^/\s]", self.url):
            raise ValueError("url must start with https:// or http://")
        if self.tfds is not None and not re.fullmatch(_TFDS_NAME, self.tfds):
            raise ValueError("tfds is NAME, NAME/CONFIG or either with :VERSION, as in mnist:3.0.1")
        if self.size is not None and max(self.size) > MAX_SIDE:
            raise ValueError(f"size is at most {MAX_SIDE:,} pixels a side")
        if self.fit != "stretch" and self.size is None:
            raise ValueError("fit needs a size")
        return self

    @property
    def source(self) -> str:
        return next(source for source in SOURCES if getattr(self, source) is not None)

    @property
    def path(self) -> Path | None:
        return self.idx or self.npz or self.folder or self.csv

    @property
    def is_remote(self) -> bool:
        return self.tfds is not None or self.url is not None
