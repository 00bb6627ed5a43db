"""Tables as Kaggle, Hugging Face and PaddleClas publish them."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from data.originals import CLASSES, original, picture, prepared, refusal, save
from pyarrow import parquet

from crosstrain.data.digests import Digests
from crosstrain.study.datasets import Dataset

ORIGINAL = original()
ROWS = [
    (split, f"{split} {index}", CLASSES[label], image)
    for split, (images, labels) in ORIGINAL.items()
    for index, (image, label) in enumerate(zip(images, labels, strict=True))
]


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, name, _, image in ROWS:
        save(image, Path(split, f"{name}.png"))


def write(pattern, header, row, encoding="utf-8"):
    """Write a table for each split, and return them as a study names them."""
    for split in ORIGINAL:
        lines = (
            row.format(s=s, name=name, label=label) for s, name, label, _ in ROWS if s == split
        )
        text = "\n".join(filter(None, [header, *lines, " "]))
        Path(pattern.format(split)).write_text(text, encoding)
    return {split: pattern.format(split) for split in ORIGINAL}


FORMS = {
    "hugging face": ("{}/metadata.csv", "file_name,label", "{name}.png,{label}"),
    "kaggle ids": ("{}.csv", "id,breed", "{name},{label}"),
    "ids under path": ("{}.csv", "path,label", "{name},{label}"),
    "with an index": ("{}.csv", ",Id,Image,Category,width", "7,8,{s}/{name}.png,{label},8"),
    "chinese header": ("{}.csv", "类别,文件名", "{label},{name}.png"),
    "paddleclas list": ("{}_list.txt", "", "{s}\\{name}.png {label}"),
    "tabs, no header": ("{}.tsv", "", "{s}/{name}.png\t{label}"),
    "commas, no header": ("{}.csv", "", "{label},{s}/{name}.png"),
    "json lines": ("{}/metadata.jsonl", "", '{{"file_name": "{name}.png", "label": "{label}"}}'),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_dataset(tmp_path, form):
    source = "jsonl" if form == "json lines" else "csv"
    prepared(tmp_path, **{source: write(*FORMS[form])}).assert_holds(ORIGINAL)


def test_a_guessed_label_and_an_unread_test_table_are_mentioned(tmp_path):
    warnings = prepared(tmp_path, csv=write(*FORMS["kaggle ids"])["train"]).warnings
    assert 'the column "breed" of train.csv is taken as the label' in warnings
    assert "set `csv: {train: train.csv, test: test.csv}`" in warnings


@pytest.mark.parametrize(
    "header", ["id,breed,colour", "file,class,category", "front,back,label"], ids=range(3)
)
def test_columns_that_could_be_either_must_be_named(tmp_path, header):
    row = "{name}.png,{name}.png,{label}" if "back" in header else "{name}.png,{label},{label}"
    files, names = write("{}.csv", header, row), header.split(",")
    assert "`columns: {path:" in refusal(tmp_path, csv=files)
    prepared(tmp_path, csv=files, columns={"path": names[0], "label": names[2]}).assert_holds(
        ORIGINAL
    )


def test_a_column_of_flags_is_mentioned_and_splits_once_it_is_named(tmp_path):
    rows = "".join(f"{s}/{name}.png,{label},{s == 'test'}\n" for s, name, label, _ in ROWS)
    Path("labels.csv").write_text("path,label,is_valid\n" + rows)
    assert "`columns: {split: is_valid}`" in prepared(tmp_path, csv="labels.csv").warnings
    found = prepared(tmp_path, csv="labels.csv", columns={"split": "is_valid"})
    np.testing.assert_array_equal(found.inputs["validation"], ORIGINAL["test"][0])


def test_many_missing_files_are_one_line_that_names_root(tmp_path):
    Path("lists").mkdir()
    files = write("lists/{}.csv", "path,label", "{s}/{name},{label}")
    (line,) = refusal(tmp_path, csv=files).splitlines()
    assert (
        line.startswith("10 images, such as lists/train/train 0: no such file") and "`root`" in line
    )
    prepared(tmp_path, csv=files, root=".").assert_holds(ORIGINAL)


def test_an_id_or_a_folder_that_could_be_either_is_refused(tmp_path):
    files = write(*FORMS["kaggle ids"])
    save(ROWS[0][3], Path("train/train 0.jpg"))
    assert 'any of "train 0.jpg", "train 0.png"' in refusal(tmp_path, csv=files)
    Path("train/train 0.jpg").unlink()
    Path("train").rename("large")
    for _, name, _, image in ROWS:
        save(image, Path("small", f"{name}.png"))
    assert "as in `root: large`" in refusal(tmp_path, csv=files)


@pytest.mark.parametrize(
    ("encoding", "names"), [("gbk", ("狗", "猫")), ("shift_jis", ("ねこ", "山羊・羊"))]
)
def test_another_encoding_is_asked_for_and_then_read(tmp_path, encoding, names):
    rows = "".join(f"{s}/{name}.png,{names[label == 'dog']},{s}\n" for s, name, label, _ in ROWS)
    Path("l.csv").write_text("path,label,split\n" + rows, encoding)
    said = (
        prepared(tmp_path, csv="l.csv").warnings
        if encoding == "gbk"
        else refusal(tmp_path, csv="l.csv")
    )
    assert "name its `encoding`" in said
    prepared(tmp_path, csv="l.csv", encoding=encoding).assert_holds(ORIGINAL, names)


def write_shards(unlabelled=False):
    Path("data").mkdir(exist_ok=True)
    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    for name, rows in (("train-0", ROWS[:2]), ("train-1", ROWS[2:6]), ("test-0", ROWS[6:])):
        cells = []
        for split, _, label, image in rows:
            picture(image).save(file := io.BytesIO(), "PNG")
            number = -1 if unlabelled and split == "test" else int(label == "cat")
            cells.append({"img": {"bytes": file.getvalue(), "path": None}, "label": number})
        table = pyarrow.Table.from_pylist(cells, metadata={"huggingface": json.dumps(features)})
        parquet.write_table(table, f"data/{name}.parquet", row_group_size=3)


@pytest.mark.parametrize(
    "source",
    ["data", "data/*.parquet", {"train": "data/train-*", "test": "data/test-0.parquet"}],
    ids=str,
)
def test_parquet_shards_keep_their_splits_and_their_classes_names(tmp_path, source):
    write_shards()
    prepared(tmp_path, parquet=source).assert_holds(ORIGINAL)
    before = Digests(tmp_path / "memo").of_source(Dataset(parquet=source))
    write_shards(unlabelled=True)
    assert Digests(tmp_path / "memo").of_source(Dataset(parquet="data/train-*")) != before
    if isinstance(source, dict):
        assert "test-0.parquet: row 1: the label is -1" in refusal(tmp_path, parquet=source)
    else:
        Digests(tmp_path / "memo").of_source(Dataset(parquet=source))
        found = prepared(tmp_path, parquet=source)
        assert [len(each) for each in found.labels.values()] == [5, 1]
        assert "test-0.parquet has no labels, and is left out" in found.warnings


def test_a_file_of_another_format_is_named_with_its_source(tmp_path):
    write_shards()
    lines = write(*FORMS["json lines"])["train"]
    assert "this is Parquet; read it with `parquet" in refusal(tmp_path, csv="data/test-0.parquet")
    assert "this is JSON Lines; read it with `jsonl" in refusal(tmp_path, csv=lines)
    Path("cut.parquet").write_bytes(Path("data/test-0.parquet").read_bytes()[:-20])
    assert "not a whole Parquet file" in refusal(tmp_path, parquet="cut.parquet")
    Path("bad.jsonl").write_text('{"path": "a.png", "label": "a"}\n{"path": "a.png", "label": [1]}')
    assert "line 2: the label is a list" in refusal(tmp_path, jsonl="bad.jsonl")


def test_medmnist_s_names_for_arrays_are_read(tmp_path):
    arrays = {}
    for split, (images, labels) in ORIGINAL.items():
        arrays |= {f"{split}_images": images, f"{split}_labels": labels[:, None]}
    np.savez("m.npz", **arrays)
    prepared(tmp_path, npz="m.npz").assert_holds(ORIGINAL, ("0", "1"))
