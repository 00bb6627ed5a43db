"""TensorFlow's side of test_tensorflow.py."""

import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.network import GraphNetwork
from crosstrain.backends.tensorflow.backend import Backend, cluster_resolver
from crosstrain.results.records import Manifest, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import graph_of, network_spec

BARE = NetworkSpec(None, None)


def devices():
    strategy = tf.distribute.MultiWorkerMirroredStrategy().extended
    task = tf.train.ClusterSpec({"worker": ["127.0.0.1:1", "127.0.0.1:2"]}), "worker", 1
    resolvers = {d: cluster_resolver(replace(BARE, device=d), *task) for d in ("cpu", "gpu")}
    pick = strategy._initialize_local_devices
    return {device: pick(each, "/job:worker/task:1")[0] for device, each in resolvers.items()}


def nodes_of(function):
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]


def has_gpu_kernel(node):
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(
            node.attr[c.name].type in c.allowed_values.list.type
            for c in kernel.constraint
            if node.attr[c.name].type
        )
        for kernel in get_registered_kernels_for_op(node.op).kernel
    )


def lacking(nodes):
    def describe(node):
        kind = next(
            node.attr[name].type for name in ("Tparams", "T", "dtype", "SrcT") if name in node.attr
        )
        return f"{node.op} {tf.as_dtype(kind).name}"

    return sorted({describe(node) for node in nodes if not has_gpu_kernel(node)})


def kernels():
    backend, nodes = Backend(BARE, ProcessGroup()), []
    manifest = Manifest(classes=tuple("abc"), shape=(12, 12, 3), class_counts={"train": (1, 1, 1)})
    configs = map(ExperimentConfig.model_validate, json.loads(Path("setups.json").read_text()))
    precisions = ("float32", "float64", "mixed_float16", "mixed_bfloat16")
    for config, preset, precision in itertools.product(configs, ("stock", "tuned"), precisions):
        placement = WorkerPlacement(device="gpu", threads=1)
        spec = network_spec(config, manifest, graph_of(config, manifest), placement)
        network = GraphNetwork(backend, replace(spec, preset=preset, precision=precision))
        for function in (network._train, network._predict.run):
            nodes += nodes_of(function.get_concrete_function())
    images, index = np.zeros((4, 3, 3, 3), np.uint8), np.arange(2)
    nodes += nodes_of(
        tf.function(backend.keep_rows(images)).get_concrete_function(tf.constant(index))
    )
    planted = tf.function(tf.gather).get_concrete_function(tf.constant(images), tf.constant(index))
    return {
        "seen": sorted({node.op for node in nodes}),
        "lacking": lacking(nodes),
        "lacking when planted": lacking(nodes_of(planted)),
    }


Path("answer.json").write_text(json.dumps({"devices": devices, "kernels": kernels}[sys.argv[1]]()))
