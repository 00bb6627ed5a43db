"""`crosstrain init`."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from data.originals import noise, original, save, write_folder
from harness.support import REPOSITORY, crosstrain, read_rows, write_npz
from harness.texts import running_text, write_table

from crosstrain.cli import main
from crosstrain.data.prepare import prepare
from crosstrain.study.document import parse_yaml
from crosstrain.study.loading import load_study


def photos():
    for number in range(8):
        save(noise(60 + number, 80, 3, seed=number), Path("d", "ab"[number % 2], f"{number}.jpg"))
    return "d"


def zipped_splits():
    write_folder(Path("d"), {f"{split}set": each for split, each in original().items()})
    return Path(shutil.make_archive("d", "zip", ".", "d")).name


def kaggle():
    for number in range(8):
        save(noise(8, 8, 3, seed=number), Path("d", "train", f"i{number}.jpg"))
    Path("d/labels.csv").write_text(
        "id,breed\n" + "".join(f"i{n},{'ab'[n % 2]}\n" for n in range(8))
    )
    return "d"


def arrays():
    write_npz(Path("d.npz"))
    return "d.npz"


def numbers():
    np.savez("d.npz", x=noise(20, 3).astype(float), y=np.linspace(0, 1, 20))
    return "d.npz"


def texts():
    for split in ("train", "test"):
        write_table(Path(f"{split}.csv"), 9)
    return "train.csv"


def prose():
    Path("book.txt").write_text(running_text(90), "utf-8")
    return "book.txt"


@pytest.mark.parametrize(
    ("write", "first_layer", "objective", "tested"),
    [
        (photos, "resnet18", "classification", 2),
        (zipped_splits, "conv", "classification", 4),
        (kaggle, "conv", "classification", 2),
        (arrays, "conv", "classification", 24),
        (numbers, "batch_norm", "regression", 4),
        (texts, "huggingface", "classification", 9),
        (prose, "torch", "language_model", 3),
    ],
)
def test_it_writes_a_study_that_reads_the_data(
    tmp_path, monkeypatch, write, first_layer, objective, tested
):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "my study", "--data", write()]) == 0
    with chdir("my study"):
        (config,) = load_study(Path("study.yaml")).configs
        layer = config.model.layers[0].layer
        assert (layer.kind, config.objective) == (first_layer, objective)
        assert all(file.exists() for file in getattr(layer, "files", []))
        offline = config.dataset.model_copy(update={"tokenizer": None})
        manifest = prepare(offline, Path("out"), objective=objective or "classification")
        assert manifest.count("test") == tested and manifest.count("validation")


WORKLOADS = sorted(each.stem for each in (REPOSITORY / "config/studies").glob("*.yaml"))


@pytest.mark.parametrize("workload", [None, *WORKLOADS])
def test_a_copy_of_a_bundled_study_differs_by_a_validation_split(tmp_path, workload):
    assert main(["init", str(tmp_path), *(["--from", workload] if workload else [])]) == 0
    bundled = REPOSITORY / "config" / (f"studies/{workload}.yaml" if workload else "config.yaml")
    copy, expected = (
        parse_yaml(f.read_text(), "study") for f in (tmp_path / "study.yaml", bundled)
    )
    for dataset in expected["datasets"].values():
        dataset.setdefault("split", {})["validation"] = 0.1
    assert copy["datasets"] == expected["datasets"]


def test_data_with_no_example_to_spare_gets_a_study_that_can_be_prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("d"), original(train=1, test=1))
    assert main(["init", "--data", "d"]) == 0
    (config,) = load_study(Path("study.yaml")).configs
    assert prepare(config.dataset, Path("out")).count("train") == 2


def test_images_beside_masks_get_no_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(Path(), original(d=3), classes=("imgs", "masks"))
    assert main(["init", "--data", "d"]) != 0
    assert "masks of the images" in capsys.readouterr().err and not Path("study.yaml").exists()


def test_data_that_could_be_read_in_several_ways_gets_no_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("d"), original(fold0=2, fold1=2))
    assert main(["init", "--data", "d"]) != 0
    assert "class_depth: 2" in capsys.readouterr().err and not Path("study.yaml").exists()


@pytest.mark.slow
def test_a_folder_of_photos_is_a_report_in_two_commands(tmp_path):
    with chdir(tmp_path):
        photos()
    crosstrain("init", "--data", "d", cwd=tmp_path)
    crosstrain("run", "study.yaml", "--set", "seeds=[0]", "--set", "timing=false", cwd=tmp_path)
    assert [row["status"] for row in read_rows(tmp_path / "results/first/runs.csv")] == ["ok"] * 2
