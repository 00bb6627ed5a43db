"""The framework's side of test_tuned.py: take each model through both presets, and save it all."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from crosstrain.backends import shards, start_backend
from crosstrain.backends.api import Batch, ProcessGroup, State, Update
from crosstrain.backends.network import build_network
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, OUTPUTS, Init, Input, Parameter
from crosstrain.graph.operations import BATCH
from crosstrain.results.records import Manifest, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import graph_of, network_spec, starting_weights

EXAMPLES, CLASSES = 11, 3
# So that these small models' updates and transforms are shared out, as a large one's are.
shards._WORTH_CUTTING = shards._WORTH_SHARING = 64


def sparse_batch(spec):
    """Black but for a corner, like a digit, so that there are exact zeros and ties."""
    rng, graph, dtype = np.random.default_rng(0), spec.graph, spec.dtype
    inputs = rng.normal(size=(EXAMPLES, *graph.in_shape)).astype(dtype)
    inputs[::2, 3:] = inputs[::3, :, 2:] = 0
    labels = rng.integers(CLASSES, size=EXAMPLES)
    return Batch(
        {"inputs": inputs} | spec.objective.targets({"labels": labels}, EXAMPLES), EXAMPLES
    )


def declared(builder, name, *shape):
    kind = "weight" if len(shape) > 1 else "bias"
    return builder.declare(Parameter(f"net.{name}", shape, kind, Init("normal", 0.4), "net", True))


def volume(shape):
    """Build a 3-D network as an import has it: channels first, with padding and biases apart."""
    builder, (depth, height, width) = Builder(), shape
    parameter = partial(declared, builder)
    x = builder.declare(Input(INPUTS, (BATCH, *shape), "float", "features"))
    x = builder.reshape(x, shape=(BATCH, 1, depth, height, width))
    layouts = {"groups": 1, "layout": "NCDHW", "kernel_layout": "OIDHW"}
    window = {"strides": (1, 1, 1), "pads": (1,) * 6, "dilations": (1, 1, 1)}
    x = builder.conv3d(x, parameter("first", 9, 1, 3, 3, 3), **window, **layouts)
    x = builder.relu(builder.add(x, builder.reshape(parameter("bias", 9), shape=(9, 1, 1, 1))))
    window = {"strides": (2, 2, 2), "pads": (0, 1, 1, 0, 0, 0), "dilations": (2, 1, 1)}
    x = builder.conv3d(x, parameter("second", 4, 9, 2, 2, 2), **window, **layouts)
    x = builder.reshape(x, shape=(BATCH, 4 * builder.shape(x)[2], *builder.shape(x)[3:]))
    x = builder.concat(x, builder.relu(x), x, axis=1)
    x = builder.pad(x, widths=((0, 0), (0, 0), (0, 1), (2, 1)))
    window = {"strides": (1, 1), "pads": (1, 0, 0, 0), "dilations": (1, 1), "groups": 1}
    kernel = parameter("flat", CLASSES, builder.shape(x)[1], 3, 3)
    x = builder.conv2d(x, kernel, **window, layout="NCHW", kernel_layout="OIHW")
    means = builder.global_avg_pool(x, layout="NCHW"), builder.mean(builder.relu(x), axes=(2, 3))
    return builder.finish({OUTPUTS: builder.add(*means)})


def transformer(shape):
    """Build what no layer of a study has: slices, and a head that reads one token."""
    builder, (tokens, width) = Builder(), shape
    parameter = partial(declared, builder)

    def linear(x, name, units):
        weight = parameter(f"{name}.weight", units, builder.shape(x)[-1])
        return builder.linear(x, weight, parameter(f"{name}.bias", units), weight_layout="OI")

    x = builder.declare(Input(INPUTS, (BATCH, *shape), "float", "features"))
    joined = builder.reshape(linear(x, "in", 3 * width), shape=(BATCH, 1, tokens, 3 * width))
    thirds = (
        builder.slice(joined, axis=3, start=n * width, stop=(n + 1) * width) for n in (2, 0, 1)
    )
    attended = builder.reshape(builder.attention(*thirds, scale=0.5), shape=(BATCH, *shape))
    x = builder.add(builder.add(x, linear(attended, "out", width)), parameter("places", *shape))
    y = builder.layer_norm(x, parameter("scale", width), parameter("shift", width), epsilon=2**-16)
    x = builder.add(x, linear(builder.gelu(linear(y, "up", 9), approximate=False), "down", width))
    read = builder.reshape(builder.slice(x, axis=1, start=1, stop=2), shape=(BATCH, width))
    return builder.finish({OUTPUTS: linear(read, "head", CLASSES)})


def exercise(network, weights, batch):
    def predictions(label):
        """One example has a lowering of its own, which must follow each change of the weights."""
        given = {"all": batch.fields, "one": batch.rows(slice(1, 2)).fields}
        return {f"{label} {k}": network.predict(x)["outputs"] for k, x in given.items()}

    network.write_state(State(weights))
    figures = predictions("first")
    losses = [network.train(batch, Update((0.01,), number))().loss for number in (1, 2)]
    # A last batch may have fewer examples than there are threads.
    last = replace(batch.rows(slice(1, 3)), total=2)
    losses.append(network.train(last, Update((0.01,), 3))().loss)
    state = network.read_state()
    figures |= {"losses": np.array(losses)} | predictions("trained")
    network.write_state(State(weights))
    return figures | state.weights | state.slots | predictions("again")


backend, folder = sys.argv[1], Path(sys.argv[2])
for name, case in json.loads((folder / "cases.json").read_text()).items():
    case["shape"] = tuple(case["shape"])
    config = ExperimentConfig.model_validate(case["config"])
    classes = tuple(map(str, range(CLASSES)))
    manifest = Manifest(classes=classes, shape=case["shape"], class_counts={})
    built = {"transformer": transformer, "volume": volume}.get(name)
    graph = built(case["shape"]) if built else graph_of(config, manifest)
    tuned = network_spec(config, manifest, graph, WorkerPlacement(device="cpu", threads=3))
    started = start_backend(backend, tuned, ProcessGroup())
    weights = starting_weights(config, graph, 0)
    wide = replace(tuned, precision="float64")
    ways = {"stock": replace(wide, preset="stock", threads=1), "tuned": wide}
    if backend != "paddle" and not (backend == "tensorflow" and case["both_stock"]):
        del ways["stock"]
    if case["bfloat16"] and backend != "paddle":
        ways["bfloat16"] = replace(tuned, precision="mixed_bfloat16")
    for way, spec in (ways | ({"float32": tuned} if case["float32"] else {})).items():
        network, batch = build_network(started, spec), sparse_batch(spec)
        np.savez(folder / f"{backend}-{name}-{way}.npz", **exercise(network, weights, batch))
        (folder / f"{backend}-{name}-{way}.txt").write_text("\n".join(network.tuning))
        if way == "float32":
            network.write_state(
                State({}, {n: 0 * s for n, s in network.read_state().slots.items()})
            )
            np.savez(folder / f"{backend}-{name}-rerun.npz", **exercise(network, weights, batch))
