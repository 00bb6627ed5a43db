"""Datasets as a study describes them."""

import io
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from crosstrain.models.hub_model import HubModel, is_repository
from crosstrain.sections import (
    Count,
    FilePath,
    Natural,
    Section,
    ShareBelowOne,
    Size,
    as_list,
    or_mapping,
)

SOURCES = ("tfds", "idx", "npz", "folder", "csv", "text", "sample", "synthetic")
MAX_SIDE = 8192
MAX_TOKENS = 128
BUILT_IN_TOKENIZERS = ("characters", "bytes")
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


Checksum = Annotated[str, StringConstraints(to_lower=True, pattern="^[0-9a-fA-F]{64}$")]
Names = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


def _check_url(url: str | None) -> None:
    if url is not None and not re.match(r"(?i)https?://[^/\s]", url):
        raise ValueError("url must start with https:// or http://")


class Download(Section):
    url: str
    sha256: Checksum

    @model_validator(mode="after")
    def _is_on_the_web(self) -> Self:
        _check_url(self.url)
        return self


SplitFile = Annotated[FilePath | Download, or_mapping(Download)]


class SplitFiles(Section):
    """One file for each split."""

    train: SplitFile
    validation: SplitFile | None = None
    test: SplitFile | None = None


class Columns(Section):
    """The names of a table's columns, in any letter case."""

    path: str | None = None
    """Image files. Defaults to `path`."""
    text: str | None = None
    """Texts to classify."""
    features: Names | None = None
    """Numbers, which make a feature vector."""
    label: Names = ("label",)
    """A regression may have several."""
    split: str | None = None
    """Defaults to `split`, where there is one."""

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if sum(each is not None for each in (self.path, self.text, self.features)) > 1:
            raise ValueError("give only one of path, text and features")
        names = [self.path, self.text, *(self.features or ()), *self.label, self.split]
        names = [name.strip().lower() for name in names if name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'the column "{twice[0]}" is named twice')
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
    csv: Annotated[FilePath | SplitFiles, or_mapping(SplitFiles)] | None = None
    """A table with the columns path, label and optionally split, or with other `columns`."""
    text: FilePath | None = None
    """Running text, for a language model."""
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
    sha256: Checksum | None = None
    columns: Columns = Field(default_factory=Columns)
    encoding: str | None = None
    """Of a text file or a table, such as cp1252."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """`characters` (the default), `bytes`, a Hugging Face repository or a tokenizer.json."""
    context: Count | None = None
    """How many tokens of running text the model sees at once."""
    max_tokens: Count | None = None
    """A table's texts are cut or padded to this many tokens. Defaults to 128."""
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
        if self.url is not None and isinstance(self.csv, SplitFiles):
            raise ValueError("give each split its own, as in `train: {url: ..., sha256: ...}`")
        _check_url(self.url)
        if self.tfds is not None and not re.fullmatch(_TFDS_NAME, self.tfds):
            raise ValueError("tfds is NAME, NAME/CONFIG or either with :VERSION, as in mnist:3.0.1")
        if self.size is not None and max(self.size) > MAX_SIDE:
            raise ValueError(f"size is at most {MAX_SIDE:,} pixels a side")
        if self.fit != "stretch" and self.size is None:
            raise ValueError("fit needs a size")
        return self

    @model_validator(mode="after")
    def _options_suit_the_source(self) -> Self:
        is_table, has_images = self.csv is not None, not (self.has_tokens or self.columns.features)
        for options, applies, where in (
            (("columns", "max_tokens"), is_table, "a csv source"),
            (("max_tokens",), not (self.columns.path or self.columns.features), "a text column"),
            (("encoding",), is_table or self.text, "a text or csv source"),
            (("context",), self.text, "a text source"),
            (("tokenizer",), self.has_tokens, "a text source, or to `columns: {text: NAME}`"),
            (("size", "channels", "skip_broken"), has_images, "images"),
        ):
            for option in options if not applies else ():
                default = type(self).model_fields[option].get_default(call_default_factory=True)
                if getattr(self, option) != default:
                    raise ValueError(f"{option} applies only to {where}")
        if self.text and not self.context:
            raise ValueError("text needs a context, which is how many tokens the model sees")
        return self

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError(f'"{encoding}" is unknown; name one as in cp1252 or utf-16') from None
        return encoding

    @property
    def source(self) -> str:
        return next(source for source in SOURCES if getattr(self, source) is not None)

    @property
    def path(self) -> Path | None:
        """Where there is a file for each split, only the `parts` have one."""
        path = self.idx or self.npz or self.folder or self.csv or self.text
        return path if isinstance(path, Path) else None

    @property
    def is_remote(self) -> bool:
        return self.tfds is not None or self.url is not None

    @property
    def parts(self) -> dict[str, "Dataset"]:
        """Give each split's file as a dataset of its own. One source of all splits has no name."""
        if not isinstance(self.csv, SplitFiles):
            return {"": self.model_copy(update={"tokenizer": None}) if self.tokenizer else self}
        parts: dict[str, Dataset] = {}
        for split, file in self.csv:
            own: dict[str, Any] = {"csv": file, "tokenizer": None}
            if isinstance(file, Download):
                own |= {"csv": Path(f"{split}.csv"), **dict(file)}
            parts |= {split: self.model_copy(update=own)} if file else {}
        return parts

    @property
    def local_files(self) -> list[Path]:
        paths = [part.path for part in self.parts.values() if not part.is_remote]
        return list(filter(None, (*paths, self.tokenizer_file)))

    @property
    def has_tokens(self) -> bool:
        return bool(self.text or self.columns.text or self.max_tokens)

    @property
    def tokenizer_file(self) -> Path | None:
        name = self.tokenizer
        if name is None or name in BUILT_IN_TOKENIZERS or self.hub_tokenizer:
            return None
        path = Path(name.replace("\\", "/")).expanduser()
        return path if path.suffix == ".json" else path / "tokenizer.json"

    @property
    def hub_tokenizer(self) -> HubModel | None:
        name = self.tokenizer
        if name is None or name in BUILT_IN_TOKENIZERS or name.endswith(".json"):
            return None
        return HubModel(name, part="tokenizer") if is_repository(name) else None
