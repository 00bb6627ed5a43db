import os
import sys
import unicodedata

import pytest
from data.originals import original, prepared, refusal, write_folder
from harness.support import run

from crosstrain.data.digests import Digests
from crosstrain.data.prepared import read_manifest
from crosstrain.study.datasets import Dataset

CLASSES = ("café", "dog")
# Rows are in no sorted order, since the file's order is kept.
ORIGINAL = {split: (x[::-1], y[::-1]) for split, (x, y) in original().items()}
CLEAN = "path,label,split\n" + "".join(
    f"{split}/{CLASSES[label]}/{index:03}.png,{CLASSES[label]},{split}\n"
    for split, (_, labels) in ORIGINAL.items()
    for index, label in enumerate(labels)
)


@pytest.fixture
def manifest(tmp_path):
    root = write_folder(tmp_path / "photos", ORIGINAL, CLASSES)

    def write(content):
        (root / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return root / "list.csv"

    return write


def each_row(change):
    return "".join(change(*line.split(",")) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("path,label,split", "Path, LABEL ,Split"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title rows": 'Pets, exported 2 May\nthe "path, and label of each\n\n' + CLEAN,
    "comments": CLEAN + "# checked twice\n",
    "joined files": CLEAN.replace("test/dog/000", "\ufeffpath,label,split\ntest/dog/000"),
    "windows paths": CLEAN.replace("/", "\\"),
    "full windows paths": CLEAN.replace("\nt", "\nC:\\Users\\me\\photos\\t"),
    "paths in another case": each_row(lambda path, label, split: f"{path.upper()},{label},{split}"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "split case": CLEAN.replace(",train", ",Training").replace(",test", ",TEST"),
    "quotes and spaces": each_row(lambda *cells: ", ".join(f'"{cell}" ' for cell in cells)),
    "other columns": each_row(lambda path, label, split: f'7,{split},"a, b",{label},{path},'),
    "a note of two lines": CLEAN.replace("split", "split,note").replace(",test", ',test,"a\nb"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dataset_and_the_key_of_the_clean_one(tmp_path, manifest, form):
    clean = Digests(tmp_path / "memo").of_source(Dataset(csv=manifest(CLEAN)))
    file = manifest(FORMS[form])
    prepared(tmp_path, csv=file).assert_holds(ORIGINAL, CLASSES)
    assert Digests(tmp_path / "memo").of_source(Dataset(csv=file)) == clean


def test_numeric_labels_are_numbered_by_value_however_they_are_spelled(tmp_path, manifest):
    text = CLEAN.replace(",café", ",9").replace(",dog,train", ",10.0,train").replace(",dog", ",10")
    prepared(tmp_path, csv=manifest(text)).assert_holds(ORIGINAL, ("9", "10"))


@pytest.mark.parametrize("thousand", ["1,000", "1.000"])
def test_a_thousand_is_never_taken_for_one(tmp_path, manifest, thousand):
    text = CLEAN.replace(",café", ",1").replace(",dog", f',"{thousand}"')
    prepared(tmp_path, csv=manifest(text)).assert_holds(ORIGINAL, ("1", thousand))


def test_accents_survive_an_ascii_locale(tmp_path, manifest):
    code = (
        "import pathlib; from crosstrain.data.prepare import Dataset, prepare\n"
        "prepare(Dataset(csv='photos/list.csv', skip_broken=True), pathlib.Path('out'))"
    )
    manifest(CLEAN + "géré.png,dog,test\n")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    locale["PYTHONIOENCODING"] = "utf-8"
    run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | locale)
    found = read_manifest(tmp_path / "out")
    assert (found.classes, found.skipped) == (CLASSES, ("photos/géré.png: no such file",))


def test_a_split_column_under_another_name_is_reported(tmp_path, manifest):
    result = prepared(tmp_path, csv=manifest(CLEAN.replace("split", "subset")))
    assert result.manifest.class_counts == {"train": (4, 4), "test": (1, 1)}
    assert '"subset"' in result.warnings


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "found nothing"),
        ("path,label\n", "lists no images"),
        ("file,a,b\nx.png,1,2\n", 'path and label, and optionally split; found "file"'),
        (CLEAN.replace("split", "label"), "line 1: the column label is repeated"),
        (CLEAN + "a.png,,train\n", "line 12: the label is empty"),
        (CLEAN + "a.png,dog,tset\n", 'line 12: the split is "tset"'),
        (CLEAN + "a.png,dog\n", 'line 12: the split is ""'),
        (CLEAN + "a,b.png,dog,test\n", "line 12: has more cells"),
        (CLEAN.replace(",dog,", ',"dog,', 1), "line 2: a quote in the column label is not closed"),
        (CLEAN.replace("split", "split,note").replace(",test", ',test,"a', 1), "line 8: a quote"),
        (CLEAN + "gone.png,dog,test\n", "gone.png: no such file"),
        (b"PK\3\4", "save it as CSV"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_faulty_manifest_is_refused_with_its_place(tmp_path, manifest, content, words):
    assert words in refusal(tmp_path, csv=manifest(content))
