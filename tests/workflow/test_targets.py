"""What a Snakemake user asks of any workflow: a file by its path, the graph, and the report."""

import json
import re
import shutil
import zipfile

import pytest
from harness.support import (
    REPOSITORY,
    TOOLS,
    crosstrain,
    read_rows,
    run,
    snakemake,
    tiny_study,
    trained,
    write_npz,
    write_study,
)

RUN = "results/tiny/runs/{}/paddle/seed{}/{}"
RULES = {"environment", "prepare", "model", "check", "train", "evaluate", "report", "default"}


@pytest.fixture
def folder(tmp_path):
    study = tiny_study(seeds=(0, 1), execution={"threads": 1})
    study["experiments"]["wild"] = {"extends": "base", "optimizer": {"name": "sgd", "lr": 1e30}}
    write_study(tmp_path, study)
    write_npz(tmp_path / "data.npz")
    return tmp_path


def labels(drawing):
    return re.findall(r'label = "(\w+)', drawing)


def ask(folder, *targets, **how):
    return snakemake(folder, "--", *targets, **how).stdout


@pytest.mark.slow
def test_a_file_is_made_by_its_path_and_a_finished_study_has_its_graph_and_report(folder):
    before = labels(snakemake(folder, "--dag").stdout)
    assert set(before) == RULES
    assert before.count("train") == 4

    assert trained(ask(folder, RUN.format("base", 1, "model.safetensors"))) == {"base/paddle/seed1"}
    made = {file.name for file in folder.glob("results/tiny/runs/**/*.json")}
    assert made == {"run.json"}

    assert trained(ask(folder)) == {"base/paddle/seed0"}
    statuses = [row["status"] for row in read_rows(folder / "results/tiny/runs.csv")]
    assert statuses == ["ok", "ok", "diverged", "diverged"]
    assert sorted(labels(snakemake(folder, "--dag").stdout)) == sorted(before)

    snakemake(folder, "--report", folder / "report.zip")
    held = {name.rpartition("/")[2] for name in zipfile.ZipFile(folder / "report.zip").namelist()}
    assert {"report.html", "runs.csv"} <= held

    # What stands in for a diverged run's model says so, and is taken for no model.
    marker = folder / RUN.format("wild", 0, "model.safetensors")
    assert json.loads(marker.read_text())["status"] == "diverged"
    assert "diverged" in crosstrain("evaluate", marker, cwd=folder, succeeds=False).stdout


@pytest.mark.slow
def test_the_summary_and_the_rule_graph_show_the_whole_study_before_and_after(folder):
    def plans():
        rows = (line.split("\t") for line in snakemake(folder, "--summary").stdout.splitlines())
        return {row[0]: row[-1] for row in rows if row[0].endswith("model.safetensors")}

    models = [RUN.format(e, seed, "model.safetensors") for e in ("base", "wild") for seed in (0, 1)]
    for expected in ("update pending", "no update"):
        assert plans() == dict.fromkeys(models, expected)
        assert set(labels(snakemake(folder, "--rulegraph").stdout)) == RULES
        ask(folder)


@pytest.mark.slow
def test_a_file_that_only_some_studies_have_is_a_target_too(folder):
    assert trained(ask(folder, RUN.format("base", 0, "mistakes.npy"))) == {"base/paddle/seed0"}
    (images,) = folder.glob("results/tiny/data/*/train-images.npy")
    images.unlink()
    assert not trained(ask(folder, images.relative_to(folder)))
    assert images.exists()


@pytest.mark.slow
def test_a_run_that_the_study_lacks_is_named(folder):
    said = ask(folder, RUN.format("base", 7, "run.json"), succeeds=False)
    assert "seed7: the study has no such `train` job" in said


@pytest.mark.slow
def test_the_catalogues_commands_run_its_own_study(tmp_path):
    shutil.copytree(REPOSITORY / ".test/config", tmp_path / "config")
    command = [TOOLS / "snakemake", "-s", "workflow/Snakefile", "-c", "2", "-d", tmp_path]
    drawing = run([*command, "--forceall", "--rulegraph"], cwd=REPOSITORY).stdout
    assert set(labels(drawing)) == RULES - {"default"} | {"all", "probe", "parity"}
    run(command, cwd=REPOSITORY)
    assert [row["status"] for row in read_rows(tmp_path / "results/catalogue/runs.csv")] == [
        "ok"
    ] * 2
