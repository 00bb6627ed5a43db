import csv
import io
import json
import shutil

import numpy as np
import pytest
from harness.trained_run import CLASSES, RUN, command, probabilities_in

from crosstrain.cli import main

pytestmark = pytest.mark.xdist_group("trained")


def test_raw_files_get_the_answers_that_the_study_scored(study, predicted):
    scores = json.loads((study / RUN / "evaluation.json").read_text())["test"]
    labels = [CLASSES.index(name.split("/")[-2]) for name in predicted]
    probabilities = np.array(list(predicted.values()))

    assert len(labels) == 19
    assert -np.log(probabilities[range(19), labels]).mean() == pytest.approx(scores["loss"], 1e-6)
    assert (probabilities.argmax(1) == labels).mean() == scores["accuracy"]


def test_the_csv_ranks_classes_and_keeps_their_names_text(predicted_csv):
    header, *rows = csv.reader(io.StringIO(predicted_csv))
    assert header == ["input", "rank", "class", "probability"]
    assert [row[1] for row in rows] == ["1", "2", "3"] * 19
    assert {row[2] for row in rows} == {"'=1+1", "cat, tabby", "猫"}
    assert (np.diff(np.array([row[3] for row in rows], float).reshape(19, 3)) <= 0).all()


def test_the_other_framework_answers_alike_from_a_checkpoint_alone(study, predicted, tmp_path):
    shutil.copy(max(study.glob("results/tiny/checkpoints/**/step-*")), tmp_path / "last")
    options = ("--framework", "tensorflow", "--top", "3", "--csv")
    done = command("predict", "last", study / "photos/test", *options, cwd=tmp_path)

    found = probabilities_in(done.stdout, CLASSES)
    np.testing.assert_allclose(list(found.values()), list(predicted.values()), atol=1e-5)
    assert done.stderr == ""


def test_a_cluster_run_whose_inputs_are_gone_predicts_on_this_cpu(study, predicted, tmp_path):
    shutil.copytree(study / RUN, tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["setup"]["experiment"] |= {
        "precision": "mixed_float16",
        "execution": {"device": "gpu", "xla": True, "threads": 64},
        "distribute": {"workers": 8, "launcher": "slurm", "strategy": "parameter_server"},
        "weights": {"file": "gone.safetensors"},
    }
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    [images] = study.glob("results/tiny/data/*/test-images.npy")
    shutil.copy(images, tmp_path / "x.npy")
    options = ("--workers", "2", "--batch-size", "4")
    done = command("predict", "run/model.safetensors", "x.npy", *options, cwd=tmp_path)

    header, *lines = done.stdout.splitlines()
    assert header.split() == ["input", "rank", "class", "probability"]
    for number, (line, expected) in enumerate(zip(lines, predicted.values(), strict=True)):
        name, _, *label, probability = line.split()
        assert (name, " ".join(label)) == (f"x.npy[{number}]", CLASSES[expected.argmax()])
        assert float(probability) == pytest.approx(expected.max(), abs=1e-4)


@pytest.mark.parametrize("name", ["absent.png", "broken.png", "empty", "none.npy"])
def test_a_bad_input_is_named_and_nothing_is_printed(study, tmp_path, capsys, name):
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "empty").mkdir()
    np.save(tmp_path / "none.npy", np.zeros((0, 10, 12, 3), np.uint8))
    assert main(["predict", str(study / RUN), str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert (printed.out, name in printed.err) == ("", True)


def test_an_empty_image_stops_it_unless_broken_ones_are_skipped(study, predicted, tmp_path):
    shutil.copytree(study / "photos/test", tmp_path / "photos/test")
    (tmp_path / "photos/test" / CLASSES[1] / "01b.png").touch()
    arguments = ("predict", study / RUN, "photos/test", "--top", "3", "--csv")
    assert "add --skip-broken" in command(*arguments, cwd=tmp_path, succeeds=False).stderr
    done = command(*arguments, "--skip-broken", cwd=tmp_path)
    assert "01b.png" in done.stderr
    found = probabilities_in(done.stdout, CLASSES)
    assert list(found) == list(predicted)
    np.testing.assert_array_equal(list(found.values()), list(predicted.values()))


def test_far_more_workers_than_cores_are_refused(study, capsys):
    assert main(["predict", str(study / RUN), str(study / "photos"), "--workers", "99999"]) == 1
    assert "--workers: at most" in capsys.readouterr().err
