"""A study with its own loss trains as a plain loop round the original does, however it is run."""

import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.group_lab import GroupLab
from harness.lab import FRAMEWORKS, Lab
from harness.support import tiny_study

from crosstrain.bundle import BACKENDS, import_lock
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.models.model import KINDS
from crosstrain.stages.check import check_experiment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own-loss")]
BOTH = ["numbers", "ids"]


def right(kind):
    return {"metrics": {"right": {"call": f"jobs_{kind}.py:right", "better": "higher"}}}


JOBS = {
    ("torch", "weighted"): (
        "Two",
        right("torch")
        | {
            "loss": {
                "call": "jobs_torch.py:weighted",
                "args": {"share": 0.5},
                "targets": ["label", "weights"],
            }
        },
    ),
    ("torch", "dice"): ("Two", {"loss": "jobs_torch.py:dice"}),
    ("torch", "paired"): ("Paired", {"loss": {"output": 0}}),
    ("torch", "tagger"): (
        "Tagger",
        {"model_inputs": {e: e for e in ("seen", "ids", "tags")}, "loss": {"output": "loss"}},
    ),
    ("torch", "second"): ({"call": "jobs_torch.py:Two", "output": 1}, right("torch")),
    ("keras", "penalised"): ("penalised", {}),
    ("keras", "compiled"): (
        "penalised",
        {
            "loss": {
                "call": "keras.losses:SparseCategoricalCrossentropy",
                "args": {"from_logits": True},
            }
        },
    ),
    ("keras", "dice"): (
        "named",
        right("keras")
        | {"model_inputs": {"x": "numbers", "words": "ids"}, "loss": "jobs_keras.py:dice"},
    ),
    ("paddle", "entropy"): ("Two", right("paddle") | {"loss": "paddle.nn:CrossEntropyLoss"}),
    ("paddle", "tagger"): ("Tagger", {"model_inputs": ["ids", "tags"], "loss": {"output": 1}}),
}
MIXING, REDUCING = [("torch", "paired")], [("torch", "dice"), ("keras", "dice")]
REFUSED = {
    "steps: this changes as the model runs": {"loss": "jobs_torch.py:Warming"},
    "has weights of its own, which would not be trained": {"loss": "jobs_torch.py:Learning"},
    r"loss: it gives the shape \(2,\) for a batch": {"loss": "jobs_torch.py:unreduced"},
    "the label 2 is not among the 2 classes of its logits, in example": {
        "loss": "jobs_torch.py:too_few"
    },
    r"jobs_torch.py:\d+: .*numpy": {"loss": "jobs_torch.py:in_numpy"},
    "it returns 2 tensors; choose one, as in `output: 0`": {},
    "loss.output: the model returns no 'loss'": {"loss": {"output": "loss"}},
}


def study_of(kind, model, experiment):
    options = model if isinstance(model, dict) else {"call": f"jobs_{kind}.py:{model}"}
    sizes = {"batch_size": 7, "eval_batch_size": 4, "shuffle": False, "model_inputs": BOTH}
    optimizer = {"name": "sgd", "lr": 0.2}
    study = tiny_study(layers=[{kind: options}], optimizer=optimizer, **sizes | experiment)
    return study | {"datasets": {"toy": {"call": "examples.py:examples"}}}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("own-loss"))
    shutil.copytree(Path(__file__).with_name("originals"), lab.folder, dirs_exist_ok=True)
    studies, plain = {job: study_of(job[0], *JOBS[job]) for job in JOBS}, {}
    files = {job: lab.import_model(lab.config(study)) for job, study in studies.items()}
    for experiment in REFUSED.values():
        lab.import_model(lab.config(study_of("torch", "Two", experiment)))
    printed = lab.run()
    assert all(each.record.exists() for each in files.values()), printed
    for kind in ("torch", "keras", "paddle"):
        names = (name for own, name in JOBS if own == kind)
        run_script(Target(KINDS[kind].backend), "plain_loop.py", kind, *names, cwd=lab.folder)
        found = json.loads((lab.folder / f"plain_{kind}.json").read_text())
        plain |= {(kind, name): each for name, each in found.items()}
    return SimpleNamespace(lab=lab, studies=studies, files=files, plain=plain, printed=printed)


def assert_like_plain(imported, outcomes):
    for (job, *how), outcome in outcomes.items():
        plain, scores = imported.plain[job], dict(outcome.evaluation.test)
        np.testing.assert_allclose(outcome.losses, plain["losses"], 1e-5, err_msg=f"{job} {how}")
        found = [scores[name] for name in ("loss", "right") if name in scores]
        np.testing.assert_allclose(found, plain["scores"], 1e-5, err_msg=f"{job} {how}")


@pytest.mark.parametrize("framework", BACKENDS)
def test_every_framework_matches_the_plain_loop_with_threads_and_micro_batches(imported, framework):
    lab, outcomes = imported.lab, {}
    for job, study in imported.studies.items():
        for parts in (1,) if job in MIXING + REDUCING else (1, 3):
            config = lab.config(study, micro_batches=parts)
            outcomes[job, parts] = lab.train(config, framework, evaluate=True)
    lab.run()
    assert_like_plain(imported, outcomes)


