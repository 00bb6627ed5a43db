"""Quotes, numbers and withheld labels in tables."""

import csv
import json
from pathlib import Path

import pytest
from data.originals import prepared, refusal

from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import open_split
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts_in(tmp_path, file):
    found = prepared(tmp_path, csv={"train": file, "test": file}, tokenizer="bytes", max_tokens=40)
    assert found.manifest.classes == ("a", "b")
    return [bytes(t for t in row if t >= 0).decode() for row in found.inputs["train"].tolist()]


@pytest.mark.parametrize("line", ["{}\t{}\n", "{1}\t{0}\r\n", "7|{}|{}\n"])
@pytest.mark.parametrize(
    "texts",
    [
        ['" opens', "between", 'closes "', "after"],
        ["before", '"never closed', "after"],
        ['"wow" she said', "plain"],
        ['"Wow"', "plain"],
        ['"Yes, please"', "no, thanks"],
    ],
    ids=lambda texts: texts[0],
)
def test_a_file_whose_every_line_is_a_row_has_no_quoting(tmp_path, line, texts):
    rows = [("text", "label"), *((text, "ab"[n % 2]) for n, text in enumerate(texts))]
    Path("t.tsv").write_text("".join(line.format(*row) for row in rows) + "\n", newline="")
    assert texts_in(tmp_path, "t.tsv") == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ["plain", '"wow" she said', "a\ttab", "two\nlines", '" opens'])
def test_a_quoted_tsv_is_unquoted(tmp_path, quoting, text):
    with Path("t.tsv").open("w", newline="") as file:
        rows = [("text", "label"), (text, "a"), ("other", "b")]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
    assert texts_in(tmp_path, "t.tsv") == [text, "other"]


def test_a_quoted_header_shows_that_a_stray_quote_is_a_fault(tmp_path):
    Path("t.tsv").write_text('"text"\t"label"\n"say \\"hi\\""\t"a"\n"other"\t"b"\n')
    assert "line 2: a quote is not closed" in refusal(tmp_path, csv="t.tsv", max_tokens=9)


def test_prose_with_a_comma_on_each_line_is_one_text(tmp_path):
    Path("t.csv").write_text('text,label\n"Hello, Bob\nwell, yes\nbye",a\nother,b\n')
    assert texts_in(tmp_path, "t.csv") == ["Hello, Bob\nwell, yes\nbye", "other"]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ('text,label\nx,a\n" opens,b\ny,a\ncloses ",b\n', {"text": "text"}),
        ('text\tlabel\tnote\nx\ta\n" opens\tb\ny\ta\tn\ncloses "\tb\n', {"text": "text"}),
        ('x,label,note\n1,a,\n2,b,"open\n3,a,\n4,b,\n', {"features": "x"}),
    ],
)
def test_a_quote_that_joins_rows_elsewhere_is_refused(tmp_path, table, columns):
    Path("t.csv").write_text(table)
    said = refusal(tmp_path, csv="t.csv", columns=columns)
    assert "line 3: a quote joins the rows down to line 5" in said


def regression(split="train", **dataset):
    dataset = Dataset(columns={"features": "x"}, **dataset)
    manifest = prepare(dataset, Path("out"), objective="regression")
    return open_split(Path("out"), split).labels.ravel().tolist(), "\n".join(manifest.warnings)


