import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from data.originals import noise, picture, prepared, refusal
from data.own_fields import stored
from harness.support import REPOSITORY, run, snakemake_command, tiny_study, write_study

from crosstrain.data.prepare import prepare
from crosstrain.data.sources import tfds
from crosstrain.environments.virtual import Environment
from crosstrain.graph.graph import PADDING
from crosstrain.study.datasets import Dataset

# One fetch serves every test here.
pytestmark = pytest.mark.xdist_group("tfds")

ISOLATED = ["unshare", "--map-root-user", "--net"]
TRAIN, TEST = noise(100, 32, 32, 3), noise(20, 32, 32, 3, seed=1)
TEN = tuple(f"thing {n}" for n in range(10))
FINE, COARSE = tuple(f"fine{n}" for n in range(100)), tuple(f"coarse{n}" for n in range(20))
FLOWERS = ("dandelion", "daisy", "tulips", "sunflowers", "roses")
SLICES = {"train": "train[:80]", "validation": "train[80:]"}

# In this order: a set's faults come before the fetch that puts it in the cache.
CASES = {
    "no files": {"tfds": "cifar10", "manual_dir": "empty"},
    "no folder": {"tfds": "cifar10", "manual_dir": "gone"},
    "wrong file": {"tfds": "cifar10", "manual_dir": "wrong"},
    "cifar10": {"tfds": "cifar10", "manual_dir": "made"},
    "slices": {"tfds": "cifar10:3.0.2", "tfds_splits": SLICES},
    "overlap": {"tfds": "cifar10", "tfds_splits": {"test": "train[:10%]"}},
    "no split": {"tfds": "cifar10", "tfds_splits": {"test": "tset"}},
    "no version": {"tfds": "cifar10:9.0.0", "manual_dir": "made"},
    "no label": {"tfds": "cifar100", "label_key": "coarse", "manual_dir": "made"},
    "cifar100": {"tfds": "cifar100", "manual_dir": "made"},
    "coarse": {"tfds": "cifar100", "label_key": "coarse_label"},
    "no server": {"tfds": "tf_flowers"},
    "flowers": {"tfds": "tf_flowers"},
    "contest": {"tfds": "contest"},
    "fields": {"tfds": "scenes", "fields": ["photo", "segmentation", "edges_mask", "kind"]},
    "texts": {"tfds": "scenes", "fields": ["caption", "about/age", "bytes", "objects/box"]},
    "no field": {"tfds": "scenes", "fields": ["fhoto"]},
    "no leaf": {"tfds": "scenes", "fields": ["objects"]},
    "no array": {"tfds": "scenes", "fields": ["objects/name"]},
    "no name": {"tfds": "fashon_mnist", "manual_dir": "made"},
    "text": {"tfds": "ag_news_subset", "manual_dir": "made"},
}


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def records(images, *moduli):
    """CIFAR's binary format: the label bytes, then the red, green and blue planes."""
    return [
        bytes(n % modulus for modulus in moduli) + image.transpose(2, 0, 1).tobytes()
        for n, image in enumerate(images)
    ]


