import pytest
from harness.support import crosstrain, write_npz

from crosstrain.study.loading import load_study

STUDY = """
name: @
hardware: @
frameworks: [paddle]
seeds: [010]
datasets: {@: {npz: @}}
models: {@: {layers: [flatten, {dense: {name: @, units: classes}}]}}
experiments:
  @: {dataset: @, model: @, optimizer: {name: sgd, lr: 1e-3}, batch_size: 0x10, epochs: 1}
  child:
    extends: @
"""


def load(folder, text, more=""):
    (folder / "study.yaml").write_text(STUDY.replace("@", text) + more)
    return load_study(folder / "study.yaml")


@pytest.mark.parametrize("text", ["01", "1.10", "1e3", "0x10", "1_000", "+1", "0o7"])
def test_text_arrives_as_typed_and_numbers_stay_numbers(tmp_path, text):
    more = f"""
    freeze: {text}
    weights: {text}
    execution: {{resources: {{slurm_account: {text}, mem_mb: 1_000}}}}
    distribute: {{launcher: spark, spark: {{master: local, conf: {{a: {text}}}}}}}
    """
    loaded = load(tmp_path, text, more)
    parent, child = loaded.configs
    experiment = child.experiment
    assert {
        *(loaded.study.name, loaded.study.hardware, parent.name, str(child.dataset.npz)),
        *(experiment.dataset, experiment.model, *experiment.freeze, str(experiment.weights.file)),
        child.model.layers[1].layer.name,
        experiment.distribute.spark.conf["a"],
        experiment.execution.resources["slurm_account"],
    } == {text}
    numbers = (*loaded.study.seeds, experiment.batch_size, experiment.optimizer.lr)
    assert list(map(str, numbers)) == ["10", "16", "0.001"]
    assert experiment.execution.resources["mem_mb"] == 1000


@pytest.mark.parametrize("digest", ["0" * 63 + "1", "1" * 60 + "e999"])
def test_a_checksum_that_looks_like_a_number_is_kept(tmp_path, digest):
    study = STUDY.replace("npz: @", f"npz: a, url: 'http://127.0.0.1/a', sha256: {digest}")
    (tmp_path / "study.yaml").write_text(study.replace("@", "a"))
    assert load_study(tmp_path / "study.yaml").configs[0].dataset.sha256 == digest


def test_an_experiment_can_be_called_true(tmp_path):
    loaded = load(tmp_path, "a", "  true: {extends: a}\n  last: {extends: true}\n")
    assert [config.name for config in loaded.configs] == ["a", "child", "true", "last"]


def test_a_sweep_names_text_as_typed_and_numbers_by_value(tmp_path):
    sweep = "    sweep: {dataset.npz: [01, 1], optimizer.lr: [1e-3, 0.001]}"
    assert [(s.name, str(s.dataset.npz)) for s in load(tmp_path, "a", sweep).configs[1:]] == [
        ("child,dataset.npz=01,optimizer.lr=0.001", "01"),
        ("child,dataset.npz=1,optimizer.lr=0.001", "1"),
    ]


def test_set_reaches_the_workflow_as_typed(tmp_path):
    load(tmp_path, "a")
    write_npz(tmp_path / "data.npz")
    (tmp_path / "data.npz").rename(tmp_path / "01")
    changes = ["--set", "name=1.10", "--set", "datasets.a.npz=01"]
    done = crosstrain("run", "study.yaml", *changes, "--dry-run", "-p", cwd=tmp_path)
    jobs = "".join(job.read_text() for job in (tmp_path / ".crosstrain/jobs").iterdir())
    assert '"results": "results/1.10"' in jobs, done.stdout
    assert '"npz": "01"' in jobs
