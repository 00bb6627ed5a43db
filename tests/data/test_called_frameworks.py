"""Each framework's own datasets and loaders, read unedited. The files are in own/."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from data.own_fields import stored
from harness.support import IMPORT_PATH, crosstrain, read_rows, run, tiny_study, write_study

from crosstrain.environments.packages import Packages
from crosstrain.pipeline.own_data import called_job
from crosstrain.results.layout import Results
from crosstrain.study.datasets import Dataset

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("called")]

OWN = Path(__file__).with_name("own")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
ALIKE = {
    "torch": (
        "plain",
        "shuffled",
        "collated",
        "zipped",
        "sampled",
        "streamed",
        "wrapped",
        "passed_on",
    ),
    "tensorflow": ("plain", "shuffled", "mapped", "streamed", "taken"),
    "paddle": ("plain", "shuffled", "streamed"),
    "hugging_face": ("plain", "shuffled", "streamed", "pictures"),
}
AUGMENTED = {
    "torch": ("augmented", "halved"),
    "tensorflow": ("augmented", "with_a_layer", "with_python"),
    "paddle": ("augmented",),
    "hugging_face": ("augmented",),
}
PACKAGES = {"hugging_face": ["datasets", "pillow"]}
PADDED = {"pad": {"input": 0}}
OTHERS = {
    "torch": {
        "mixed": ("mixed", {}),
        "weighted": ("weighted", {}),
        "endless": ("endless", {}),
        "ragged": ("sequences", {}),
        "padded": ("sequences", PADDED),
        "time major": ("sequences", PADDED | {"args": {"batch_first": False}}),
    },
    "tensorflow": {
        "dropping": ("dropping", {}),
        "ragged batches": ("ragged_batches", PADDED),
        "failing": ("failing", {}),
        "names": ("with_names", {}),
        "windows": ("windows", {}),
        "endless": ("endless", {}),
        "ragged": ("sequences", {}),
        "padded": ("sequences", PADDED),
        "padded and mapped": ("sequences", PADDED | {"args": {"is_mapped": True}}),
    },
    "paddle": {},
    "hugging_face": {"endless": ("endless", {})},
}


def each_of(table):
    return [(library, case) for library, cases in table.items() for case in cases]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    @cache
    def prepare_all(library):
        folder = tmp_path_factory.mktemp(library)
        cases = {name: (name, {}) for name in ALIKE[library] + AUGMENTED[library]}
        for suffix in ("drawn", "again"):
            cases |= {f"{name} {suffix}": (name, {"draws": 3}) for name in AUGMENTED[library]}
        (folder / "cases.json").write_text(json.dumps(cases | OTHERS[library]))
        dataset = Dataset(call=f"{OWN}/in_{library}.py:plain", packages=PACKAGES.get(library, ()))
        environment = called_job(dataset, "", folder, Packages(Results(folder), folder)).environment
        environment.build()
        command = [environment.python, "-P", OWN / "prepare_all.py", OWN / f"in_{library}.py"]
        run(command, cwd=folder, env=os.environ | OFFLINE | {"PYTHONPATH": IMPORT_PATH})
        outcome = json.loads((folder / "outcome.json").read_text())
        assert set(outcome["frameworks"]) <= {library}
        return folder, outcome["errors"]

    def read(library, case, fails=False):
        folder, errors = prepare_all(library)
        assert (case in errors) == fails, errors.get(case)
        return errors[case] if fails else stored(folder / case)

    return read


def numbers_in(fields):
    numbers = fields["input"][:, 0, 0].astype(int)
    assert fields["input"].shape[1:] == (2, 4)
    np.testing.assert_array_equal(fields["label"].ravel(), numbers % 3)
    return numbers.tolist()


@pytest.mark.parametrize(("library", "case"), each_of(ALIKE))
def test_every_example_is_stored_once_however_it_is_loaded(read, library, case):
    found = read(library, case)
    assert sorted(numbers_in(found.train)) == list(range(30))
    assert sorted(numbers_in(found.fields["test"])) == list(range(30, 36))
    assert found.manifest.fields["label"].class_counts == {"train": (10,) * 3, "test": (2,) * 3}


@pytest.mark.parametrize("library", ["torch", "hugging_face"])
def test_classes_keep_their_names(read, library):
    assert read(library, "shuffled").manifest.fields["label"].classes == ("ant", "bee", "cow")


def test_a_column_of_texts_is_left_out_with_a_note(read):
    assert list(read("tensorflow", "names").manifest.fields) == ["a", "b", "label"]
    assert 'left out: "name"' in read("tensorflow", "names").warnings
    assert 'left out: "text"' in read("hugging_face", "plain").warnings


@pytest.mark.parametrize(("library", "case"), each_of(AUGMENTED))
def test_augmentation_needs_draws_which_are_seeded_and_never_leak(read, library, case):
    assert 'train: the field "input" changes' in read(library, case, fails=True)
    found, again = read(library, f"{case} drawn"), read(library, f"{case} again")
    np.testing.assert_array_equal(found.train["input"], again.train["input"])
    train, test = numbers_in(found.train), numbers_in(found.fields["test"])
    assert train == train[: found.count] * 3
    assert sorted(train[: found.count] + test) == list(range(36))
    assert len({each.tobytes() for each in found.train["input"]}) > 2.8 * found.count


@pytest.mark.parametrize(
    ("library", "case"),
    [
        ("torch", "padded"),
        ("tensorflow", "padded"),
        ("tensorflow", "padded and mapped"),
        ("tensorflow", "ragged batches"),
    ],
)
def test_a_batchs_padding_is_no_part_of_an_examples_length(read, library, case):
    found, last = read(library, case), int(library == "tensorflow")
    rows = zip(found.train["input_length"].tolist(), found.train["input"].tolist(), strict=True)
    expected = [(n, [*range(last, last + n)][::-1] + [0] * (6 - n)) for n in (2, 3, 4, 5)]
    assert sorted(rows) == expected


def test_a_last_batch_that_cannot_be_kept_is_warned_of(read):
    found = read("tensorflow", "dropping")
    assert found.count == 24
    assert "up to 6 examples are never used" in found.warnings


def test_windows_of_a_sequence_are_no_batches(read):
    assert read("tensorflow", "windows").manifest.fields["input"].shape == (4,)


@pytest.mark.parametrize(
    ("library", "case", "words"),
    [
        ("tensorflow", "failing", "train[300]: the dataset's own code failed"),
        ("torch", "mixed", "`draws: N`"),
        ("torch", "weighted", "`draws: N`"),
        ("torch", "time major", "`batch_first=True`"),
        *((library, "ragged", "`pad: {input: 0}`") for library in ("torch", "tensorflow")),
        *((e, "endless", "is endless") for e in ("torch", "tensorflow", "hugging_face")),
    ],
)
def test_a_fault_is_explained(read, library, case, words):
    assert words in read(library, case, fails=True)


def test_the_same_examples_train_to_the_same_loss_from_three_libraries(tmp_path):
    study = tiny_study(layers=["flatten", {"dense": {"units": "classes"}}])
    cases = {"torch": "shuffled", "tensorflow": "taken", "hugging_face": "plain"}
    base, study["datasets"] = study["experiments"].pop("base"), {}
    for library, case in cases.items():
        shutil.copy(OWN / f"in_{library}.py", tmp_path)
        own = {"call": f"in_{library}.py:{case}", "packages": PACKAGES.get(library, [])}
        study["datasets"][library] = own
        study["experiments"][library] = base | {"dataset": library}
    write_study(tmp_path, study)
    crosstrain("run", "study.yaml", "--cores", "2", cwd=tmp_path, env=os.environ | OFFLINE)
    rows = read_rows(next(tmp_path.glob("results/**/runs.csv")))
    assert {row["experiment"] for row in rows} == cases.keys()
    assert len({row["test_loss"] for row in rows}) == 1
    assert np.isfinite(float(rows[0]["test_loss"]))
