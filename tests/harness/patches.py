"""Faults and disturbances that tests plant in one backend's process."""

import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from crosstrain.backends import network as networks
from crosstrain.backends import operations
from crosstrain.backends.api import State
from crosstrain.graph.builder import rewritten
from crosstrain.importers.tracer import Tracer
from crosstrain.training.batches import Batches
from crosstrain.training.checkpoint_folder import CheckpointFolder


def _building(backend, change):
    """Every network that the backend is asked for is made by `change`."""
    return mock.patch.object(networks, "GraphNetwork", partial(change, networks.GraphNetwork))


def _with_graph(backend, change):
    return _building(backend, lambda build, own, s: build(own, replace(s, graph=change(s.graph))))


def _misreading(backend, op, change):
    def misread(node):
        return replace(node, attributes=node.attributes | change(node)) if node.op == op else node

    return _with_graph(
        backend, lambda graph: replace(graph, nodes=tuple(map(misread, graph.nodes)))
    )


def padding_on_the_wrong_side(backend):
    def swap(node):
        top, bottom, left, right = node.attributes["pads"]
        return {"pads": (bottom, top, right, left)}

    return _misreading(backend, "conv2d", swap)


def half_the_l2_term(backend):
    def halve(graph):
        halved = {name: replace(each, l2=each.l2 / 2) for name, each in graph.parameters.items()}
        return replace(graph, parameters=halved)

    return _with_graph(backend, halve)


def wrong_batch_norm_momentum(backend):
    return _misreading(backend, "batch_norm_training", lambda node: {"momentum": 0.99})


def _wrapping(backend, method, wrapper, precisions=None):
    """Calls of a network's `method` go to `wrapper`, after the network and the real method."""

    def build_and_wrap(build, own, plan):
        network = build(own, plan)
        real = getattr(network, method)
        if precisions is None or plan.precision in precisions:
            setattr(network, method, lambda *given: wrapper(network, real, *given))
        return network

    return _building(backend, build_and_wrap)


def flatten_with_channels_last(backend, channels=4):
    """To the dense layer after it, that is the same as having its columns in another order."""

    def write_state(network, real, state):
        weight = state.weights["dense1.weight"]
        turned = weight.reshape(len(weight), -1, channels).transpose(0, 2, 1).reshape(weight.shape)
        real(replace(state, weights={**state.weights, "dense1.weight": turned}))

    return _wrapping(backend, "write_state", write_state)


def dropout_left_unscaled(backend):
    # The masks come with the batch, so the rate sets only the scale.
    return _misreading(backend, "dropout", lambda node: {"rate": 1e-30})


def keras_epsilon(backend):
    adam = backend.Backend.adam

    def uncorrected(self, spec, state, gradients, optimizer, now):
        now = now._replace(corrected_epsilon=optimizer.epsilon)
        adam(self, spec, state, gradients, optimizer, now)

    return mock.patch.object(backend.Backend, "adam", uncorrected)


def _float32_gradients_too_large(backend, steps):
    count = itertools.count()

    def observe(network, real, *given):
        seen = real(*given)
        if next(count) in steps:
            seen.gradients["conv1.weight"] = 1.2 * seen.gradients["conv1.weight"]
        return seen

    return _wrapping(backend, "observe", observe, ["float32"])


def float32_gradients_wrong_twice(backend):
    return _float32_gradients_too_large(backend, {0, 2})


def float32_gradients_wrong_once(backend):
    return _float32_gradients_too_large(backend, {1})


def float32_inputs_scaled(backend, factor):
    def observe(network, real, batch, *rest):
        return real(batch.having(inputs=batch.inputs * np.float32(factor)), *rest)

    return _wrapping(backend, "observe", observe, ["float32"])


def float32_logits_reversed(backend):
    def observe(network, real, *given):
        seen = real(*given)
        return replace(seen, outputs=seen.outputs | {"dense2": seen.outputs["dense2"][:, ::-1]})

    return _wrapping(backend, "observe", observe, ["float32"])


def gradients_not_finite(backend):
    def observe(network, real, *given):
        seen = real(*given)
        return replace(seen, gradients={n: g * np.nan for n, g in seen.gradients.items()})

    return _wrapping(backend, "observe", observe)


def train_at_twice_the_rate(backend, size=None):
    def train(network, real, batch, update):
        if size in (None, len(batch)):
            update = replace(update, rates=tuple(2 * rate for rate in update.rates))
        return real(batch, update)

    return _wrapping(backend, "train", train)


def predict_with_unmoved_statistics(backend, size=None):
    def predict(network, real, fields):
        kept = network.read_state()
        if size in (None, len(fields["inputs"])):
            fresh = {"running_mean": np.zeros(4), "running_var": np.ones(4)}
            network.write_state(State({f"batch_norm1.{role}": v for role, v in fresh.items()}))
        logits = real(fields)
        network.write_state(kept)
        return logits

    return _wrapping(backend, "predict", predict)


def loss_averaged_over_a_full_batch(backend, size):
    def observe(network, real, batch, *rest):
        weights = batch.fields["weights"] * (batch.total / size)
        return real(batch.having(weights=weights), *rest)

    return _wrapping(backend, "observe", observe)


def _before_each_step(backend, action):
    def build_and_wrap(build, own, plan):
        network = build(own, plan)
        train = network.train
        network.train = lambda batch, update: (action(update), train(batch, update))[1]
        return network

    return _building(backend, build_and_wrap)


def slow_steps(backend, seconds):
    return _before_each_step(backend, lambda update: time.sleep(seconds))


