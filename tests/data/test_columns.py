"""Tables with categories, empty cells, several labels and pairs of texts."""

import csv
import json
import tracemalloc
from itertools import count
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pyarrow
import pytest
from data.originals import noise, save
from harness.texts import write_tokenizer
from pyarrow import parquet

from crosstrain.data.digests import Digests
from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import open_split
from crosstrain.data.tokenizing import find_tokenizer
from crosstrain.data.unlabelled import read_inputs
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, TOKEN_TYPES
from crosstrain.study.datasets import Dataset

FORMATS = ("csv", "jsonl", "parquet")
NUMBERS = count()


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(source, header, rows, metadata=None):
    """None is an empty cell, whose key JSON Lines leaves out."""
    path, names = Path(f"table{next(NUMBERS)}.{source}"), header.split()
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if source == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([names, *rows])
    elif source == "jsonl":
        filled = ({k: v for k, v in each.items() if v is not None} for each in records)
        path.write_text("\n".join(map(json.dumps, filled)))
    else:
        parquet.write_table(pyarrow.Table.from_pylist(records, metadata=metadata), path)
    return {source: path}


def read(options, objective="classification", **how):
    folder = Path(f"out{next(NUMBERS)}")
    manifest = prepare(Dataset(**options), folder, objective=objective, **how)
    return manifest, {split: open_split(folder, split) for split in manifest.class_counts}


HOMES = "rooms town label split"
ROWS = [
    (None, None, "a", "train"),
    (1, "York", "b", "train"),
    (2, "Bath", "a", "train"),
    (7, "York", "b", "train"),
    (1000, "Hull", "a", "test"),
    (None, None, "b", "test"),
]
ENCODED = {"columns": {"features": "rooms", "categories": "town"}, "missing": "median"}


@pytest.mark.parametrize("source", FORMATS)
def test_medians_and_categories_are_the_training_splits(source):
    manifest, splits = read(write(source, HOMES, ROWS) | ENCODED)
    # The rooms, and then an empty town, Bath, York and any other.
    expected = [[2, 1, 0, 0, 0], [1, 0, 0, 1, 0], [2, 0, 1, 0, 0], [7, 0, 0, 1, 0]]
    assert splits["train"].inputs.tolist() == expected
    assert splits["test"].inputs.tolist() == [[1000, 0, 0, 0, 1], [2, 1, 0, 0, 0]]
    assert any('"Hull" in table' in warning for warning in manifest.warnings)


def test_categories_need_no_numbers():
    _, splits = read(write("csv", HOMES, ROWS) | {"columns": {"categories": "town"}})
    assert splits["test"].inputs.tolist() == [[0, 0, 0, 1], [1, 0, 0, 0]]


def test_statistics_are_of_the_rows_that_the_split_and_the_limit_leave():
    rows = [(1.7e9 + n**2, 5, n) for n in range(50)]
    options = {"columns": {"features": ["time", "same"]}, "standardise": True}
    options |= {"split": {"validation": 0.2}, "limit": {"train": 11}}
    _, splits = read(write("csv", "time same label", rows) | options, "regression")
    trained = splits["train"].labels[:, 0].astype(float) ** 2
    for each in splits.values():
        expected = (each.labels[:, 0] ** 2 - trained.mean()) / trained.std()
        np.testing.assert_allclose(each.inputs[:, 0], expected, atol=1e-5)
        assert not each.inputs[:, 1].any()


@pytest.mark.parametrize("source", FORMATS)
def test_new_rows_are_treated_as_the_models_own(source):
    options = write("csv", HOMES, ROWS) | ENCODED | {"standardise": True}
    trained, _ = read(options)
    new = write(source, "label town rooms", [("b", "Bath", float("nan")), ("a", "Leeds", 14.0)])
    filled = np.array([2, 1, 2, 7])
    expected = np.array([[2, 0, 1, 0, 0], [14, 0, 0, 0, 1]], float)
    expected[:, 0] = (expected[:, 0] - filled.mean()) / filled.std()
    _, scored = read(new | {"columns": ENCODED["columns"]}, like=trained)
    asked = [x[INPUTS] for _, x in read_inputs([str(new[source])], Dataset(**options), trained)]
    np.testing.assert_allclose([scored["test"].inputs, asked], [expected] * 2, rtol=1e-6)

    np.save("raw.npy", expected)
    with pytest.raises(CrosstrainError, match="takes rows of a table"):
        list(read_inputs(["raw.npy"], Dataset(**options), trained))
    with pytest.raises(CrosstrainError, match="1 column of `features` and 1 of `categories`"):
        read(new | {"columns": {"features": "rooms"}}, like=trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"features": "rooms"}}, "line 2: the rooms is empty; .*`missing: median`"),
        (
            {"columns": {"features": ["rooms", "town"]}, "missing": "median"},
            'line 3: "York" .* column town; .*`columns.categories`',
        ),
        ({"columns": {"categories": "city"}}, 'has no column "city"'),
    ],
)
def test_a_cell_that_is_no_number_is_refused_with_the_remedy(options, message):
    with pytest.raises(CrosstrainError, match=message):
        read(write("csv", HOMES, ROWS) | options)