@pytest.mark.parametrize("framework", BACKENDS)
def test_workers_match_the_plain_loop_even_with_an_empty_share(imported, framework):
    team, outcomes = GroupLab.beside(imported.lab), {}
    team._count += 100 * BACKENDS.index(framework)
    for job in (*REDUCING, ("torch", "tagger"), ("torch", "weighted"), ("keras", "penalised")):
        config = team.config(imported.studies[job], distribute={"workers": 3})
        outcomes[job,] = team.train(config, framework, evaluate=True)
    team.run()
    assert_like_plain(imported, outcomes)


def test_parity_holds_for_each_loss_and_sees_a_wrong_sum(imported):
    lab = imported.lab
    records = [lab.compare(lab.config(study)) for study in imported.studies.values()]
    wrong = lab.compare(lab.config(imported.studies["torch", "dice"]), patch=("doubled_batch_sum",))
    lab.run()
    assert [each().outcome for each in records] == ["holds"] * len(JOBS)
    assert wrong().outcome == "fails"


@pytest.mark.parametrize(
    ("job", "change", "message"),
    [
        (MIXING[0], {"distribute": {"workers": 2}}, r"workers: .*jobs_torch.py:\d+.* mixes"),
        (MIXING[0], {"micro_batches": 2}, "micro_batches: .* mixes"),
        *((job, {"micro_batches": 2}, "micro_batches: .* not a mean") for job in REDUCING),
    ],
)
def test_a_loss_that_cannot_be_divided_so_is_refused(imported, job, change, message):
    config = imported.lab.config(imported.studies[job], **change)
    manifest = read_manifest(imported.lab.shared(config, "paddle", 0)["data"], config)
    with pytest.raises(CrosstrainError, match=message):
        check_experiment(config, manifest, Graph.read(imported.files[job].folder / "graph.json"))


@pytest.mark.parametrize("message", REFUSED)
def test_a_faulty_loss_is_refused_by_name(imported, message):
    assert re.search(message, imported.printed)


def test_typed_layers_take_a_loss_in_the_framework_of_its_file(imported):
    lab, loss = imported.lab, {"call": "jobs_paddle.py:rebuilt", "targets": ["numbers"]}
    study = study_of("paddle", "Two", {"model_inputs": ["numbers"], "loss": loss, "epochs": 1})
    study["models"]["net"]["layers"] = [{"dense": {"units": 5}}]
    lab.import_model(lab.config(study))
    lab.run()
    start, trained = (lab.train(lab.config(study, epochs=n), "tensorflow") for n in (0, 1))
    lab.run()
    weight, bias = (start.weights[f"dense1.{name}"] for name in ("weight", "bias"))
    x = next(runpy.run_path(lab.folder / "examples.py")["batches"]("train", 7))["numbers"]
    assert trained.losses[0] == pytest.approx(np.mean((x @ weight.T + bias - x) ** 2), 1e-5)
    assert trained.losses[-1] < trained.losses[0]


def test_a_hugging_face_model_takes_keywords_and_returns_its_loss(imported):
    lab, lock = imported.lab, import_lock("torch")
    inputs = {"labels": "tags", "input_ids": "ids", "attention_mask": "seen"}
    model = {"call": "jobs_torch.py:bert", "lock": str(lock)}
    config = lab.config(
        study_of("torch", model, {"model_inputs": inputs, "loss": {"output": "loss"}})
    )
    lab.import_model(config)
    lab.run()
    outcomes = {
        (("torch", "bert"), name): lab.train(config, name, evaluate=True) for name in FRAMEWORKS
    }
    lab.run()
    run_script(Target("torch"), "plain_loop.py", "torch", "bert", cwd=lab.folder, lock=lock)
    imported.plain["torch", "bert"] = json.loads((lab.folder / "plain_torch.json").read_text())[
        "bert"
    ]
    assert_like_plain(imported, outcomes)


def test_mixed_precision_stays_near_float32(imported):
    lab, jobs = imported.lab, [("torch", name) for name in ("weighted", "dice", "paired")]
    configs = {job: lab.config(imported.studies[job], precision="mixed_bfloat16") for job in jobs}
    outcomes = {job: lab.train(config, "torch", evaluate=True) for job, config in configs.items()}
    lab.run()
    for job, outcome in outcomes.items():
        np.testing.assert_allclose(outcome.losses, imported.plain[job]["losses"], 0.05)
        assert outcome.losses != pytest.approx(imported.plain[job]["losses"], 1e-6)


def test_cached_features_change_no_loss(imported):
    lab, own = imported.lab, {"model_inputs": ["numbers"], "loss": "jobs_torch.py:entropy"}
    study = study_of("torch", "Two", own | {"freeze": ["backbone"]})
    backbone = {"call": "torch.nn:Linear", "args": {"in_features": 5, "out_features": 4}}
    study["models"]["net"]["layers"] = [{"torch": backbone}, {"dense": {"units": "classes"}}]
    lab.import_model(lab.config(study))
    lab.run()
    plain, cached = (
        lab.train(lab.config(study, cache_features=e), "paddle") for e in (False, True)
    )
    lab.run()
    assert "cached_features" in cached.record.marks
    np.testing.assert_allclose(cached.losses, plain.losses, 1e-6)
