"""Each objective from a study file to its report, and then in use."""

import csv
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness.support import crosstrain, read_rows, tiny_study, write_study
from harness.texts import language_study, topic_study, write_all
from harness.trained_run import RUN, command
from safetensors.numpy import load_file

from crosstrain.bundle import BACKENDS

HEAD = {"dense": {"units": "classes"}}
ENCODER = {"paddle": {"call": "in_paddle.py:Encoder", "args": {"tokens": 60}}}


def run_study(folder, study):
    write_all(folder)
    shutil.copy(Path(__file__).with_name("originals") / "in_paddle.py", folder)
    write_study(folder, study)
    output = crosstrain("run", "study.yaml", "--cores", "2", cwd=folder).stdout
    results = folder / "results/tiny"
    return output, read_rows(results / "runs.csv")[0], (results / "report.html").read_text("utf-8")


def rows_of(*arguments, cwd):
    return list(csv.DictReader(io.StringIO(command(*arguments, "--csv", cwd=cwd).stdout)))


def scores_of(*arguments, cwd):
    return json.loads(command("evaluate", *arguments, "--json", "-", cwd=cwd).stdout)["test"]


def assert_exports(folder, outputs, dtype):
    """Each export checks itself against the trained model before it is written."""
    for options in (*(["--framework", each] for each in BACKENDS), ["--format", "onnx"]):
        command("export", RUN, *options, "-o", "exported", cwd=folder)
        described = json.loads((folder / "exported/export.json").read_text("utf-8"))
        assert (described["outputs"], described["input"]["dtype"]) == (outputs, dtype)
    return described


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    return folder, *run_study(folder, language_study([ENCODER, HEAD], epochs=15))


@pytest.mark.xdist_group("language-commands")
def test_a_language_model_s_report_has_loss_perplexity_tokens_and_a_sample(language):
    _, output, row, page = language
    perplexity, loss = float(row["perplexity"]), float(row["test_loss"])
    assert perplexity == pytest.approx(math.exp(loss)) and perplexity < 12
    assert float(row["tokens_per_s"]) == pytest.approx(8 * float(row["samples_per_s"]))
    assert float(row["accuracy"]) > 0.2 and row["top5"] == row["rmse"] == ""
    assert f"perplexity (loss {loss:.2f})" in output and "tokens a second" in output
    assert "<h2>A sample</h2>" in page and "How attention ran in training" in page


@pytest.mark.xdist_group("language-commands")
def test_predict_continues_a_prompt_past_the_context(language):
    folder = language[0]
    (folder / "prompt.txt").write_text("owl the caf", encoding="utf-8")
    long = "Z" + " owl the caf" * 4
    prompts = "owl the caf", "prompt.txt", long
    typed, filed, cut = rows_of("predict", RUN, *prompts, "--tokens", 12, cwd=folder)
    assert cut["prompt"] == long
    assert typed == filed and len(typed["continuation"]) == 12
    assert typed["continuation"].startswith("é")
    for given, message in (("Zebra", "the character 'Z'"), ("promt.txt", "no such file")):
        assert message in command("predict", RUN, given, cwd=folder, succeeds=False).stderr


@pytest.mark.slow
@pytest.mark.xdist_group("language-commands")
def test_a_language_model_is_scored_on_other_text_and_exported(language):
    folder, _, row, _ = language
    text = (folder / "text.txt").read_text("utf-8")
    (folder / "end.txt").write_text(text[-round(0.2 * len(text)) :], "utf-8")
    for options in ([], ["--data", "end.txt", "--workers", 2]):
        found = scores_of(RUN, *options, cwd=folder)
        assert found["perplexity"] == pytest.approx(float(row["perplexity"]), 1e-5)
    described = assert_exports(folder, ["logits"], "int32")
    assert described["vocabulary"]["characters"] == "".join(sorted(set(text)))
    command("export", RUN, "--original", cwd=folder)


@pytest.mark.slow
def test_texts_are_classified_from_cached_features_and_timed_beside_their_original(tmp_path):
    study = topic_study([ENCODER, "token_mean", HEAD], epochs=20)
    frozen = {"extends": "base", "freeze": ["backbone"], "epochs": 2}
    study["experiments"] |= {
        "frozen": frozen,
        "cached": {"extends": "frozen", "cache_features": True},
    }
    *_, page = run_study(tmp_path, study | {"timing": {"budget": 0.1}})
    base, frozen, cached = read_rows(tmp_path / "results/tiny/runs.csv")
    assert float(base["accuracy"]) == 1
    assert float(cached["test_loss"]) == pytest.approx(float(frozen["test_loss"]), 1e-5)
    assert "original" in {
        row["framework"] for row in read_rows(tmp_path / "results/tiny/timing.csv")
    }
    assert "tokenizer.json, with 60 tokens" in page

    rows = rows_of("predict", RUN, "oak the", "cod a one", "table.csv", cwd=tmp_path)
    assert [row["class"] for row in rows[:4]] == ["trees", "fish", "birds", "fish"]
    assert scores_of(RUN, "--data", "table.csv", cwd=tmp_path)["samples"] == 45
    assert (
        "tokenizer.json" in assert_exports(tmp_path, ["logits", "probabilities"], "int32")["files"]
    )
    shutil.rmtree(tmp_path / "results/tiny/data")
    (tmp_path / "tokenizer.json").write_text((tmp_path / "tokenizer.json").read_text() + " ")
    assert "has changed" in command("predict", RUN, "oak", cwd=tmp_path, succeeds=False).stderr


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("regression"), np.random.default_rng(0)
    x = random.standard_normal((60, 2))
    table = np.c_[x, 300 + x @ [[5, 0], [1, -2]] + random.standard_normal((60, 2))]
    np.savetxt(folder / "prices.csv", table, "%.6f", ",", header="a,b,price,rent", comments="")
    study = tiny_study(layers=[HEAD], objective="regression", epochs=12)
    study["experiments"]["base"]["optimizer"] = {"name": "sgd", "lr": 0.2}
    columns = {"features": ["a", "b"], "label": ["price", "rent"]}
    study["datasets"]["toy"] = {"csv": "prices.csv", "columns": columns}
    return folder, table, *run_study(folder, study)


@pytest.mark.xdist_group("regression-commands")
def test_a_regression_reports_and_predicts_in_its_targets_own_units(regression):
    folder, table, output, row, page = regression
    assert 0.5 < float(row["mae"]) < float(row["rmse"]) < 1.5
    assert float(row["rmse"]) ** 2 == pytest.approx(float(row["test_loss"]))
    assert row["accuracy"] == row["perplexity"] == row["tokens_per_s"] == ""
    assert "RMSE on 12 test examples" in output and "Predicted against true values" in page
    weights = load_file(folder / RUN / "model.safetensors")
    expected = table[:, :2] @ weights["dense1.weight"].T + weights["dense1.bias"]
    rows = rows_of("predict", RUN, "prices.csv", cwd=folder)
    assert [each["target"] for each in rows[:2]] == ["price", "rent"]
    np.testing.assert_allclose([float(each["value"]) for each in rows], expected.ravel(), 1e-5)
    found, errors = scores_of(RUN, "--data", "prices.csv", cwd=folder), expected - table[:, 2:]
    assert found["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()), 1e-3)
    assert found["mae"] == pytest.approx(np.abs(errors).mean(), 1e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("regression-commands")
def test_a_regression_is_exported(regression):
    assert assert_exports(regression[0], ["predictions"], "float32")["targets"] == ["price", "rent"]
