"""Which of an import's runs a change to its tags, or a corrected fault, makes again."""

import json
from dataclasses import replace

import pytest
from release.projects import RESULTS, RUNS, unpack

from crosstrain.files import sha256_of
from crosstrain.graph import functions
from crosstrain.graph.graph import OUTPUTS, Graph
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.tracer import Tracer
from crosstrain.results.layout import ModelFiles, RunFiles
from crosstrain.results.migrations import inherited_digests
from crosstrain.results.stamps import NUMERICS
from crosstrain.training.numerics import Trained


def traced(form):
    t = Tracer("net", InputSpec((3,)), {}, training=False)
    return t.builder.finish({OUTPUTS: form(t, t.input).name})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return unpack("precisions", tmp_path_factory.mktemp("release"), "0.2")


def trained(project, name):
    return Trained.of(RunFiles(project / RUNS / name / "torch/seed0"), project)


def test_a_stored_graph_is_still_keyed_by_its_files_digest(project):
    files = list((project / RESULTS).rglob("graph.json"))
    assert files
    for file in files:
        graph = Graph.read(file)
        found = inherited_digests(graph, ModelFiles(file.parent), [])
        assert found == {graph.digest: sha256_of(file)}


def test_a_cast_counts_only_in_mixed_precision():
    plain = traced(lambda t, x: x * x)
    cast = Graph.from_json(traced(lambda t, x: t.converted(x, "float32") * x).to_json())
    assert plain.digest == cast.digest
    assert plain.precision_digest != cast.precision_digest


def test_only_an_imports_mixed_run_was_wrong(project):
    runs = {name: trained(project, name) for name in ("full", "mixed", "typed")}
    assert [name for name, each in runs.items() if each.fault] == ["mixed"]
    assert replace(runs["mixed"], numerics=NUMERICS).fault is None


def test_a_nan_is_remade_only_where_a_corrected_form_may_have_caused_it(project):
    run, power = trained(project, "full"), traced(lambda t, x: functions.power(t, x, x)).to_json()
    assert replace(run, graph=power, gave_nan=True).fault
    assert not replace(run, graph=power).fault
    assert not replace(run, gave_nan=True).fault


def test_a_test_loss_that_is_nan_counts_as_one(tmp_path):
    project = unpack("precisions", tmp_path, "0.2")
    assert not trained(project, "full").gave_nan
    file = RunFiles(project / RUNS / "full/torch/seed0").evaluation
    scores = json.loads(file.read_text())
    scores["test"]["loss"] = "NaN"
    file.write_text(json.dumps(scores))
    assert trained(project, "full").gave_nan