def test_a_models_columns_are_found_by_name():
    table = write("csv", "a b label", [(n, 50 * n**2, n % 2) for n in range(10)])
    trained, _ = read(table | {"columns": {"features": ["a", "b"]}, "standardise": True})
    same, swapped = (
        read(table | {"columns": {"features": names}}, like=trained)[1]["test"].inputs.tolist()
        for names in (["a", "b"], ["B", "a"])
    )
    assert same == swapped


def test_a_footer_is_no_row_of_empty_cells():
    Path("d.csv").write_text("label,rooms,town\na,1,York\nb,2,\nSource: a survey\n")
    with pytest.raises(CrosstrainError, match="line 4: the rooms is empty, and the line ends"):
        read({"csv": "d.csv"} | ENCODED)


def test_a_spreadsheets_spellings_are_the_same_numbers_and_categories():
    rows = "2\xa0196,5;New York;a;train\n1'000;New\xa0 York;b;train\nTRUE;Ｎew York;a;test\n"
    Path("d.csv").write_text(f"rooms;town;label;split\n{rows}", "utf-8")
    _, splits = read({"csv": "d.csv"} | ENCODED)
    found = [row for each in splits.values() for row in each.inputs.tolist()]
    assert found == [[2196.5, 1, 0], [1000, 1, 0], [1, 1, 0]]


def test_a_column_that_training_leaves_empty_has_no_median():
    with pytest.raises(CrosstrainError, match="rooms is empty in every training row"):
        read(write("csv", HOMES, [("NA", *row[1:]) for row in ROWS[:4]] + ROWS[4:]) | ENCODED)


def test_a_longer_table_takes_only_a_few_more_bytes_a_row():
    def peak(length):
        rows = [(*range(n % 7, n % 7 + 26), f"t{n % 9}", f"x|y{n % 30}") for n in range(length)]
        columns = {"features": list(ascii_lowercase), "categories": "town"}
        options = (
            write("csv", " ".join([*ascii_lowercase, "town label"]), rows)
            | ENCODED
            | {"columns": columns}
        )
        tracemalloc.start()
        read(options | {"standardise": True}, "multi_label")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    # Most of this is for a block of indices, and stops growing at 32,768 rows.
    assert peak(3000) - peak(1000) < 2000 * 100


SETS = [["sci fi", "war"], [], ["war"], ["art", "war", "sci fi"]]
FLAGS = [[0, 1, 1], [0, 0, 0], [0, 0, 1], [1, 1, 1]]


def labelled(source, header, cells, metadata=None, **how):
    rows = [(n, "train" if n else "test", *each) for n, each in enumerate(cells)]
    columns = {"features": "x", "label": header.split()}
    options = write(source, f"x split {header}", rows, metadata) | {"columns": columns}
    manifest, splits = read(options, "multi_label", **how)
    assert manifest.objective == "multi_label" and splits["test"].labels.dtype == np.float32
    assert manifest.class_counts["test"] == (1,)
    return manifest, [row for each in reversed(splits.values()) for row in each.labels.tolist()]


@pytest.mark.parametrize(
    ("source", "spelled"),
    [
        *((source, list) for source in FORMATS),
        *(("csv", each.join) for each in ("|", ";", ",", ", ", " | ")),
        ("csv", json.dumps),
        ("csv", lambda labels: str(np.array(labels))),
        ("csv", lambda labels: str(list(np.array(labels)))),
        ("csv", lambda labels: str(tuple(labels))),
        ("csv", lambda labels: str(set(labels))),
        ("csv", lambda labels: f"[{', '.join(labels)}]"),
    ],
)
def test_each_spelling_of_a_list_gives_the_same_labels(source, spelled):
    manifest, labels = labelled(source, "tags", [[spelled(each)] for each in SETS])
    assert (manifest.classes, labels) == (("art", "sci fi", "war"), FLAGS)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize(
    "pair", [(0, 1), (0.0, 1.0), (False, True), ("no", "Yes"), ("N", "Y"), ("0.0e+00", "1E+00")]
)
def test_each_spelling_of_flags_gives_the_same_labels(source, pair):
    manifest, labels = labelled(source, "War b a", [[pair[x] for x in row] for row in FLAGS])
    assert (manifest.classes, labels) == (("War", "b", "a"), FLAGS)


def test_numbers_in_lists_are_labels_unless_they_are_rows_of_flags():
    manifest, labels = labelled("csv", "tags", [["2 10"], [""], ["10"], ["0 2 10"]])
    assert (manifest.classes, labels) == (("0", "2", "10"), FLAGS)
    manifest, labels = labelled("jsonl", "tags", [[row] for row in FLAGS])
    assert (manifest.classes, labels) == (("tags0", "tags1", "tags2"), FLAGS)


