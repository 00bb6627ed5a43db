"""The model stage for a model with imported layers, in their framework's environment."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from crosstrain import events
from crosstrain.backends import load_part, start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup, State
from crosstrain.backends.network import GraphNetwork
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import remove, sha256_of
from crosstrain.graph.graph import INPUTS, OUTPUTS, PADDING, Graph, Init, Normalisation, Parameter
from crosstrain.graph.operations import BATCH, order_of
from crosstrain.importing import fragments, hub, user_code
from crosstrain.importing.intake import Intake
from crosstrain.importing.original import Original
from crosstrain.importing.tracer import Symbol, Tracer
from crosstrain.models.layer import LAYOUT, LayerBuilder
from crosstrain.models.layers.imported import Imported
from crosstrain.models.model import is_covered, name_layers
from crosstrain.models.weights import Tensors, initial_value, write_weights
from crosstrain.objectives import objective_of
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import Comparison, HubPin, ImportRecord, Manifest
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.training.parity.errors import worst_of
from crosstrain.training.parity.proof import Proof, Trace
from crosstrain.training.specs import graph_of
from crosstrain.training.transforms import Preprocessing
from crosstrain.wording import counted

_EXAMPLES, _EXAMPLES_OF_A_LARGE_MODEL, _LARGE_FLOPS = 4, 2, 3e9


class ImportingJob(WorkerJob):
    """Its `framework` is the one that the model is written in."""

    stage: Literal["importing"] = "importing"
    study_file: Path
    seeds: tuple[int, ...]


class Source(NamedTuple):
    layer: Imported
    intake: Intake
    place: str


def intake_of(builder: LayerBuilder, x: str, manifest: Manifest) -> Intake:
    return Intake(builder.shape(x)[1:], manifest.vocabulary if x == INPUTS else None)


def make_original(source: Source, classes: int, seed: int) -> Original:
    importer = load_part(source.layer.backend, "importer")
    user_code.seed_python(seed)
    with naming(source.place), user_code.showing_their_traceback():
        return importer.Original(source.layer, source.layer.arguments(classes), source.intake, seed)


def run(job: ImportingJob, worker: WorkerSpec, rank: int) -> None:
    files, importer = ModelFiles(job.graph.parent), _Importer(job, worker)
    with naming(job.study_file):
        graph = graph_of(job.setup, importer.manifest, importer)
        weights = {seed: importer.write_weights(graph, seed, files) for seed in job.seeds}
    current = set(map(files.weights, weights.values()))
    for stale in set(files.folder.glob("*.safetensors")) - current:
        remove(stale)
    source = replace(graph.inputs[INPUTS], normalisation=importer.normalisation)
    imports = {name: each.intake.shape for name, each in importer.sources.items()}
    replace(graph, inputs=graph.inputs | {INPUTS: source}, imports=imports).write(job.graph)
    read = {
        *user_code.local_files(),
        *(f for each in importer.sources.values() for f in each.layer.files),
    }
    ImportRecord(
        backend=job.framework.backend,
        graph=sha256_of(job.graph),
        weights=weights,
        sources={file: sha256_of(file) for file in sorted(read)},
        pins=importer.pins,
        comparisons=tuple(worst_of(sorted(importer.comparisons, key=lambda each: each.ok))),
        versions=importer.backend.versions,
    ).write(files.record)


@dataclass
class _Importer:
    """It is called for each imported layer while the model's graph is built."""

    job: ImportingJob
    worker: WorkerSpec
    sources: dict[str, Source] = field(default_factory=dict)
    pins: dict[str, HubPin] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    normalisation: Normalisation | None = None
    _weights: Tensors = field(default_factory=dict)
    _constants: dict[str, Tensors] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.manifest = read_manifest(self.job.data)
        objective = objective_of(self.job.setup.experiment, self.manifest)
        empty, threads = Graph({}, {}, (), {}), self.worker.placement.threads
        self._spec = NetworkSpec(
            empty, objective, preset="stock", precision="float64", threads=threads
        )
        self.backend = start_backend(self.job.framework.backend, self._spec, ProcessGroup())

    def __call__(self, layer: Imported, builder: LayerBuilder, x: str) -> str:
        name, layout = builder.layer, load_part(layer.backend, "importer").Original.layout
        x = in_layout(builder, x, LAYOUT, layout)
        source = self.sources[name] = Source(
            layer, intake_of(builder, x, self.manifest), builder.place
        )
        if layer.hub_model:
            self.pins[name] = hub.pin_of(layer.hub_model)
        original = make_original(source, builder.outputs, self.job.seed)
        self.normalisation = self.normalisation or original.normalisation
        self._constants[name] = original.constants()
        start = {own: each.value for own, each in original.tensors().items()}
        self._weights |= {f"{name}.{own}": value for own, value in start.items()}
        with naming(source.place):
            traces = _trace(original, name, source.intake)
            is_large = traces[0].graph.training_flops > _LARGE_FLOPS
            inputs = self._inputs(builder, x, _EXAMPLES_OF_A_LARGE_MODEL if is_large else _EXAMPLES)
            proof = Proof(self.backend, self._spec, original, name, source.intake, inputs)
            self.comparisons += proof.comparisons(traces, start)
            if self.manifest.objective == "language_model" and proof.sees_ahead(traces[1], start):
                events.warn(
                    f"{source.place}: a token's output depends on the tokens after it, which it "
                    "is to predict, so its loss means nothing; give its attention a causal mask"
                )
            training, evaluation = (self._finished(name, each.graph) for each in traces)
        held = {
            n for n in training.parameters | evaluation.parameters if self._is_frozen(builder, n)
        }
        weights = {n for n, each in training.parameters.items() if each.kind != "statistic"}
        is_whole = builder.is_frozen or (held and weights <= held)
        training, evaluation = (fragments.frozen(each, held) for each in (training, evaluation))
        y = fragments.attach(builder, x, None if is_whole else training, evaluation)
        events.note(f"imported {name}: {counted(len(training.nodes), 'operation')}")
        return in_layout(builder, y, layout, LAYOUT)

    def write_weights(self, graph: Graph, seed: int, files: ModelFiles) -> str:
        """Return their digest, which names the file, since pretrained ones serve every seed."""
        weights, digest = dict(self._weights), hashlib.sha256()
        for name, source in self.sources.items() if seed != self.job.seed else ():
            original = make_original(source, self._spec.objective.outputs, seed)
            weights |= {f"{name}.{own}": each.value for own, each in original.tensors().items()}
            for own, value in original.constants().items():
                if not np.array_equal(value, self._constants[name].get(own, value), equal_nan=True):
                    raise CrosstrainError(
                        f"{source.place}: {own} differs from seed to seed, and is not among the "
                        "model's weights; register it as a buffer of floats"
                    )
        weights = {n: weights[n].astype(np.float32) for n in graph.parameters if n in weights}
        for name, value in weights.items():
            digest.update(name.encode() + value.tobytes())
        write_weights(files.weights(digest.hexdigest()[:16]), weights)
        return digest.hexdigest()[:16]

    def _is_frozen(self, builder: LayerBuilder, tensor: str) -> bool:
        return builder.is_frozen or is_covered(tensor, self.job.setup.experiment.freeze)

    def _finished(self, name: str, graph: Graph) -> Graph:
        graph = graph.computing({OUTPUTS: graph.outputs[OUTPUTS]})
        is_last = name == name_layers(self.job.setup.model)[-1].name
        if not (is_last and self._spec.objective.takes_logits):
            return graph
        if (last := fragments.last_operation(graph)) and last.op == "sigmoid":
            raise CrosstrainError(
                "it ends in a sigmoid, and classification takes one logit for each class; leave "
                "the sigmoid out"
            )
        return fragments.without_softmax(graph)

    def _inputs(self, builder: LayerBuilder, x: str, count: int) -> np.ndarray:
        """Take the user's own examples through the layers before the import."""
        examples = np.asarray(open_split(self.job.data, "train").inputs[:count])
        preprocessing = Preprocessing.of(self.job.setup, self.normalisation)
        examples = preprocessing(np.resize(examples, (count, *examples.shape[1:])))
        if x == INPUTS and self.manifest.vocabulary:
            if builder.is_padded:
                # The proof must see padding, whatever the first texts are like.
                examples[0, -(-examples.shape[1] // 2) :] = PADDING
            return examples
        graph = builder.finish({OUTPUTS: x})
        network = GraphNetwork(self.backend, replace(self._spec, graph=graph))
        fresh = {n: each for n, each in graph.parameters.items() if n not in self._weights}
        weights = self._weights | {
            n: initial_value(each, self.job.seed) for n, each in fresh.items()
        }
        network.write_state(State({name: weights[name] for name in graph.parameters}))
        return np.array(network.predict(examples))


def in_layout(builder: LayerBuilder, x: str, old: str, new: str) -> str:
    is_image = len(builder.shape(x)) == len(old)
    return builder.transpose(x, order=order_of(old, new)) if is_image and old != new else x


def _trace(original: Original, name: str, intake: Intake) -> list[Trace]:
    """Trace it in training and in evaluation, or refuse it with all that stands in the way."""
    parameters = {
        own: Parameter(
            f"{name}.{own}",
            each.value.shape,
            "statistic" if each.is_statistic else "weight" if each.value.ndim > 1 else "bias",
            Init("imported", 0.0),
            f"{name}.{each.module}" if each.module else name,
            each.trainable,
            each.l2,
        )
        for own, each in original.tensors().items()
    }
    tracers = [Tracer(name, intake, parameters, training) for training in (True, False)]
    # A first trace may set things up, which draws.
    evaluated = original.trace(tracers[1], *tracers[1].arguments)
    before = user_code.host_random_state()
    outputs = [original.trace(tracers[0], *tracers[0].arguments), evaluated]
    refusals = [each for tracer in tracers for each in tracer.refusals]
    if user_code.host_random_state() != before:
        refusals.append(("it draws from Python's or NumPy's generator as it runs", "the model"))
    if refusals:
        lines = (f"\n  {place}: {cause}" for cause, place in dict.fromkeys(refusals))
        raise CrosstrainError(f"it cannot be carried exactly, so nothing trains:{''.join(lines)}")
    return [_finish(*pair) for pair in zip(tracers, outputs, strict=True)]


def _finish(tracer: Tracer, output: object) -> Trace:
    if not isinstance(output, Symbol) or tracer.builder.shape(output.name)[:1] != (BATCH,):
        raise CrosstrainError("it must return one tensor, with a row for each example")
    graph = tracer.builder.finish({OUTPUTS: output.name})
    learning = graph.differentiable_in(graph.trainable)
    idle = {
        n: replace(graph.parameters[n], trainable=False)
        for n in graph.trainable
        if n not in learning
    }
    modules = {
        f"{tracer.name}.{m}": x.name for m, x in tracer.modules.items() if x.name in graph.types
    }
    order = {value: place for place, value in enumerate(graph.types)}
    outputs = dict(sorted(modules.items(), key=lambda item: order[item[1]])) | graph.outputs
    graph = replace(graph, parameters=graph.parameters | idle, outputs=outputs)
    return Trace(graph, tracer.training, tracer.batch_axes)
