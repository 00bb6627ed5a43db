"""Models of tokens from each source, with and without padding."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.lab import Lab, assert_same_training
from harness.texts import language_study, topic_study, write_all

from crosstrain.bundle import BACKENDS
from crosstrain.results.records import ImportRecord

ORIGINALS = Path(__file__).with_name("originals")
HEAD = {"dense": {"units": "classes"}}
SGD = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}}


def encoder(kind, **args):
    return {kind: {"call": f"in_{kind}.py:Encoder", "args": {"tokens": 60, "rate": 0.2} | args}}


def kinds():
    for kind in ("paddle", "keras", "torch"):
        marks = [] if kind == "paddle" else [pytest.mark.slow]
        yield pytest.param(kind, marks=[*marks, pytest.mark.xdist_group(f"text-{kind}")])


@pytest.fixture(scope="module", params=list(kinds()))
def imported(request, tmp_path_factory):
    kind, lab = request.param, Lab(tmp_path_factory.mktemp("texts"))
    shutil.copy(ORIGINALS / f"in_{kind}.py", lab.folder)
    write_all(lab.folder)
    studies = {
        "topics": topic_study([encoder(kind), "token_mean", HEAD], **SGD),
        "language": language_study([encoder(kind), HEAD], **SGD),
        "small table": topic_study([encoder(kind, tokens=41), "token_mean", HEAD]),
        "few positions": language_study([encoder(kind, positions=5), HEAD]),
    }
    configs = {name: lab.config(study) for name, study in studies.items()}
    files = {name: lab.import_model(config) for name, config in configs.items()}
    return SimpleNamespace(kind=kind, lab=lab, configs=configs, files=files, printed=lab.run())


def assert_proven(files, printed):
    assert files.record.exists(), printed
    assert ImportRecord.read(files.record).proof("").failure is None


def test_the_proof_holds_and_tokens_that_do_not_fit_are_refused(imported):
    assert_proven(imported.files["topics"], imported.printed)
    assert "has 60 tokens, and ids from 41 up are past the model's table" in imported.printed
    assert "context is 8 tokens, and the model has only 5 positions" in imported.printed
    # Only the PyTorch one has no causal mask.
    assert ("the model sees its targets" in imported.printed) == (imported.kind == "torch")
    if imported.kind != "torch":
        assert_proven(imported.files["language"], imported.printed)


@pytest.mark.slow
def test_it_trains_alike_everywhere_with_its_dropout_and_counted_padding_is_caught(imported):
    lab, config = imported.lab, imported.configs["topics"]
    first, *others = (lab.train(config, framework) for framework in BACKENDS)
    probe = lab.probe(config)
    sound, faulty = (lab.against(probe, config, each) for each in (None, ["padding_in_the_mean"]))
    printed = lab.run()
    assert first.files.record.exists(), printed
    for other in others:
        assert_same_training(other, first.losses, first.weights)
    assert "its own dropout" in first.record.attention[0]
    assert (sound().outcome, faulty().failure.layer) == ("holds", "token_mean1")


SMALL = {"vocab_size": 60, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": {"vocab_size": 60, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "llama": SMALL | {"num_key_value_heads": 1, "intermediate_size": 24},
    "bert": SMALL | {"intermediate_size": 24, "pad_token_id": 1},
    "distilbert": {"vocab_size": 60, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
}


@pytest.mark.slow
def test_hugging_face_models_match_their_originals_and_hold_parity(tmp_path):
    lab, configs = Lab(tmp_path), []
    write_all(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": name} | config))

    def layer(name, head, **args):
        options = {"model": f"./{name}", "pretrained": False, "head": head, "args": args}
        return [{"huggingface": options}]

    configs += [lab.config(language_study(layer(n, "language_model"))) for n in ("gpt2", "llama")]
    configs += [lab.config(topic_study(layer(n, "classification"))) for n in ("gpt2", "distilbert")]
    configs += [lab.config(topic_study([*layer("bert", "none"), "first_token", HEAD]))]
    imports = list(map(lab.import_model, configs))
    short = layer("llama", "language_model", max_position_embeddings=6)
    lab.import_model(lab.config(language_study(short)))
    printed = lab.run()
    assert "context is 8 tokens, and the model has only 6 positions" in printed
    assert "depends on the tokens after it" not in printed
    for files in imports:
        assert_proven(files, printed)
    lab.reference = "torch"
    records = [lab.compare(config) for config in configs]
    printed = lab.run()
    assert [read().outcome for read in records] == ["holds"] * len(configs), printed