def test_a_hugging_face_list_of_classes_gives_their_names():
    features = {"tags": {"feature": {"names": ["war", "art"]}, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    manifest, labels = labelled("parquet", "tags", [[[0]], [[]], [[0, 1]]], metadata)
    assert (manifest.classes, labels) == (("art", "war"), [[0, 1], [0, 0], [1, 1]])


def test_new_labels_are_numbered_as_the_models():
    trained, _ = labelled("jsonl", "tags", [[each] for each in SETS])
    assert labelled("csv", "tags", [["sci fi"]], like=trained)[1] == [[0, 1, 0]]
    with pytest.raises(CrosstrainError, match='line 2: the model was not trained on "peace"'):
        labelled("csv", "tags", [["war|peace"]], like=trained)
    trained, _ = labelled("csv", "a b c", FLAGS)
    assert labelled("csv", "c a b", [[1, 0, 0]], like=trained)[1] == [[0, 0, 1]]


@pytest.mark.parametrize(("cell", "found"), [(2, '"2"'), (None, "empty")])
def test_a_label_that_is_no_flag_is_refused(cell, found):
    with pytest.raises(CrosstrainError, match=f"line 3: the label b is {found}; write 1 or 0"):
        labelled("csv", "a b", [[1, 1], [0, cell]])


def test_lists_need_their_objective():
    with pytest.raises(CrosstrainError, match=r"is a list; .*`objective: multi_label`"):
        read(write("jsonl", "x label", [(1, ["a"])]) | {"columns": {"features": "x"}})


@pytest.mark.parametrize("source", FORMATS)
def test_images_may_have_lists_of_labels(source):
    for number in range(4):
        save(noise(4, 4, 3, seed=number), Path(f"{number}.png"))
    cells = ["|".join(each) if source == "csv" else each for each in SETS]
    rows = [(f"{n}.png", each, "train" if n else "test") for n, each in enumerate(cells)]
    options = write(source, "path label split", rows)
    assert Digests(Path("memo")).of_source(Dataset(**options))
    _, splits = read(options, "multi_label")
    assert splits["train"].labels.tolist() == FLAGS[1:]
    np.testing.assert_array_equal(splits["test"].inputs[0], noise(4, 4, 3))


def paired(source, pairs, **options):
    rows = [(*pair, n % 2, "test" if n else "train") for n, pair in enumerate([("a", "b"), *pairs])]
    rows.append(("a", "a", 1, "train"))
    options |= write(source, "one two label split", rows) | {"columns": {"text": ["one", "two"]}}
    manifest, splits = read(options)
    dataset = Dataset(**options)
    tokenizer = find_tokenizer(manifest.vocabulary, dataset, None)
    first, second, *_ = pairs
    asked = list(read_inputs([*first, "\t".join(second)], dataset, manifest, tokenizer))
    for row, (_, fields) in enumerate(asked):
        assert fields.keys() == splits["test"].fields.keys() - {"labels"}
        assert all((x == splits["test"].fields[name][row]).all() for name, x in fields.items())
    with pytest.raises(CrosstrainError, match="takes a pair of texts"):
        list(read_inputs(["a"], dataset, manifest, tokenizer))
    return manifest, splits["test"].fields


@pytest.mark.parametrize("source", FORMATS)
def test_a_pair_follows_its_tokenizers_template(source):
    owl, cod, oak = map(write_tokenizer(Path("t.json")).token_to_id, ("owl", "cod", "oak"))
    pairs = [("owl", "cod oak"), ("owl " * 9, "cod")]
    manifest, fields = paired(source, pairs, tokenizer="t.json", max_tokens=7)
    assert fields[INPUTS].tolist() == [[2, owl, 3, cod, oak, 3, -1], [2, owl, owl, owl, 3, cod, 3]]
    assert fields[TOKEN_TYPES].tolist() == [[0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1, 1]]
    assert manifest.vocabulary.has_types and "1 of the 4 texts were cut" in manifest.warnings[0]


@pytest.mark.parametrize(("name", "ids"), [("bytes", (97, 98, 255)), ("characters", (0, 1, 2))])
def test_a_built_in_tokenizer_joins_a_pair_with_a_token_of_its_own(name, ids):
    pairs = [("ab", "a"), ("a", "ba"), ("a" * 9, "b"), ("a", "b" * 9), ("a" * 9, "b" * 9)]
    manifest, fields = paired("csv", pairs, tokenizer=name, max_tokens=5)
    spelling = dict(zip("ab|_", (*ids, -1), strict=True))
    expected = [[spelling[c] for c in row] for row in ("ab|a_", "a|ba_", "aaa|b", "a|bbb", "aa|bb")]
    assert fields[INPUTS].tolist() == expected and TOKEN_TYPES not in fields
    assert manifest.vocabulary.size == ids[2] + 1
