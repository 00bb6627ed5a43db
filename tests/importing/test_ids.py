"""An id outside its table stops the study by name, in any split and however it is computed."""

import numpy as np
import pytest
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import OUTPUTS, Init, Parameter
from crosstrain.graph.lookups import Lookups, guarded
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.tracer import Tracer
from crosstrain.launch.job import Placement
from crosstrain.results.records import Vocabulary
from crosstrain.stages.check import Checked, CheckJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.predict import PredictJob, inputs_file

MODEL = """
from paddle import nn

class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.table(x[:, 0].astype("int64")))
"""


def graph_looking_up(ids_of, *, from_end=False, vocabulary=None):
    shapes = {"table": ((5, 2), True), "offset": ((), False), "learnt": ((), True)}
    parameters = {
        name: Parameter(name, shape, "weight", Init("imported", 0), "net", trainable)
        for name, (shape, trainable) in shapes.items()
    }
    t = Tracer("net", InputSpec((3,), vocabulary), parameters, training=False)
    t.enter("table", (), "model.py:1")
    ids = t.cast(ids_of(t, t.input), "int")
    return t.builder.finish({OUTPUTS: t.take(t.parameter("table"), ids, 0, from_end).name})


def check(graph, *row):
    """The row is the last of many, so that it is not in the first lot that is read."""
    examples = np.zeros((400_000, 3), np.float32)
    examples[-1] = row
    lookups = Lookups(graph, lambda: {"offset": np.array(4.0)})
    lookups.check({"inputs": examples}, lambda rows: {"inputs": examples[rows]}, "the data")


@pytest.mark.parametrize(
    ("ids_of", "row", "found"),
    [
        (lambda t, x: x, (0, 9, 0), 9),
        (lambda t, x: x, (0, 0, 5), 5),
        (lambda t, x: x, (-1, 0, 0), -1),
        (lambda t, x: t.select(x, 1, 0) * 3 + t.select(x, 1, 1), (2, 1, 0), 7),
        (lambda t, x: t.reduce("sum", t.move(x, 0, 1), [0], False), (2, 2, 2), 6),
        (lambda t, x: x + t.parameter("offset"), (0, 2, 0), 6),
    ],
)
def test_an_id_outside_its_table_is_named_with_its_example(ids_of, row, found):
    message = f"net.table: the id {found} is outside its table of 5 rows, in example 400000 of"
    with pytest.raises(CrosstrainError, match=message):
        check(graph_looking_up(ids_of), *row)


def test_ids_that_the_model_brings_inside_the_table_pass():
    check(graph_looking_up(lambda t, x: t.where(x > 4, 0, x)), 9, 4.9, -0.5)
    check(graph_looking_up(lambda t, x: x, from_end=True), -5, -1, 4)
    with pytest.raises(CrosstrainError, match="the id -6"):
        check(graph_looking_up(lambda t, x: x, from_end=True), -6, 0, 0)


def test_a_text_is_not_read_if_every_token_has_a_row():
    vocabulary, tokens = Vocabulary.model_construct(size=5, padding=None), np.arange(5)
    forms = (lambda t, x: x, lambda t, x: x + 1, lambda t, x: t.reduce("max", x, [1], False))
    graphs = (graph_looking_up(each, vocabulary=vocabulary) for each in forms)
    found = [Lookups(each).takes_every_token(tokens, (3,)) for each in graphs]
    assert found == [True, False, False]


def test_only_ids_that_cannot_be_foreseen_are_guarded_as_the_graph_runs():
    plain = graph_looking_up(lambda t, x: x)
    learnt = graph_looking_up(lambda t, x: x * t.parameter("learnt"))
    assert guarded(plain) is plain
    assert not Lookups(learnt)
    constants = [node.attributes["value"] for node in guarded(learnt).of_op("constant")]
    assert any(np.isnan(each).all() for each in constants)


@pytest.mark.slow
def test_the_import_evaluate_and_predict_each_stop_at_it(tmp_path):
    lab, x, y = Lab(tmp_path, threads=1), np.zeros((12, 2), np.float32), np.arange(12) % 2
    (tmp_path / "model.py").write_text(MODEL)
    x[:, 0], x[:, 1] = np.arange(12) % 5, np.arange(12) / 7
    bad = x + 0.1
    bad[7, 0] = 9
    study = tiny_study(layers=[{"paddle": {"call": "model.py:Net"}}], epochs=1)
    configs = {}
    for name, test in (("data", x + 0.1), ("bad", bad)):
        np.savez(tmp_path / f"{name}.npz", x_train=x, y_train=y, x_test=test, y_test=y)
        configs[name] = lab.config(study | {"datasets": {"toy": {"npz": f"{name}.npz"}}})
    stopped = lab.import_model(configs["bad"])
    lab.import_model(configs["data"])
    message = "backbone.table: the id 9 is outside its table of 5 rows, in example 8 of"
    assert f"{message} the test split" in lab.run()
    assert not stopped.record.exists()

    weights = lab.train(configs["data"], "jax").files.model
    shared = lab.shared(configs["data"], "jax", 0) | {"weights": weights, "output": tmp_path}
    shared["data"] = lab.shared(configs["bad"], "jax", 0)["data"]
    lab.add(EvaluateJob(**shared))
    np.save(inputs_file(shared["data"], 0), bad)
    lab.add(PredictJob(**shared, inputs=("inputs",)))
    printed = lab.run()
    assert f"{message} the test split" in printed and f"{message} the input" in printed

    found = {key: shared[key] for key in ("config", "data", "graph")}
    checked = (Checked(**found, has_files=True, runs={}),)
    with pytest.raises(CrosstrainError, match=f"experiments.base: {message} the test split"):
        CheckJob(study_file="study.yaml", results=tmp_path, experiments=checked).run(Placement())
