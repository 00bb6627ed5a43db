"""Datasets as a study describes them."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from crosstrain.models.calls import Arguments, Call, WithEnvironment, files_of
from crosstrain.models.hub_model import HubModel, is_repository
from crosstrain.sections import (
    Count,
    FilePath,
    Natural,
    Number,
    Section,
    ShareBelowOne,
    Size,
    as_list,
    expecting,
    or_mapping,
)

TABLES = ("csv", "parquet", "jsonl")
SOURCES = ("tfds", "idx", "npz", "folder", *TABLES, "text", "sample", "synthetic", "call")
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
    """One folder or file for each split."""

    train: SplitFile
    validation: SplitFile | None = None
    test: SplitFile | None = None


Location = Annotated[FilePath | SplitFiles, or_mapping(SplitFiles)]


def _files_in(location: Path | SplitFiles | None) -> list[Path | Download | None]:
    return [file for _, file in location] if isinstance(location, SplitFiles) else [location]


class Columns(Section):
    """The names of a table's columns, in any letter case."""

    path: str | None = None
    """Image files, with or without their extensions."""
    image: str | None = None
    """The images themselves, in Parquet."""
    text: Annotated[str | tuple[str, str] | None, expecting("a column, or a list of two")] = None
    """Texts to classify, or the two texts of a pair."""
    features: Names | None = None
    """Numbers, which make a feature vector."""
    categories: Names | None = None
    """Columns whose values become one-hot features, after those of `features`."""
    label: Names | None = None
    """The class, the target or a list of labels. Regression and multi_label may have several."""
    split: str | None = None
    """Each row's split. Defaults to `split`, where there is one."""

    @field_validator("text", mode="before")
    @classmethod
    def _one_is_no_list(cls, raw: Any) -> Any:
        return raw[0] if isinstance(raw, list) and len(raw) == 1 else raw

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text,) if isinstance(self.text, str) else self.text or ()

    @property
    def vector(self) -> tuple[str, ...]:
        """The columns that make a feature vector."""
        return (*(self.features or ()), *(self.categories or ()))

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if sum(map(bool, (self.path, self.image, self.text, self.vector))) > 1:
            raise ValueError("give only one of path, image, text and features (with categories)")
        names = [self.path, self.image, *self.texts, *self.vector, *(self.label or ()), self.split]
        counts = Counter(name.strip().lower() for name in names if name)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f'the column "{twice[0]}" is named twice')
        return self


