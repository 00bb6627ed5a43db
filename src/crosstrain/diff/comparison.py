"""Hold model B to a record of A, and gather the findings."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from crosstrain import events
from crosstrain.diff import arrays, tolerance
from crosstrain.diff.causes import tensors
from crosstrain.diff.causes.backward import gradient_differences
from crosstrain.diff.causes.conversion import conversion_differences
from crosstrain.diff.causes.state import latent_differences, statistic_differences
from crosstrain.diff.compiling import compiled_differences
from crosstrain.diff.findings import (
    LAST,
    UNKNOWN,
    Difference,
    Findings,
    LayerError,
    Place,
    Stage,
    contrast,
)
from crosstrain.diff.following import Pass, pair_outputs
from crosstrain.diff.matching.map_file import MapFile
from crosstrain.diff.matching.matcher import Matcher
from crosstrain.diff.matching.pairing import Hints
from crosstrain.diff.model import Model
from crosstrain.diff.probing import Probing
from crosstrain.diff.record import RecordFile
from crosstrain.diff.recording import EXTREMES, one_way_branches, summary_of, used_tensors
from crosstrain.diff.tracing.tape import Axes, Tape
from crosstrain.errors import naming
from crosstrain.importers.user_code import ModelFailed
from crosstrain.wording import listed

_WHEN = {"training": "in training, ", EXTREMES: "on very large or small inputs, "}


@dataclass
class Comparison:
    model: Model
    record: RecordFile
    input_axes: Sequence[Axes]
    given: MapFile
    own_weights: bool
    differences: list[Difference] = field(default_factory=list)
    warnings: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)

    def __post_init__(self) -> None:
        model, record = self.model, self.record
        with naming("--map"):
            pins, rules = self.given.resolved(record.numbering, model.numbering)
        model.load(model.perturbed())
        tapes = [model.survey(self._batch("evaluation"), False).tape]
        if not used_tensors(tapes) >= model.own.keys():
            tapes.append(model.survey(self._batch("training"), True).tape)
        hints = Hints(dict(pins), (self.given.ignore.a, self.given.ignore.b))
        if self.own_weights:
            theirs = cache(lambda name: arrays.moments(record.tensors("own")[name]))
            ours = cache(lambda name: arrays.moments(model.own[name]))
            hints.have_same_values = lambda a, b: arrays.moments_agree(ours(b), theirs(a), 1e-6)
        self.matcher = Matcher(model, record, tapes, hints, rules)
        self._tapes: list[Tape] = []
        self._faulty: set[str] = set()

    def fit(self) -> tuple[int, float]:
        """Say how well B suits this layout of the inputs: what is unpaired, and the first error."""
        pairing, probing = self.matcher.weights.pairing, self._probing(0)
        first = next(iter(pairing.b.matrices.values()), None)
        done = probing.follow(until=first and first.step.key)
        error = done.anchors[0].error if done.anchors else np.inf
        return len(pairing.b.matrices.keys() - pairing.pairs.keys()), error

    def run(self, strict: bool) -> Findings:
        contents = self.record.contents
        for number, probe in enumerate(contents.probes):
            if probe.name != EXTREMES or "16" not in self.model.dtype:
                events.status(f"running B: {probe.name}")
                self._check(self._probing(number))
        unmatched = self._check_tensors()
        self._check_branches()
        self._add(contents.differences)
        self._add(compiled_differences(self.model, self._batch("fresh"), "B", self._tapes))
        self._check_whole_model()
        if self.differences and not self.not_compared:
            self.model.check_repeats(self._batch("evaluation"), self._tapes[0].is_random)
        if self.differences and any(
            e.has_free_draws for e in (*self._tapes, *(p.tape for p in contents.probes))
        ):
            self.notes.append(
                "a shuffle, or a draw from Python or NumPy, may differ between the sides by chance"
            )
        differences = [*self.differences, *self.warnings] if strict else self.differences
        return Findings(
            side_a=contents.side,
            side_b=summary_of(self.model),
            differences=tuple(sorted(differences, key=lambda each: each.position)),
            warnings=() if strict else tuple(self.warnings),
            not_compared=tuple(self.not_compared),
            unmatched_a=unmatched[0],
            unmatched_b=unmatched[1],
            notes=tuple(self.notes),
            layers=tuple(self.layers),
        )

    def converted(self) -> dict[str, np.ndarray]:
        """A's own weights, in B's form."""
        theirs, weights = self.record.tensors("own"), self.matcher.weights
        return {name: weights.converted(name, theirs, own) for name, own in self.model.own.items()}

    def _batch(self, name: str) -> list[np.ndarray]:
        return [
            self.record.array(name, n).transpose(axes) for n, axes in enumerate(self.input_axes)
        ]

    def _probing(self, number: int) -> Probing:
        probe = self.record.contents.probes[number]
        return Probing(
            self.model, self.record, probe, self.matcher, self.input_axes, self.differences[:]
        )

    def _add(self, found: Iterable[Difference], to: list[Difference] | None = None) -> None:
        to = self.differences if to is None else to
        for each in found:
            if not any(_is_repeat(each, earlier) for earlier in to):
                to.append(each)

    def _at_root(self, stage: Stage, cause: str, error: float = 1.0) -> None:
        roots = (
            Place(tape.modules[0])
            for tape in (self.record.contents.probes[0].tape, self.matcher.tapes[0])
        )
        self._add([Difference.at(next(roots), next(roots), stage, cause, error, LAST)])

    def _check(self, probing: Probing) -> None:
        done, probe = probing.settle(), probing.probe
        twins, weights = probing.twins(done), self.matcher.weights
        self._tapes.append(done.tap.tape)
        earlier = {(each.path_a, each.path_b, each.stage) for each in self.differences}
        ties = list(tensors.tie_differences(weights))
        tied = {each.path_b for each, _ in ties if "tied in B" in each.cause}
        self._add(each for each, _ in ties)
        # A tensor that only B ties cannot hold both of A's.
        for each in (e for e in probing.differences if e.path_b not in tied):
            when = _WHEN.get(probe.name, "") if each.stage == "forward" else ""
            if (each.path_a, each.path_b, each.stage) not in earlier:
                self._add([each.model_copy(update={"cause": when + each.cause})])
        for step, each in (
            latent_differences(twins) if probe is self.record.contents.probes[0] else ()
        ):
            if step.key not in probing.faulty:
                self._faulty.update([step.key] if each.stage == "forward" else [])
                self._add([each])
        if done.failure and not self.differences:
            raise done.failure
        if done.failure:
            last = done.tap.tape.modules[done.tap.tape.steps[-1].module].name
            text = f"what follows B's `{last}`, since B cannot go on from A's values there"
            self.not_compared += [] if text in self.not_compared else [text]
        elif self._has_same_outputs(done) and probe.tape.training:
            explained = [name for _, names in ties for name in names]
            explained += [name for _, name in tensors.training_differences(weights, False)]
            faulty = probing.faulty | self._faulty
            self._add(
                gradient_differences(
                    done, twins, weights, _failing(probing, done), faulty, explained
                )
            )
        for each, is_warning in statistic_differences(
            self.record, done, twins, weights, _failing(probing, done), probing.wrong
        ):
            self._add([each], self.warnings if is_warning else None)
        losses = probe.added_loss, done.added_loss
        if (
            probe.tape.training
            and not self.differences
            and abs(losses[0] - losses[1]) > 10 * twins.tolerance * abs(losses[0])
        ):
            if self._both_hold_losses():
                self._at_root("gradient", contrast("the loss that the model adds itself", *losses))
            else:
                self.not_compared.append(
                    "the loss that the Keras model adds itself, which the other leaves to its loop"
                )
        self._plot(probing, done)

    def _both_hold_losses(self) -> bool:
        return self.record.contents.side.framework == self.model.conventions.title

    def _has_same_outputs(self, done: Pass) -> bool:
        counts = len(done.probe.tape.outputs), len(done.tap.tape.outputs)
        if counts[0] != counts[1]:
            self._at_root("structure", contrast("the number of outputs", *counts))
        return counts[0] == counts[1]

    def _plot(self, probing: Probing, done: Pass) -> None:
        name, tapes = probing.probe.name, (probing.probe.tape, done.tap.tape)
        for quantity, prefix in {
            "evaluation": [(name, "")],
            "training": [(name, ""), ("gradient", "gradient ")],
        }.get(name, ()):
            for anchor in (each for each in done.anchors if prefix + each.key in done.errors):
                a = b = "output"
                if anchor.step is not None:
                    steps = zip(tapes, (anchor.their_steps[0], anchor.step), strict=True)
                    a, b = (
                        tape.modules[tape.steps[n].module].name or tape.steps[n].op
                        for tape, n in steps
                    )
                key = prefix + anchor.key
                error = probing.first_errors.get(key, done.errors[key])
                limit = probing.tolerance(done, key)
                self.layers.append(
                    LayerError(a=a, b=b, quantity=quantity, error=min(error, 10), tolerance=limit)
                )

    def _check_tensors(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the tensors of A and of B that have no counterpart."""
        weights, contents, ignored = self.matcher.weights, self.record.contents, self.given.ignore
        theirs = [
            name
            for name, readers in weights.readers.items()
            if not readers and name not in ignored.a
        ]
        ours = [
            name
            for name in weights.b.weights
            if not weights.is_matched(name) and name not in ignored.b
        ]
        used = (
            used_tensors([each.tape for each in contents.probes]),
            used_tensors(self._tapes + self.matcher.tapes),
        )
        lone = []
        for label, names, numbering, ran, left_out in zip(
            "AB", (theirs, ours), (weights.a, weights.b), used, (ignored.a, ignored.b), strict=True
        ):
            trains = [
                name
                for name, each in numbering.weights.items()
                if each.trainable and name not in left_out
            ]
            if idle := [f"`{name}`" for name in trains if name not in ran]:
                self.not_compared.append(f"{label}'s {listed(idle)}, which no pass used")
            # A frozen tensor that the other side computes, or lacks, was compared by its effect.
            lone.append([name for name in names if name in ran and name in trains])
            if fixed := [f"`{name}`" for name in names if name not in trains]:
                self.notes.append(
                    f"{label}'s {listed(fixed)}: frozen and unmatched, so taken as constant"
                )
            if left_out:
                self.notes.append(
                    f"{label}'s {listed(f'`{e}`' for e in left_out)}: ignored, as the map asks"
                )
        explained = [each for each in self.differences if each.explains_tensors]
        paths = {each.path_a for each in explained}, {each.path_b for each in explained}
        self._add(tensors.unmatched_differences(weights, lone, paths))
        both = contents.holds_penalties and self.model.conventions.holds_penalties
        self._add(each for each, _ in tensors.training_differences(weights, both))
        for each, name in tensors.training_differences(weights, True) if not both else ():
            cause = f"{each.cause}; a PyTorch model leaves that to its training loop"
            self._add([] if name else [each.model_copy(update={"cause": cause})], self.warnings)
        if self.own_weights:
            self._add(conversion_differences(weights, self.record.tensors("own"), self.model.own))
        elif not (
            contents.has_trained_weights or self.model.side.weights or self.model.side.is_file
        ):
            self.warnings += tensors.initialiser_warnings(
                weights, self.record.tensors("own"), self.model.own
            )
        return tuple(theirs), tuple(ours)

    def _check_branches(self) -> None:
        tapes = [each.tape for each in self.record.contents.probes]
        for label, own in (("A", tapes), ("B", self._tapes)):
            for line in one_way_branches(own):
                self.not_compared.append(
                    f"the other way of {label}'s branch at {line}, which no input took"
                )
        if self.model.side.compile or self.record.contents.side.compiled:
            modes = [
                ("training" if e.training else "evaluation") for e in self._tapes[:2] if e.is_random
            ]
            if "evaluation" in modes:
                self.not_compared.append(
                    "the compiled model, since it draws random numbers in both modes"
                )
            elif modes:
                self.notes.append(
                    "compiled, it was compared in evaluation mode only, since training draws random numbers"
                )

    def _check_whole_model(self) -> None:
        """Run B with nothing watching or repairing it, on inputs that the pairing has not seen."""
        checks: list[tuple[str, str, Callable[[], object]]] = [
            ("tried", "perturbed weights", self.matcher.load),
            (
                "own",
                "its own weights" if self.own_weights else "A's weights",
                lambda: self.model.load(self.model.own if self.own_weights else self.converted()),
            ),
        ]
        for name, weights, load in checks:
            if self.differences:
                return
            events.status("running B: the whole model")
            load()
            expected = self.record.arrays(f"{name}-outputs")
            if (error := self._excess_error(expected)) is not None:
                cause = f"{UNKNOWN}: each layer agreed, and the whole model with {weights} does not"
                self._at_root("forward", cause, error)
        self.matcher.unload()

    def _outputs(self) -> list[np.ndarray]:
        return [
            y.copy() for y in self.model.predict(self._batch("fresh"), self._tapes[0].is_random)
        ]

    def _excess_error(self, expected: list[np.ndarray]) -> float | None:
        precision, found = (
            tolerance.precision_of(self.model.dtype, self.record.contents.side.dtype),
            self._outputs(),
        )
        errors = {n: each[2] for n, each in pair_outputs(expected, found, True).items()}
        if len(found) != len(expected):
            return 1.0
        if all(each <= precision.jitter for each in errors.values()):
            return None
        limits = dict.fromkeys(errors, 0.0)
        for sign in (1, -1):
            with self.model.jittered(sign * precision.jitter):
                for number, y in enumerate(self._outputs()):
                    limits[number] = max(limits[number], arrays.relative_error(y, found[number]))
        # Each layer's rounding adds up, and a kernel may round worse than its inputs are rounded.
        layers = sum(each.tolerance for each in self.layers if each.quantity == "evaluation")
        return next(
            (e for n, e in errors.items() if not e <= precision.tolerance(4 * limits[n] + layers)),
            None,
        )


