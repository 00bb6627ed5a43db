"""Pins and tokenizers, against a hub whose branch moves."""

import json
import shutil
from pathlib import Path

import pytest
from harness.hub import NAME, serving
from harness.support import write_study
from harness.texts import topic_study, write_table
from huggingface_hub import constants, hf_api

from crosstrain import hub
from crosstrain.data.padding import own_padding
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Placement
from crosstrain.models.hub_model import HubModel
from crosstrain.pipeline.plan import Plan
from crosstrain.results.records import ImportRecord
from crosstrain.results.stamps import write_stamp
from crosstrain.study.loading import load_study

MODEL = HubModel(NAME)


def tokenizer(*tokens, **more):
    vocabulary = {token: n for n, token in enumerate(("[UNK]", *tokens))}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    return json.dumps(spec | {"model": model} | more).encode()


def version(*tokens):
    weights = " ".join(tokens).encode()
    return {
        "config.json": b"{}",
        "model.safetensors": weights,
        "tokenizer.json": tokenizer(*tokens),
    }


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_fetched", {})
    write_table(tmp_path / "table.csv", 45)
    with serving() as found:
        template = found.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", found.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", found.address)
        yield found


def plan_of(named=None, **layer):
    study = topic_study([{"huggingface": {"model": NAME} | layer}], named)
    return Plan(load_study(write_study(Path(), study)), "")


def prepared(plan):
    """Run the jobs up to `prepare`, as the workflow would, and give the vocabulary."""
    (planned,) = plan.of_stage("prepare")
    for each in plan.of_stage("download"):
        if each.is_pending:
            each.spec.job.run(Placement())
    files = planned.spec.job.run(Placement())
    write_stamp(planned.spec.stamp, planned.spec.key, planned.spec.content, files)
    return read_manifest(planned.spec.job.folder).vocabulary


def test_a_pin_is_followed_when_the_cache_holds_another_commit(server, tmp_path):
    server.push(version("owl"))
    hub.fetch(MODEL, None)
    pin = hub.pin_of(MODEL)
    shutil.rmtree(tmp_path / "cache")
    server.push(version("cod"))
    assert (hub.fetch(MODEL, None) / "model.safetensors").read_bytes() == b"cod"
    assert hub.cached(MODEL, pin) is None

    assert (hub.fetch(MODEL, pin) / "model.safetensors").read_bytes() == b"owl"
    assert hub.pin_of(MODEL) == pin
    # Another study, which has no pin, keeps what it had.
    assert (hub.fetch(MODEL, None) / "model.safetensors").read_bytes() == b"cod"
    with pytest.raises(CrosstrainError, match="are not those that this study read"):
        hub.fetch(MODEL, pin.model_copy(update={"files": {"model.safetensors": "0" * 64}}))


def test_a_refusal_keeps_the_hubs_own_words(server):
    with pytest.raises(CrosstrainError, match=r"(?s)403.*has not let you in"):
        hub.fetch(HubModel("someone/gated", "a" * 40), None)


def test_a_models_own_tokenizer_is_the_default_at_its_revision(server):
    old = server.push(version("owl"), branch="old")
    server.push(version("owl", "cod"))
    assert prepared(plan_of()).size == 3
    for named in (None, NAME):
        found = prepared(plan_of(named, revision="old"))
        assert (found.size, found.commit) == (2, old)
    assert prepared(plan_of(f"{NAME}@old")).size == 2
    assert prepared(plan_of("characters")).kind == "characters"
    assert prepared(plan_of(pretrained=False)).kind == "characters"
    keys = {plan_of(named).experiments["base"].keys for named in (None, NAME)}
    assert len(keys) == 1


def test_a_tokenizer_comes_from_the_commit_of_its_model(server, tmp_path):
    first = server.push(version("owl"))
    hub.fetch(MODEL, None)
    pin = hub.pin_of(MODEL)
    server.push(version("owl", "cod"))
    assert prepared(plan_of()).commit == first

    # On another machine, only the import's record says which commit that was.
    for folder in ("cache", "results"):
        shutil.rmtree(tmp_path / folder)
    plan = plan_of()
    empty = {"weights": {}, "sources": {}, "comparisons": (), "versions": {}}
    record = ImportRecord(backend="torch", graph="", pins={"backbone": pin}, **empty)
    record.write(plan.results.import_record(plan.experiments["base"].keys.model))
    hub.fetch(MODEL, None)
    assert prepared(plan_of()).commit == first


def test_a_folder_brings_its_tokenizer_and_a_change_of_its_padding_prepares_again(server, tmp_path):
    (folder := tmp_path / "own").mkdir()
    (folder / "config.json").write_text("{}")
    with pytest.raises(CrosstrainError, match=r"needs its own tokenizer, and own has no token"):
        plan_of(model="own")
    (folder / "tokenizer.json").write_bytes(tokenizer("[PAD]", "<fill>"))
    assert prepared(plan_of(model="own")).padding == 1

    def is_pending():
        return plan_of(model="own").of_stage("prepare")[0].is_pending

    (folder / "tokenizer_config.json").write_text('{"pad_token": "[PAD]"}')
    assert not is_pending()
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<fill>"}')
    assert is_pending()
    assert prepared(plan_of(model="own")).padding == 2
    assert not is_pending()


@pytest.mark.parametrize(
    ("tokens", "files", "expected"),
    [
        ("<pad> a b", {"tokenizer_config.json": {"pad_token": "b"}}, 3),
        ("<pad> a b", {"special_tokens_map.json": {"pad_token": {"content": "a"}}}, 2),
        ("<pad> a b", {"config.json": {"pad_token_id": 0}}, 0),
        ("<pad> a b", {"config.json": {"pad_token_id": -1, "eos_token_id": 3}}, 1),
        ("a b c", {"config.json": {"pad_token_id": None, "eos_token_id": [3, 2]}}, 3),
        ("a b c", {"tokenizer_config.json": {"pad_token": None, "eos_token": "b"}}, 2),
        ("a b c", {}, 0),
    ],
)
def test_the_padding_is_the_one_that_the_settings_name(tmp_path, tokens, files, expected):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer(*tokens.split()))
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert own_padding(tmp_path / "tokenizer.json") == expected