def sigterm_at(backend, number):
    def send(update):
        if update.number == number:
            os.kill(os.getpid(), signal.SIGTERM)

    return _before_each_step(backend, send)


def slow_input(backend, seconds):
    at = Batches.at
    return mock.patch.object(Batches, "at", lambda *given: (time.sleep(seconds), at(*given))[1])


def features_kept_in(backend, folder):
    return mock.patch("crosstrain.training.features.cache_root", lambda: Path(folder))


def full_disk_at_checkpoint(backend, step):
    """A limit on file size stands in for a full disk: the write fails half way, as it would."""
    save = CheckpointFolder.save

    def limited(self, header, *rest, **options):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        if header.position.step == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
        try:
            save(self, header, *rest, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return mock.patch.object(CheckpointFolder, "save", limited)


@contextmanager
def busy_neighbours(backend, seconds):
    spin = "import os, time\nprint(os.getpid(), flush=True)\nwhile time.process_time() < 60: pass"
    # A process whose parent has ended is no longer this one's descendant.
    script = f"import os\nif os.fork(): os._exit(0)\n{spin}"
    started = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
        for _ in os.sched_getaffinity(0)
    ]
    spinning = [int(each.stdout.readline()) for each in started]
    try:
        with slow_steps(backend, seconds):
            yield
    finally:
        for number in spinning:
            os.kill(number, signal.SIGKILL)


def step_runs_elsewhere(backend):
    device_of, other = backend.Backend.device_of, {"cpu": "gpu", "gpu": "cpu"}
    return mock.patch.object(backend.Backend, "device_of", lambda *given: other[device_of(*given)])


def batch_norm_fused(backend):
    return mock.patch.object(backend.Kernels, "_fuses_batch_norm", lambda _, x: len(x.shape) == 4)


def examples_reside(backend):
    return mock.patch("crosstrain.stages.trainer.should_reside", lambda *_: True)


def _tracing(change):
    apply = Tracer.apply
    return mock.patch.object(
        Tracer, "apply", lambda *given, **named: change(apply, *given, **named)
    )


def import_misreads(backend, wrong, key, value):
    def misread(apply, tracer, op, *inputs, **attributes):
        return apply(tracer, op, *inputs, **attributes | ({key: value} if op == wrong else {}))

    return _tracing(misread)


def import_doubles(backend, module):
    """Double a product's value and leave its gradient, so that a weight of zero hides it."""

    def double(apply, tracer, op, *inputs, **attributes):
        y = apply(tracer, op, *inputs, **attributes)
        if tracer.builder.layer.endswith(f".{module}") and op in ("conv2d", "multiply"):
            plain = apply(tracer, op, *inputs[:2], **attributes)
            return apply(tracer, "add", y, apply(tracer, "stop_gradient", plain))
        return y

    return _tracing(double)


def _with_inputs(change):
    real = Batches.at

    def at(self, step):
        batch = real(self, step)
        return batch.having(inputs=change(batch.inputs))

    return mock.patch.object(Batches, "at", at)


def inexact_inputs(backend):
    """As a unit that keeps only bfloat16's eight bits would read them."""
    return _with_inputs(lambda x: (x.view(np.uint32) & 0xFFFF0000).view(np.float32))


def one_random_bit(backend):
    def flip(inputs):
        inputs.reshape(-1).view(np.uint32)[np.random.default_rng().integers(inputs.size)] ^= 1 << 20
        return inputs

    return _with_inputs(flip)


def paced(backend, seconds, growth):
    """Each step lasts this long, and each one longer than the last by `growth`."""

    def build(real, own, spec):
        network, count = real(own, spec), itertools.count()
        train = network.train

        def slowly(*given):
            end = time.perf_counter() + seconds + growth * next(count)
            result = train(*given)
            time.sleep(max(0, end - time.perf_counter()))
            return result

        network.train = slowly
        return network

    return _building(backend, build)


def forgetting_earlier_parts(backend):
    def build(real, own, spec):
        network = real(own, spec)
        train = network.train
        network.train = lambda batch, update: train(replace(batch, earlier=()), update)
        return network

    return _building(backend, build)


def the_other_gelu(backend):
    return _misreading(
        backend, "gelu", lambda node: {"approximate": not node.attributes["approximate"]}
    )


def attention_scaled_by_the_width(backend):
    return _misreading(
        backend, "attention", lambda node: {"scale": node.attributes["scale"] / 2**0.5}
    )


def mask_leaking_one_token(backend):
    def leaky(queries, keys):
        return np.where(np.tri(queries, keys, 1, dtype=bool), 0, -np.inf)

    return mock.patch("crosstrain.backends.operations.causal_bias", leaky)


def untied_weights(backend):
    """The output's copy of the token table passes it no gradient."""

    def untie(graph):
        tables = {node.inputs[0] for node in graph.of_op("take")}

        def rule(builder, node, names):
            if node.op != "linear" or node.inputs[1] not in tables:
                return None
            x, table = (names[each] for each in node.inputs)
            return builder.linear(x, builder.stop_gradient(table), **node.attributes)

        return rewritten(graph, rule)

    return _with_graph(backend, untie)


def padding_in_the_mean(backend):
    def rule(builder, node, names):
        if node.op == "constant" and node.layer.startswith("token_mean"):
            return builder.constant([[-2]], "int")
        return None

    return _with_graph(backend, lambda graph: rewritten(graph, rule))


def doubled_batch_sum(_):
    real = operations.Operations.batch_sum
    return mock.patch.object(operations.Operations, "batch_sum", lambda *a, **k: real(*a, **k) * 2)
