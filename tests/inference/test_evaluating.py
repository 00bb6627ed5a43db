import json
import shutil

import numpy as np
import pytest
from harness.trained_run import CLASSES, RUN, command, write_photos

from crosstrain.cli import main
from crosstrain.errors import CrosstrainError
from crosstrain.inference.datasets import other_data, own_data, parse_dataset
from crosstrain.inference.evaluating import describe
from crosstrain.inference.trained import open_model
from crosstrain.objectives.classification import ClassEvaluation, Classification, ClassScores

pytestmark = pytest.mark.xdist_group("trained")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_without_prepared_data(study, folder):
    shutil.copytree(study, folder)
    shutil.rmtree(folder / "results/tiny/data")
    return folder


def test_a_run_scores_as_it_did_in_its_study_and_is_left_untouched(study, tmp_path):
    before = contents(study)
    done = command("evaluate", study / RUN, "--json", "scores.json", cwd=tmp_path)

    scores = json.loads((tmp_path / "scores.json").read_text())
    own = json.loads((study / RUN / "evaluation.json").read_text())
    for split in ("test", "validation"):
        assert scores[split] == own[split] | {"loss": pytest.approx(own[split]["loss"], rel=1e-6)}
    figures = (own["test"][key] for key in ("accuracy", "top5", "balanced_accuracy", "loss"))
    assert done.stdout.splitlines()[1].split() == ["test", "19", *(f"{x:.4f}" for x in figures)]
    assert contents(study) == before


def test_other_data_is_cropped_and_numbered_like_the_training_data(study, predicted, tmp_path):
    for name in CLASSES[1:]:
        shutil.copytree(study / "photos/test" / name, tmp_path / "new" / name)
    options = ("--data", "new", "--json", "-", "--workers", "2", "--batch-size", "3")
    scores = json.loads(command("evaluate", study / RUN, *options, cwd=tmp_path).stdout)["test"]

    probabilities, labels = np.array(list(predicted.values()))[9:], np.repeat([1, 2], [6, 4])
    right = probabilities.argmax(1) == labels
    assert scores["samples"] == 10
    assert scores["loss"] == pytest.approx(-np.log(probabilities[range(10), labels]).mean(), 1e-5)
    assert scores["per_class_accuracy"] == [None, right[:6].mean(), right[6:].mean()]
    assert scores["balanced_accuracy"] == pytest.approx((right[:6].mean() + right[6:].mean()) / 2)


def test_a_checkpoint_finds_its_runs_prepared_data(study):
    checkpoint = min(study.glob("results/tiny/checkpoints/**/step-*.safetensors"))
    [manifest] = study.glob("results/tiny/data/*/manifest.json")
    assert open_model(checkpoint).prepared_data == manifest.parent


def test_lost_prepared_data_is_made_again_from_any_directory(study, tmp_path):
    copy = copy_without_prepared_data(study, tmp_path / "copy")
    data = own_data(open_model(copy / RUN), tmp_path / "scratch")
    for name in ("test-images.npy", "validation-images.npy"):
        [original] = study.glob(f"results/tiny/data/*/{name}")
        np.testing.assert_array_equal(np.load(data / name), np.load(original))


@pytest.mark.parametrize(
    ("lost", "cause"), [("photos", "no such file"), ("photos/test/猫", "has changed")]
)
def test_a_source_that_is_gone_or_changed_is_refused(study, tmp_path, lost, cause):
    copy = copy_without_prepared_data(study, tmp_path / "copy")
    shutil.rmtree(copy / lost)
    with pytest.raises(CrosstrainError, match=f"(?s)datasets.toy: .*{cause}.*--data"):
        own_data(open_model(copy / RUN), tmp_path / "scratch")


@pytest.mark.parametrize(("source", "warns"), [("photos/train", True), ("photos", False)])
def test_scoring_on_training_images_draws_a_warning(study, tmp_path, capsys, source, warns):
    other_data(open_model(study / RUN), str(study / source), tmp_path)
    assert ("training examples" in capsys.readouterr().out) == warns


def test_a_tfds_set_that_cannot_be_fetched_is_a_clear_error(study, tmp_path, monkeypatch, capsys):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    assert main(["evaluate", str(study / RUN), "--data", "{tfds: mnist}"]) == 1
    assert f"error: {tmp_path / 'cache/envs'}" in capsys.readouterr().err


def test_a_class_that_the_model_never_saw_is_named(study, tmp_path, capsys):
    write_photos(tmp_path, (2, 2), seed=0, classes=("猫", "dog"))
    assert main(["evaluate", str(study / RUN), "--data", str(tmp_path)]) == 1
    assert 'not trained on "dog"' in capsys.readouterr().err


@pytest.mark.parametrize("name", ["evaluation.json", "run.json", "model.safetensors"])
def test_scores_cannot_be_written_over_a_runs_own_files(study, capsys, name):
    assert main(["evaluate", str(study / RUN), "--json", str(study / RUN / name)]) == 1
    assert "a run's own files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("new.NPZ", "npz"),
        ("list.csv", "csv"),
        ("photos.zip", "folder"),
        ("digits", "idx"),
        ("{photos}", "folder"),
        ("{tfds: mnist, limit: {test: 5}}", "tfds"),
        ("sample: fashion-mnist", "sample"),
    ],
)
def test_data_is_a_path_or_a_dataset_as_in_a_study(tmp_path, monkeypatch, text, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "{photos}").mkdir()
    (tmp_path / "digits").mkdir()
    (tmp_path / "digits/t10k-images-idx3-ubyte.gz").touch()
    assert parse_dataset(text).source == kind


def described(classes, confusion):
    scores = ClassScores(
        samples=10,
        loss=0.5,
        accuracy=0.7,
        top5=1,
        balanced_accuracy=0.625,
        per_class_accuracy=(1, 0.25, *[None] * (len(classes) - 2)),
        confusion=confusion,
    )
    return [
        line.split()
        for line in describe(
            ClassEvaluation(classes=classes, test=scores), Classification(len(classes))
        )
    ]


def test_the_matrix_has_a_row_for_each_true_class():
    lines = described(("a", "b", "c\x1b[2J"), [(0, 0, 6), (1, 0, 3), (1, 1, 1)])
    assert lines[4:7] == [["a", "6", "1.0000"], ["b", "4", "0.2500"], ["c\\x1b[2J", "0", "-"]]
    assert lines[-3:-1] == [["a", "6", "0", "0"], ["b", "3", "1", "0"]]


def test_with_many_classes_the_most_frequent_confusions_replace_the_matrix():
    lines = described([f"c{n}" for n in range(99)], [(0, 0, 6), (1, 0, 1), (1, 1, 1), (1, 7, 2)])
    assert lines[-2:] == [["c1", "c7", "2"], ["c1", "c0", "1"]]