class Dataset(WithEnvironment):
    tfds: str | None = None
    """A TensorFlow Datasets image classification set: NAME, or NAME:VERSION."""
    idx: FilePath | None = None
    """A folder with the four MNIST-style files, gzipped or not."""
    npz: FilePath | None = None
    """A file with x_train, y_train, x_test and y_test."""
    folder: Location | None = None
    """Images as train/<class>/*, test/<class>/* and val/<class>/*, or just <class>/*."""
    csv: Location | None = None
    """A table with the columns path, label and optionally split, or with other `columns`."""
    parquet: Location | None = None
    """A table as Hugging Face stores it. A glob takes several shards."""
    jsonl: Location | None = None
    """A table in JSON Lines. A glob takes several shards."""
    text: FilePath | None = None
    """Running text, for a language model."""
    sample: Literal["fashion-mnist"] | None = None
    """A small dataset that ships with crosstrain."""
    synthetic: Synthetic | None = None
    """Seeded random examples, for timing."""
    call: Call | None = None
    """FILE.py:NAME or module:NAME, which returns the examples of each split."""

    args: Arguments = {}
    """Keyword arguments for `call`."""
    pad: dict[str, Number] = {}
    """For each field whose examples differ in length, the value that fills their ends."""
    draws: Annotated[Count, Field(le=1000)] | None = None
    """How many seeded passes to store of a dataset that augments at random."""
    fields: Names | None = None
    """The features of a TFDS set to take as fields."""
    masks: Location | None = None
    """A mask for each image of `folder`, with the image's name."""
    ignore: Natural = 255
    """The value of a mask's pixels that have no class."""
    missing: Literal["median"] | None = None
    """What an empty number in a table becomes."""
    standardise: bool = False
    """Scale a table's numbers by the training split's mean and deviation."""
    manual_dir: FilePath | None = None
    """Supplies a TFDS set's files offline."""
    label_key: str | None = None
    """The TFDS feature that holds the label."""
    tfds_splits: TfdsSplits | None = None
    url: str | None = None
    """Fetch the source from here first."""
    sha256: Checksum | None = None
    columns: Columns = Field(default_factory=Columns)
    root: FilePath | None = None
    """The folder that a table's paths start from. Defaults to the table's own."""
    class_depth: Annotated[Natural, Field(le=100)] | None = None
    """The folders this many levels down are the classes. With 0, a file's name gives its class."""
    encoding: str | None = None
    """The encoding of a text file, a table or an archive's names, such as gbk."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """`characters`, `bytes`, a tokenizer.json or a Hugging Face REPOSITORY[@REVISION].

    Defaults to a pretrained model's own, or else to `characters`.
    """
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
    pixel_range: tuple[Number, Number] | None = None
    """The stored values that become 0 and 255."""
    background: Literal["white", "black"] = "white"
    """What shows through transparent pixels."""
    limit: Limit = Field(default_factory=Limit)
    skip_broken: bool = False
    """Leave unreadable images out, and count them."""

    _own_split: str = ""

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
        if self.url is not None and self.source in ("tfds", "sample", "synthetic", "call"):
            raise ValueError(f"url does not apply to a {self.source} source")
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError("pixel_range is [LOW, HIGH], with LOW below HIGH")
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
        is_table, columns = self.source in TABLES, self.columns
        of_images = ("size", "channels", "skip_broken", "pixel_range", "background")
        for options, applies, where in (
            (("columns", "root"), is_table, "a csv, parquet or jsonl source"),
            (("max_tokens",), is_table or self.fields, "a csv, parquet or jsonl source"),
            (("max_tokens",), not (columns.path or columns.image or columns.vector), "texts"),
            (("encoding",), is_table or self.text or self.folder, "text, a table or an archive"),
            (("class_depth",), self.folder and not self.masks, "a folder source without masks"),
            (("masks",), self.folder, "a folder source"),
            (("ignore",), self.masks or self.has_fields, "masks"),
            (("args", "draws", "packages", "lock", "python"), self.call, "a call source"),
            (("pad",), self.has_fields, "a call source, or to tfds with `fields`"),
            (("label_key",), not self.fields, "a tfds source without `fields`"),
            (("fields",), self.tfds, "a tfds source"),
            (("missing", "standardise"), is_table and columns.features, "`columns.features`"),
            (("context",), self.text, "a text source"),
            (
                ("tokenizer",),
                self.has_tokens or self.fields,
                "a text source, or to `columns: {text: NAME}`",
            ),
            (of_images, self.may_have_images, "images"),
        ):
            if applies:
                continue
            for option in options:
                default = type(self).model_fields[option].get_default(call_default_factory=True)
                if getattr(self, option) != default:
                    raise ValueError(f"{option} applies only to {where}")
        files = _files_in(self.folder) + _files_in(self.masks)
        if self.masks and any(isinstance(each, Download) for each in files):
            raise ValueError("with masks, give one `url` for an archive that holds both folders")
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
        """The source's path. With a file for each split, only the `parts` have one."""
        path = getattr(self, self.source)
        return path if isinstance(path, Path) else None

    @property
    def is_remote(self) -> bool:
        return self.tfds is not None or self.url is not None

    @property
    def parts(self) -> dict[str, "Dataset"]:
        """Give each split's file as a dataset of its own. One source of all splits has no name."""
        if not isinstance(files := getattr(self, self.source), SplitFiles):
            return {"": self.model_copy(update={"tokenizer": None}) if self.tokenizer else self}
        parts: dict[str, Dataset] = {}
        for split, file in files:
            own: dict[str, Any] = {self.source: file, "tokenizer": None}
            if isinstance(self.masks, SplitFiles):
                own["masks"] = getattr(self.masks, split)
            if isinstance(file, Download):
                own |= {self.source: Path(), **dict(file)}
            if file:
                parts[split] = self.model_copy(update=own)
                parts[split]._own_split = split
        return parts

    @property
    def own_split(self) -> str:
        """The split that all examples are of, in one of the `parts`."""
        return self._own_split

    @property
    def local_files(self) -> list[Path]:
        local = [part for part in self.parts.values() if not part.is_remote]
        paths = (path for part in local for path in (part.path, part.root))
        masks = (each for each in _files_in(self.masks) if local and isinstance(each, Path))
        return list(filter(None, (*paths, *masks, self.tokenizer_file, *files_of(self.call))))

    @property
    def has_fields(self) -> bool:
        """Whether its examples have named fields, among which an experiment chooses."""
        return bool(self.call or self.fields)

    @property
    def has_tokens(self) -> bool:
        return bool(self.text or self.columns.text or self.max_tokens)

    @property
    def may_have_images(self) -> bool:
        """Only its arrays can tell whether an npz holds images or feature vectors."""
        return bool(self.fields) or not (self.has_tokens or self.columns.vector or self.call)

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
        repository, _, revision = name.partition("@")
        if Path(name).is_dir() or not is_repository(repository):
            return None
        return HubModel(repository, revision or None, "tokenizer_files")
