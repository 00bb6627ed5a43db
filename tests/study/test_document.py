import pytest

from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset
from crosstrain.study.document import read_document
from crosstrain.study.problems import validate

TEXT = "name: café\nseeds: [0, 1]\noptimizer:\n  lr: 1e-3\n"
EXPECTED = {"name": "café", "seeds": [0, 1], "optimizer": {"lr": 0.001}}


@pytest.fixture
def read(tmp_path):
    def of(content):
        file = tmp_path / "study.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document(file)

    return of


FORMS = {
    "clean": TEXT,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "markers": f"---\n{TEXT}...\n",
    "comments": TEXT.replace("\n", "  # why\n\n"),
    "json": '{"name": "caf\\u00e9", "seeds": [0, 1], "optimizer": {"lr": 1e-3}}',
    "merged aliases": TEXT.replace("lr: 1e-3", "<<: [&a {lr: 1e-3}, {lr: 1}, *a]"),
    "merge": TEXT.replace("lr: 1e-3", "<<: {lr: 1e-3}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_document(read, form):
    assert read(FORMS[form]) == EXPECTED


def test_scalars_follow_yaml_1_2(read):
    found = read("a: no\nb: 010\nc: 2026-01-31\nd: 1:30\ne: on\nf: true\n")
    assert found == {"a": "no", "b": 10, "c": "2026-01-31", "d": "1:30", "e": "on", "f": True}


LAUGHS = "a0: &a0 [0]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12)
)
MERGES = "a0: &a0 {x: 0}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(8)
)
FAULTS = {
    "empty": ("", "expected a mapping"),
    "repeated key": (TEXT + "name: b\n", 'line 5: the key "name" is repeated'),
    "repeated as a number": ("1: a\n'1': b\n", "repeated"),
    "tab": (TEXT.replace("  lr", "\tlr"), "line 4: .*spaces, not tabs"),
    "no-break space": (TEXT.replace("name: ", "name:\xa0"), "line 1 holds a no-break space"),
    "open bracket": (TEXT.replace("]", ""), "starts on line 2"),
    "latin-1": (TEXT.encode("latin-1"), "line 1: not UTF-8"),
    "two documents": (f"{TEXT}---\n{TEXT}", "line 5"),
    "python object": ("a: !!python/name:os.getcwd\n", "line 1: not valid YAML"),
    "too long": ("#" * 1_000_001, "at most 1,000,000 bytes"),
    "too deep": ("a: " + "[" * 65 + "]" * 65, "at most 64 levels"),
    "far too deep": ("a: " + "[" * 5000, "at most 64 levels"),
    "a circle": ("a: &a [*a]\n", "at most 64 levels"),
    "expanding aliases": (LAUGHS, "at most 200,000 values"),
    "expanding merges": (MERGES, "at most 200,000 values"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_is_refused_with_its_place_and_cause(read, fault):
    content, words = FAULTS[fault]
    with pytest.raises(CrosstrainError, match=f"study.yaml: .*{words}"):
        read(content)


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ({}, "exactly one of"),
        ({"npz": "a", "folder": "b"}, "found npz and folder"),
        ({"npz": "a", "url": "http://127.0.0.1/a"}, "url and sha256 go together"),
        ({"npz": "a", "url": "file:///a", "sha256": "a" * 64}, "must start with https://"),
        ({"npz": "a", "manual_dir": "b"}, "only to a tfds source"),
        ({"npz": "a", "fit": "crop"}, "fit needs a size"),
        ({"npz": "a", "size": 100_000}, "at most 8,192 pixels"),
        ({"npz": "a", "channels": 2}, "channels"),
        ({"tfds": "huggingface:a/b"}, "tfds is NAME"),
        ({"tfds": "../mnist"}, "tfds is NAME"),
    ],
)
def test_a_dataset_that_cannot_be_meant_is_refused(dataset, words):
    with pytest.raises(CrosstrainError, match=words):
        validate(Dataset, dataset, "datasets.pets")
