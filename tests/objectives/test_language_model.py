"""The shipped GPT, made small: its trace against the oracle, and this field's faults."""

import json
import math
from types import SimpleNamespace

import pytest
from harness.group_lab import GroupLab
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import REPOSITORY, read_rows, run
from harness.texts import language_study, write_all
from harness.trained_run import python_of
from safetensors.numpy import load_file

from crosstrain.bundle import BACKENDS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("language-model")]

ARGS = {"vocabulary": "classes", "context": 8, "width": 16, "heads": 2, "depth": 2}
GPT = {"torch": {"call": f"{REPOSITORY}/config/studies/gpt.py:GPT", "args": ARGS}}
OPTIMIZER = {"name": "adamw", "lr": 0.01, "beta2": 0.99, "epsilon": 1e-5, "clip_norm": 0.9}
OPTIMIZER |= {"weight_decay": 0.1, "weight_decay_on": "matrices"}
OPTIMIZER |= {"schedule": {"name": "cosine", "floor": 0.1, "warmup": 2}}
STUDY = language_study([GPT], optimizer=OPTIMIZER, shuffle=False, epochs=2, micro_batches=3)
FAULTS = {
    "the_other_gelu": ("layer_output", "backbone.blocks.0.gelu"),
    "mask_leaking_one_token": ("layer_output", "backbone.blocks.0"),
    "attention_scaled_by_the_width": ("layer_output", "backbone.blocks.0"),
    "untied_weights": ("gradient", "backbone.tokens"),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("gpt"))
    write_all(lab.folder)
    oracle = [python_of("torch-import"), "-B", REPOSITORY / "tests/reference/text_oracle.py"]
    run([*oracle, json.dumps(STUDY), lab.folder], cwd=lab.folder)
    lab.import_model(config := lab.config(STUDY))
    printed, trained = lab.run(), {}
    team = GroupLab.beside(lab)
    for framework in BACKENDS:
        for preset in PRESETS:
            alone = lab.config(STUDY, execution={"preset": preset})
            trained[framework, preset] = lab.train(alone, framework, evaluate=True)
        both = team.config(STUDY, distribute={"workers": 2})
        trained[framework, "two workers"] = team.train(both, framework, evaluate=True)
        begun = lab.train(lab.config(STUDY, checkpoint_every=4, keep_checkpoints="all"), framework)
        start = str(begun.checkpoints / "step-00000004.safetensors")
        trained[framework, "resumed"] = lab.train(lab.config(STUDY, resume_from=start), framework)
    probe = lab.probe(config)
    records = {
        name: lab.against(probe, config, framework=name) for name in set(BACKENDS) - {lab.reference}
    }
    records |= {fault: lab.against(probe, config, [fault]) for fault in FAULTS}
    mixed = lab.config(STUDY, precision="mixed_bfloat16")
    records["mixed"] = lab.against(lab.probe(mixed), mixed, framework="torch")
    printed += lab.run() + team.run()
    return SimpleNamespace(folder=lab.folder, trained=trained, records=records, printed=printed)


@pytest.mark.parametrize("how", [*PRESETS, "two workers"])
@pytest.mark.parametrize("framework", BACKENDS)
def test_it_matches_the_oracle_with_clipping_and_micro_batches(found, framework, how):
    outcome = found.trained[framework, how]
    assert outcome.files.evaluation.exists(), found.printed
    expected = json.loads((found.folder / "expected.json").read_text())
    assert 0 < expected["clipped_steps"] < len(expected["step_losses"])
    final = load_file(found.folder / "final.safetensors")
    assert_same_training(outcome, expected["step_losses"], final)
    assert outcome.record.placement.workers == 1 + (how not in PRESETS)
    test = outcome.evaluation.test
    assert (test.loss, test.accuracy) == pytest.approx(
        (expected["test_loss"], expected["accuracy"]), 1e-5
    )
    assert test.perplexity == pytest.approx(math.exp(test.loss))
    for row in read_rows(outcome.files.epochs):
        assert float(row["train_perplexity"]) == pytest.approx(math.exp(float(row["train_loss"])))


@pytest.mark.parametrize("framework", BACKENDS)
def test_a_resumed_run_ends_in_the_same_bytes_and_says_how_attention_ran(found, framework):
    whole, resumed = (found.trained[framework, how] for how in ("tuned", "resumed"))
    assert resumed.files.model.read_bytes() == whole.files.model.read_bytes()
    (kernel,) = whole.record.attention
    assert kernel.startswith("fused") == (framework == "torch")
    assert whole.evaluation.sample == found.trained["torch", "stock"].evaluation.sample


def test_parity_holds_in_each_framework_and_in_mixed_precision(found):
    assert found.records["mixed"]().outcome == "holds"
    assert [read().outcome for name, read in found.records.items() if name in BACKENDS] == [
        "holds"
    ] * 3


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_at_its_layer(found, fault):
    failure = found.records[fault]().failure
    assert (failure.quantity.removesuffix("_float64"), failure.layer) == FAULTS[fault]