def _failing(probing: Probing, done: Pass) -> Callable[[str], bool]:
    return lambda key: probing.fails(done, key)


def _is_repeat(new: Difference, earlier: Difference) -> bool:
    if (new.path_a, new.path_b, new.stage) != (earlier.path_a, earlier.path_b, earlier.stage):
        return False
    return new.cause == earlier.cause or (UNKNOWN in new.cause and new.line_b == earlier.line_b)


def start_comparison(
    make: Callable[[Sequence[np.ndarray]], Model],
    record: RecordFile,
    channels_last: bool,
    given: MapFile,
    own_weights: bool,
) -> Comparison:
    """Find the layout in which B takes the inputs: the first that suits it, or else the best."""
    tape, tried, failures = record.contents.probes[0].tape, [], []
    batch = [record.array("evaluation", number) for number in tape.inputs]
    options = [
        _layouts(tape, n, x, record.contents.channels_last, channels_last)
        for n, x in enumerate(batch)
    ]
    layouts = list(itertools.islice(itertools.product(*options), 9))

    def start(layout: Sequence[Axes]) -> Comparison:
        xs = [x.transpose(axes) for x, axes in zip(batch, layout, strict=True)]
        return Comparison(make(xs), record, layout, given, own_weights)

    for layout in layouts:
        try:
            comparison = start(layout)
        except ModelFailed as failure:
            failures.append(failure)
            continue
        if len(layouts) == 1 or (fit := comparison.fit()) < (0, arrays.UNRELATED / 10):
            return comparison
        tried.append(((fit[0], min(fit[1], arrays.UNRELATED)), layout))
        if layout is layouts[-1] and min(tried, key=lambda each: each[0])[1] is layout:
            return comparison
        del comparison
    if not tried:
        raise failures[0]
    return start(min(tried, key=lambda each: each[0])[1])


def _layouts(
    tape: Tape, number: int, x: np.ndarray, is_last_in_a: bool, is_last_in_b: bool
) -> list[Axes]:
    same, *moves = arrays.channel_moves(x.ndim)
    moves = moves[::-1] if is_last_in_a else moves
    is_image = x.ndim > 3 or any(
        tape.steps[n].window
        for n in tape.downstream([number], lambda n: bool(tape.steps[n].matrix))
    )
    found = (
        [moves[0], same]
        if moves and is_image and is_last_in_a != is_last_in_b
        else [same, *moves[:1]]
    )
    return list(dict.fromkeys(found if x.dtype.kind == "f" else [same]))
