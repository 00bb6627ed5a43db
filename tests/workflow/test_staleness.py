"""No edit, accident or upgrade leaves an old answer standing, or costs a finished run."""

import json
import os
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from harness.gpus import stand_in_gpus
from harness.support import (
    TOOLS,
    copy_repository,
    crosstrain,
    read_rows,
    run,
    tiny_study,
    trained,
    write_npz,
    write_study,
)
from safetensors.numpy import load_file

from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import load_study

RUNS = "results/tiny/runs"
ONE_THREAD = {"execution": {"threads": 1}}


def invoke(folder, *options, **how):
    return crosstrain("run", "study.yaml", *options, cwd=folder, **how).stdout


@pytest.mark.slow
def test_a_run_that_starts_from_another_is_remade_after_it(tmp_path):
    write_npz(tmp_path / "data.npz")
    study = tiny_study(keep_checkpoints=1, **ONE_THREAD)
    own = study["experiments"]["base"]
    checkpoint = "results/tiny/checkpoints/base/paddle/seed0/any/step-00000003.safetensors"
    study["experiments"] = {
        "scored": own | {"weights": f"{RUNS}/base/paddle/seed0/model.safetensors", "epochs": 0},
        "continued": {"extends": "base", "resume_from": checkpoint},
        "base": own,
    }
    losses = set()
    for lr in (0.01, 0.03):
        own["optimizer"] = {"name": "adam", "lr": lr}
        write_study(tmp_path, study)
        invoke(tmp_path)
        rows = read_rows(tmp_path / "results/tiny/runs.csv")
        assert len({row["test_loss"] for row in rows}) == 1 < len(rows)
        losses.add(rows[0]["test_loss"])
    assert len(losses) == 2
    assert "Nothing to be done" in invoke(tmp_path)

    summary = json.loads((tmp_path / "results/tiny/summary.json").read_text())
    assert ("continued", "base") in {(c["first"], c["second"]) for c in summary["comparisons"]}

    own["weights"] = f"{RUNS}/scored/paddle/seed0/model.safetensors"
    write_study(tmp_path, study)
    assert "in a cycle: scored -> base -> scored" in invoke(tmp_path, succeeds=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_npz(folder / "data.npz")
    write_study(folder, tiny_study(**ONE_THREAD))
    assert "the runs will add up to" in invoke(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "study")


on_the_finished_study = pytest.mark.xdist_group("staleness")


@on_the_finished_study
def test_any_result_that_is_cut_short_is_made_again(folder):
    results = folder / "results/tiny"
    own = results / "runs/base/paddle/seed0"
    files = [own / name for name in ("model.safetensors", "run.json", "steps.csv")]
    files += [own / "evaluation.json", results / "report.html", *results.glob("data/*/test-im*")]
    whole = {file: file.read_bytes() for file in files}
    for file, content in whole.items():
        file.write_bytes(content[: len(content) // 2])
        with chdir(folder):
            assert Plan(load_study(Path("study.yaml")), "").pending(), file
        file.write_bytes(content)
    for file, content in whole.items():
        file.write_bytes(content[: len(content) // 2])
    assert not trained(invoke(folder))
    for file in (files[0], files[2], files[5]):
        assert file.read_bytes() == whole[file]
    assert files[4].read_text().rstrip().endswith("</html>")


@on_the_finished_study
@pytest.mark.parametrize("stage", ["prepare", "train"])
def test_a_file_that_changes_after_planning_is_not_stored_under_the_old_key(folder, stage):
    shutil.copy(folder / RUNS / "base/paddle/seed0/model.safetensors", folder / "w.safetensors")
    write_study(folder, tiny_study(weights="w.safetensors", **ONE_THREAD))
    planned = invoke(folder, "--fresh", "--dry-run", "--printshellcmds", "--quiet", "host")
    (job,) = re.findall(rf"\.crosstrain/jobs/{stage}-\w+\.json", planned)
    if stage == "prepare":
        write_npz(folder / "data.npz", seed=1)
    else:
        content = (folder / "w.safetensors").read_bytes()
        (folder / "w.safetensors").write_bytes(content[:-4] + bytes(4))
    for stamp in folder.rglob(f"{stage}.stamp"):
        stamp.unlink()
    output = crosstrain("stage", job, cwd=folder, succeeds=False).stdout
    assert "changed after the study was planned" in output
    assert not list(folder.rglob(f"{stage}.stamp"))


@on_the_finished_study
@pytest.mark.slow
def test_replacing_results_is_announced_with_a_way_back_that_works(folder):
    steps = folder / RUNS / "base/paddle/seed0/steps.csv"
    before = steps.read_bytes()
    shutil.copy(folder / "study.yaml", folder / "other.yaml")
    write_study(folder / "elsewhere", tiny_study(**ONE_THREAD) | {"seeds": [5]})
    output = crosstrain("run", "elsewhere/study.yaml", "--dry-run", cwd=folder).stdout
    assert "another study with the same name" in output

    output = invoke(folder, "--set", "max_steps=2", "--until", "train")
    (line,) = re.findall(r"(?m)^replacing 1 finished run .*base/paddle/seed0.*", output)
    assert steps.read_bytes() != before
    back = shlex.split(re.search("`crosstrain (.*)`", line)[1])
    assert not trained(crosstrain(*back, "--until", "train", cwd=folder).stdout)
    assert steps.read_bytes() == before


@on_the_finished_study
def test_a_study_that_cannot_fit_on_the_disk_stops_before_training(folder):
    changes = ("epochs=1000000000000", "keep_checkpoints=all")
    output = invoke(folder, *(f"--set={change}" for change in changes), succeeds=False)
    assert re.search(r"will add up to [\d.]+ PB .* lower keep_checkpoints", output)
    assert not trained(output)


@on_the_finished_study
def test_the_prepared_data_records_the_pillow_that_decoded_it(folder):
    import PIL

    (manifest,) = folder.glob("results/tiny/data/*/manifest.json")
    assert json.loads(manifest.read_text())["versions"]["pillow"] == PIL.__version__


@on_the_finished_study
@pytest.mark.slow
def test_an_upgrade_changes_no_key_and_never_pools_its_timings(folder, tmp_path):
    tree = copy_repository(tmp_path / "tree")
    package = tree / "src/crosstrain"

    def edit(pattern, old, new):
        (file,) = (f for f in package.rglob(pattern) if old in f.read_text())
        file.write_text(file.read_text().replace(old, new, 1))

    edit("*.py", "stopped on request", "stopped as asked")
    edit("*.py", "every image is broken", "no image can be read")
    edit("*.py", "    shuffle: bool = True\n", "    shuffle: bool = True\n    novel: int = 3\n")
    (package / "models/layers/novel.py").write_text(
        "from crosstrain.models.layer import Layer\nclass Novel(Layer):\n    kind = 'novel'\n"
    )
    shutil.copytree(package / "backends/paddle", package / "backends/novel")
    with (tree / "envs/paddle-gpu.txt").open("a") as lock:
        lock.write("novel==1.0\n")

    def upgraded(*options):
        variables = os.environ | {"PYTHONPATH": str(tree / "src")}
        command = [TOOLS / "crosstrain", "run", "study.yaml", *options]
        return run(command, cwd=folder, env=variables).stdout

    def stored_keys():
        return {f: json.loads(f.read_text())["key"] for f in folder.glob("results/**/*.stamp")}

    keys = stored_keys()
    output = upgraded()
    assert not trained(output)
    assert keys and stored_keys() == keys
    assert len([line for line in output.splitlines() if "--fresh" in line]) == 1
    assert "--fresh" in (folder / "results/tiny/report.html").read_text()

    assert trained(upgraded("--set", "seeds=[0,1]")) == {"base/paddle/seed1"}
    group = json.loads((folder / "results/tiny/summary.json").read_text())["experiments"]["base"]
    assert group["paddle"]["accuracy"]["seeds"] == [0, 1]
    assert group["paddle"]["samples_per_s"]["seeds"] == [1]


@pytest.mark.slow
def test_parity_on_a_cpu_does_not_vouch_for_a_run_on_a_gpu(tmp_path):
    write_npz(tmp_path / "data.npz")
    write_study(tmp_path, tiny_study(("paddle", "tensorflow"), **ONE_THREAD))
    invoke(tmp_path, "--until", "parity")
    assert "\nparity " not in invoke(tmp_path, "--dry-run")
    assert "\nparity " in invoke(tmp_path, "--dry-run", env=stand_in_gpus(tmp_path, 1))


@pytest.mark.slow
def test_ten_times_the_epochs_writes_ten_times_the_bytes(tmp_path):
    write_npz(tmp_path / "data.npz", train=16)
    layers = ["global_avg_pool", {"dense": {"units": "classes"}}]
    study = tiny_study(layers=layers, epochs=50, keep_checkpoints="all", **ONE_THREAD)
    study["experiments"]["long"] = {"extends": "base", "epochs": 500}
    write_study(tmp_path, study)
    invoke(tmp_path, "--until", "train")
    short, long = (tmp_path / "results/tiny/checkpoints" / name for name in ("base", "long"))
    sizes = [sum(f.stat().st_size for f in each.rglob("*.*")) for each in (short, long)]
    assert 7 < sizes[1] / sizes[0] < 11

    # Any of them resumes alone, and beside its journal it has the earlier rows too.
    (middle,) = long.rglob("step-00000250.safetensors")
    shutil.copy(middle, tmp_path / "alone.safetensors")
    beside = shutil.copytree(middle.parent, tmp_path / "copy") / middle.name
    for name, file in (("alone", "alone.safetensors"), ("beside", str(beside))):
        study["experiments"][name] = {"extends": "long", "keep_checkpoints": 1, "resume_from": file}
    write_study(tmp_path, study)
    invoke(tmp_path, "--until", "train")
    runs = {name: tmp_path / RUNS / name / "paddle/seed0" for name in ("long", "alone", "beside")}
    losses = {name: [r["loss"] for r in read_rows(f / "steps.csv")] for name, f in runs.items()}
    assert losses["beside"] == losses["long"]
    assert losses["alone"] == losses["long"][250:]
    weights = [load_file(folder / "model.safetensors") for folder in runs.values()]
    assert all((each["dense1.weight"] == weights[0]["dense1.weight"]).all() for each in weights)
    output = crosstrain("predict", "alone.safetensors", "data.npz", cwd=tmp_path).stdout
    assert "probability" in output