def make_files(folder):
    folder.mkdir()
    ten = {f"data_batch_{n + 1}.bin": records(TRAIN, 10)[20 * n :][:20] for n in range(5)}
    ten |= {"test_batch.bin": records(TEST, 10), "batches.meta.txt": ["\n".join(TEN).encode()]}
    hundred = {
        "train.bin": records(TRAIN, 20, 100),
        "test.bin": records(TEST, 20, 100),
        "fine_label_names.txt": ["\n".join(FINE).encode()],
        "coarse_label_names.txt": ["\n".join(COARSE).encode()],
    }
    for stem, inside, files in (("10", "10-batches-bin", ten), ("100", "100-binary", hundred)):
        members = {f"cifar-{inside}/{name}": b"".join(parts) for name, parts in files.items()}
        write_tar(folder / f"cifar-{stem}-binary.tar.gz", members)
    photos = {}
    for n in range(25):
        picture(np.full((5 + n, 40 - n, 3), (n, 0, 9), np.uint8)).save(file := io.BytesIO(), "PNG")
        photos[f"flower_photos/{FLOWERS[n % 5]}/{n}.jpg"] = file.getvalue()
    write_tar(folder / "flower_photos.tgz", photos)


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, which `unshare` cannot make here")
    bundled = Environment.bundled("tfds")
    bundled.build()
    folder = tmp_path_factory.mktemp("tfds sets")
    make_files(folder / "made")
    (folder / "empty").mkdir()
    (folder / "wrong").mkdir()
    (folder / "wrong/cifar-10-binary.tar.gz").write_text("<html>")
    (folder / "cases.json").write_text(json.dumps(CASES))
    script = Path(__file__).with_name("fetch_offline.py")
    environment = os.environ | {"CROSSTRAIN_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    environment["PYTHONPATH"] = str(REPOSITORY / "src")
    command = [*ISOLATED, bundled.python, "-P", script, "cases.json"]
    run(command, cwd=folder, env=environment, timeout=150)
    return folder


@pytest.fixture
def outcome(fetched, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(fetched / "cache"))
    return json.loads((fetched / "outcome.json").read_text())


def pairs(images, labels):
    """TFDS shuffles, so examples are compared without their order."""
    return sorted(
        (image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True)
    )


def held(result, *splits):
    return sorted(each for s in splits for each in pairs(result.inputs[s], result.labels[s]))


def test_nothing_tries_to_leave_the_machine(outcome):
    assert (outcome["looked_up"], outcome["unrouted"]) == ([], 0)


@pytest.mark.parametrize(
    ("case", "classes"), [("cifar10", TEN), ("cifar100", FINE), ("coarse", COARSE)]
)
def test_cifar_gives_the_pixels_and_labels_of_its_files(tmp_path, outcome, case, classes):
    result = prepared(tmp_path, **CASES[case])
    assert (result.manifest.classes, result.manifest.shape) == (classes, (32, 32, 3))
    for split, images in (("train", TRAIN), ("test", TEST)):
        assert held(result, split) == pairs(images, np.arange(len(images)) % len(classes))


def test_slices_and_a_version_can_be_chosen(tmp_path, outcome):
    result = prepared(tmp_path, **CASES["slices"])
    assert [len(labels) for labels in result.labels.values()] == [80, 20, 20]
    assert held(result, "train", "validation") == pairs(TRAIN, np.arange(100) % 10)


def test_a_downloaded_set_of_mixed_sizes_is_resized_and_split(tmp_path, outcome):
    assert "differ in size" in refusal(tmp_path, **CASES["flowers"])
    result = prepared(tmp_path, **CASES["flowers"], size=4)
    assert result.manifest.classes == FLOWERS
    assert result.manifest.class_counts == {"train": (4,) * 5, "test": (1,) * 5}
    images = [np.full((4, 4, 3), (n, 0, 9), np.uint8) for n in range(25)]
    assert held(result, "train", "test") == pairs(images, np.arange(25) % 5)


def test_a_test_split_without_labels_is_never_scored(tmp_path, outcome):
    result = prepared(tmp_path, **CASES["contest"])
    assert held(result, "train", "test") == [(bytes([n]), n % 2) for n in range(10)]
    assert held(result, "validation") == [(bytes([n]), n % 2) for n in range(10, 14)]
    assert "the split test of contest/1.0.0 has no labels" in result.warnings


def test_images_and_masks_become_fields_of_one_size(tmp_path, outcome):
    assert "set the dataset's size" in refusal(tmp_path, **CASES["fields"])
    dataset = Dataset(**CASES["fields"], size=4, fit="pad", split={"test": 0.3})
    manifest = prepare(dataset, tmp_path / "fields")
    assert [each.kind for each in manifest.fields.values()] == ["image", "mask", "mask", "array"]
    assert [each.classes for each in manifest.fields.values()][1:] == [
        ("sky", "sea", "land"),
        ("0", "1"),
        ("z", "a"),
    ]
    assert manifest.class_counts == {"train": (7,), "test": (3,)}
    assert "the split test of scenes/1.0.0 has no labels" in manifest.warnings[0]
    for photo, mask, edges, kind in zip(*stored(tmp_path / "fields").train.values(), strict=True):
        n = int(photo[1, 0, 0])
        np.testing.assert_array_equal(photo[1:3], np.full((2, 4, 3), n, np.uint8), strict=True)
        assert mask.tolist() == [[255] * 4, [0, 0, 2, 2], [0, 0, 2, 2], [255] * 4]
        assert (edges[1].tolist(), kind) == ([0, 0, 1, 1], n % 2)
    again = prepare(Dataset(**CASES["fields"]), tmp_path / "again", like=manifest)
    assert again.class_counts == {"test": (10,)}
    assert again.fields["segmentation"] == manifest.fields["segmentation"]


def test_texts_numbers_and_sequences_become_fields(tmp_path, outcome):
    dataset = Dataset(**CASES["texts"], tokenizer="bytes", max_tokens=5, pad={"objects/box": -1})
    assert prepare(dataset, tmp_path / "texts").vocabulary.size == 256
    found = stored(tmp_path / "texts")
    assert (found.count, found.train["bytes"].dtype) == (10, np.int16)
    for caption, age, raw, boxes, length in zip(*found.train.values(), strict=True):
        n = int(age * 2)
        assert caption.tolist() == [*f"é{n}".encode(), PADDING, PADDING]
        assert (raw.tolist(), length) == ([n, 255], n % 3)
        assert boxes.tolist() == [[n, n]] * (n % 3) + [[-1, -1]] * (2 - n % 3)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no files", "put these files in empty"),
        ("no files", "cifar-10-binary.tar.gz from https://"),
        ("no folder", "manual_dir: gone: no such folder"),
        ("wrong file", "cifar-10-binary.tar.gz has another checksum"),
        ("overlap", "share examples"),
        ("no split", '"tset" selects nothing from cifar10/3.0.2, whose splits are train, test'),
        ("no version", "9.0.0: Dataset cifar10 cannot be loaded at version 9.0.0, only: 3.0.2"),
        ("no label", 'did you mean "coarse_label"?'),
        ("no server", "manual/tf_flowers, or in a manual_dir:\n  flower_photos.tgz from"),
        ("no server", "flower_photos.tgz: the server answered 404"),
        ("no name", 'did you mean "fashion_mnist"?'),
        ("no field", 'did you mean "photo"?'),
        ("no leaf", "name its parts: objects/box, objects/name"),
        ("no array", "holds a list of texts"),
        ("text", "not an image classification set"),
    ],
)
def test_a_fault_is_explained(outcome, case, words):
    assert words in outcome["errors"][case]


def test_the_workflows_own_job_reaches_tfds(tmp_path, fetched):
    dataset = CASES["no name"] | {"manual_dir": str(fetched / "made")}
    write_study(tmp_path, tiny_study() | {"datasets": {"toy": dataset}})
    command = [*ISOLATED, *snakemake_command(tmp_path, "--until", "download")]
    said = run(command, cwd=REPOSITORY, succeeds=False).stdout
    assert 'did you mean "fashion_mnist"?' in said
    assert "Traceback" not in said


def test_a_warm_cache_needs_neither_tensorflow_nor_the_files(outcome):
    tfds.fetch(Dataset(tfds="cifar10", manual_dir="gone"))
    assert "tensorflow_datasets" not in sys.modules