def prices(xs, cells, separator=";", notes="n n"):
    rows = [("x", "label", "note"), *zip(xs.split(), cells.split(), notes.split(), strict=True)]
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return regression(csv={"train": "t.csv", "test": "t.csv"})[0]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (("1,5 2", "1.250 950"), [1250, 950]),
        (("1,5 2", "1.250 2.100", "\t"), [1250, 2100]),
        (("1 2", "1.250 950", ";", "0,5 1"), [1250, 950]),
        (("1 2", "1.250 0,5"), [1250, 0.5]),
        (("1 2", "-1.250 1.250.000"), [-1250, 1250000]),
        (("1 2", "1.250,5 2"), [1250.5, 2]),
        (("1 2", "1,250 0,5"), [1.25, 0.5]),
        (("1 2", "1,250 1,250.5", ","), [1250, 1250.5]),
        (("1,5 2", "1.250 0.5"), [1.25, 0.5]),
        (("0.5 2", "1.250 950"), [1.25, 950]),
        (("1 2", "1.250 2.125"), [1.25, 2.125]),
        (("1 2", "1.250 2", ",", "1,2 3"), [1.25, 2]),
    ],
    ids=str,
)
def test_a_column_of_numbers_is_judged_whole(table, expected):
    assert prices(*table) == expected


@pytest.mark.parametrize(
    "table",
    [
        ("1 2", "1.250 950"),
        ("1 2", "1.250 950", ","),
        ("1,5 2", "1.250 1250"),
        ("1,5 .5", "1.250 2"),
    ],
    ids=str,
)
def test_a_number_that_nothing_settles_is_refused(table):
    with pytest.raises(CrosstrainError, match=r'line 2: "1\.250" may be a fraction or thousands'):
        prices(*table)


def test_a_small_test_file_is_judged_with_the_training_file():
    Path("a.csv").write_text("x;label\n1,5;950\n")
    Path("b.csv").write_text("x;label\n1;1.250\n")
    assert regression("test", csv={"train": "a.csv", "test": "b.csv"})[0] == [1250]


def write_lines(file, records):
    Path(file).write_text("".join(json.dumps(each) + "\n" for each in records))


def test_a_number_of_json_is_never_thousands():
    write_lines("t.jsonl", [{"x": "0,5", "label": 1.125}])
    assert regression(jsonl={"train": "t.jsonl", "test": "t.jsonl"})[0] == [1.125]


@pytest.mark.parametrize("label", [{"label": -1.0}, {"label": None}, {}], ids=str)
def test_a_test_shard_without_labels_is_left_out_unless_it_is_named(label):
    write_lines("train.jsonl", [{"x": n, "label": 2} for n in range(10)])
    write_lines("test.jsonl", [{"x": 20 + n} | label for n in range(4)])
    targets, warnings = regression("test", jsonl="*.jsonl")
    assert targets == [2, 2] and "test.jsonl has no labels, and is left out" in warnings
    assert "is not read" not in warnings
    with pytest.raises(CrosstrainError, match=r"test\.jsonl: .*label"):
        regression(jsonl={"train": "train.jsonl", "test": "test.jsonl"})


def test_minus_one_is_a_label_where_training_has_it():
    write_lines("train.jsonl", [{"x": n, "label": n} for n in (-1, 1)])
    write_lines("test.jsonl", [{"x": 5, "label": -1}])
    assert regression("test", jsonl="*.jsonl") == ([-1], "")


def test_a_partly_labelled_test_split_is_refused():
    write_lines("train.jsonl", [{"x": 1, "label": 1}])
    write_lines("test.jsonl", [{"x": 2, "label": None}, {"x": 3, "label": 1}])
    with pytest.raises(CrosstrainError, match="line 1: the label is empty"):
        regression(jsonl="*.jsonl")


@pytest.mark.parametrize("source", ["csv", "jsonl"])
def test_a_wide_table_keeps_its_columns_in_order(tmp_path, source):
    values = {f"f{n}": n + 0.125 for n in range(2000)}
    cells = {name: str(value) for name, value in values.items()}
    rows = [cells | {"label": "a"}, dict.fromkeys(cells, "0") | {"label": "b"}]
    write_lines("t.jsonl", rows)
    Path("t.csv").write_text("\n".join(map(",".join, [rows[0], *map(dict.values, rows)])))
    files = dict.fromkeys(["train", "test"], f"t.{source}")
    found = prepared(tmp_path, **{source: files}, columns={"features": list(values)})
    assert found.inputs["train"].tolist() == [list(values.values()), [0] * len(values)]
