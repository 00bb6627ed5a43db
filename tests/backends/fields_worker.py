"""The framework's side of test_fields.py: train and score a graph of two inputs and two outputs."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import Group, NetworkSpec, ProcessGroup, State, Update
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import open_split
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, LABELS, OUTPUTS, Init, Input, Parameter
from crosstrain.graph.operations import BATCH
from crosstrain.objectives.metrics import MAE
from crosstrain.objectives.objective import Objective
from crosstrain.study.experiments import Experiment
from crosstrain.training.batches import Batches
from crosstrain.training.schedule import Schedule
from crosstrain.training.scoring import Scorer


@dataclass(frozen=True)
class TwoErrors(Objective):
    """The squared errors of these outputs, each against a field. The metric is that of the last."""

    wanted: dict
    metrics = (MAE,)
    judged_columns = 2

    def targets(self, fields, total):
        return {"weights": np.full(len(fields[LABELS]), 1 / total)}

    def build_loss(self, builder, outputs):
        weights, loss = builder.declare(Input("weights", (BATCH,), "float", "target")), None
        for label, field in self.wanted.items():
            target = builder.declare(Input(field, builder.shape(outputs[label]), "float", "target"))
            errors = builder.subtract(outputs[label], target)
            squared = builder.sum(builder.multiply(errors, errors), axes=(1,))
            part = builder.sum(builder.multiply(squared, weights), axes=(0,))
            loss = builder.add(loss, part) if loss else part
        return loss, [builder.sum(builder.abs(errors), axes=(0, 1))]

    def judge(self, outputs, fields):
        errors = [outputs[label] - fields[field] for label, field in self.wanted.items()]
        return np.column_stack([sum((e**2).sum(1) for e in errors), np.abs(errors[-1]).sum(1)])


def two_heads(weights):
    builder = Builder()

    def declared(layer):
        builder.layer, shape = layer, weights[name := f"{layer}.weight"].shape
        return builder.declare(Parameter(name, shape, "weight", Init("constant", 0), layer, True))

    x = builder.declare(Input(INPUTS, (BATCH, 4), "float", "features"))
    shops = builder.declare(Input("shop", (BATCH,), "int", "features"))
    hidden = builder.linear(x, declared("body"), weight_layout="OI")
    hidden = builder.add(hidden, builder.take(declared("shops"), shops, axis=0))
    heads = {OUTPUTS: "first", "demand": "second"}
    return builder.finish(
        {k: builder.linear(hidden, declared(v), weight_layout="OI") for k, v in heads.items()}
    )


name, device, folder = *sys.argv[1:3], Path.cwd()
weights = dict(np.load("weights.npz"))
graph, train, test = two_heads(weights), open_split(folder, "train"), open_split(folder, "test")
both = {OUTPUTS: LABELS, "demand": "sales"}
cases = {
    "stock": ("stock", 1, both),
    "tuned": ("tuned", 1, both),
    "micro-batches": ("tuned", 2, both),
    "one output": ("stock", 1, {OUTPUTS: LABELS}),
}
for case, (preset, parts, wanted) in cases.items():
    experiment = Experiment(
        dataset="shops",
        model="heads",
        optimizer={"name": "sgd", "lr": 0.05},
        epochs=1,
        batch_size=16,
        shuffle=False,
        micro_batches=parts,
    )
    groups = (Group(experiment.optimizer, graph.trainable),)
    how = {"device": device, "threads": 2, "accumulates": parts > 1}
    spec = NetworkSpec(graph, TwoErrors(wanted), groups, preset, **how)
    backend = start_backend(name, spec, ProcessGroup())
    network = build_network(backend, spec)
    network.write_state(State(weights))
    batches = Batches(train, np.asarray, experiment, spec, seed=0)
    steps = [
        network.train(batches.at(step), Update((experiment.optimizer.lr,), step + 1))()
        for step in range(Schedule(experiment, len(train)).total_steps)
    ]
    np.savez(
        f"{case}.npz",
        steps=[(each.loss, *each.metrics) for each in steps],
        judged=Scorer(backend, network, spec.objective, np.asarray, 6).judge(test),
        **network.predict(test.rows(slice(None), np.asarray)),
        **network.read_state().weights,
    )
