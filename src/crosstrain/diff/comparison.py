"""Hold model B to a record of A, and gather the findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from crosstrain import events
from crosstrain.diff import arrays
from crosstrain.diff.causes import state, tensors
from crosstrain.diff.causes.backward import gradient_differences
from crosstrain.diff.causes.conversion import conversion_differences
from crosstrain.diff.causes.gaps import Twins
from crosstrain.diff.compiling import compiled_differences
from crosstrain.diff.coverage import check_branches, check_tensors, used_tensors
from crosstrain.diff.findings import (
    UNKNOWN,
    Difference,
    Draft,
    Findings,
    Place,
    Stage,
    contrast,
    dimensions,
)
from crosstrain.diff.following import Pass
from crosstrain.diff.matching.map_file import MapFile
from crosstrain.diff.matching.matcher import Matcher
from crosstrain.diff.matching.pairing import Hints
from crosstrain.diff.model import Model
from crosstrain.diff.probing import Probing
from crosstrain.diff.record import EVALUATION, EXTREMES, TRAINING, Probe, RecordFile
from crosstrain.diff.tracing.tape import Axes, Tape
from crosstrain.diff.whole_model import excess_error
from crosstrain.errors import naming
from crosstrain.wording import listed

_WHEN = {TRAINING: "in training, ", EXTREMES: "on very large or small inputs, "}


@dataclass
class Comparison:
    model: Model
    record: RecordFile
    input_axes: Sequence[Axes]
    given: MapFile
    own_weights: bool

    def __post_init__(self) -> None:
        model, record = self.model, self.record
        with naming("--map"):
            pins, rules = self.given.resolved(record.numbering, model.numbering)
        model.load(model.perturbed())
        tapes = [model.survey(self._batch(EVALUATION), training=False).tape]
        if not used_tensors(tapes) >= model.own.keys():
            tapes.append(model.survey(self._batch(TRAINING), training=True).tape)
        hints = Hints(dict(pins), (self.given.ignore.a, self.given.ignore.b))
        if self.own_weights:
            theirs = cache(lambda name: arrays.moments(record.tensors("own")[name]))
            ours = cache(lambda name: arrays.moments(model.own[name]))
            hints.have_same_values = lambda a, b: arrays.moments_agree(ours(b), theirs(a), 1e-6)
        self.matcher, self._draft = Matcher(model, record, tapes, hints, rules), Draft()
        self._tapes: list[Tape] = []
        self._faulty: set[str] = set()

    def fit(self) -> tuple[int, float]:
        """Say how well B suits its inputs' layout: its unpaired matrices, and the first error."""
        pairing = self.matcher.weights.pairing
        first = next((each.step.key for each in pairing.b.matrices.values()), None)
        anchors = self._probing(self.record.contents.probes[0]).follow(until=first).anchors
        unpaired = pairing.b.matrices.keys() - pairing.pairs.keys()
        return len(unpaired), anchors[0].error if anchors else math.inf

    def run(self, strict: bool) -> Findings:
        model, contents, draft = self.model, self.record.contents, self._draft
        for probe in contents.probes:
            if probe.name != EXTREMES or "16" not in model.dtype:
                events.status(f"running B: {probe.name}")
                self._check(probe)
        tapes = [each.tape for each in contents.probes], self._tapes + self.matcher.tapes
        unmatched = check_tensors(draft, self.matcher.weights, tapes, self.given.ignore)
        check_branches(draft, (tapes[0], self._tapes), model.side.compile or contents.side.compiled)
        self._check_weights()
        draft.add(contents.differences)
        draft.add(compiled_differences(model, self._batch("fresh"), "B", self._tapes))
        self._check_whole_model()
        if draft.differences and not draft.not_compared:
            model.check_repeats(self._batch(EVALUATION), self._tapes[0].is_random)
        self._add_notes([*tapes[0], *tapes[1]])
        return draft.finished((contents.side, model.summary()), unmatched, strict)

    def converted(self) -> dict[str, np.ndarray]:
        """Give A's own weights in B's form."""
        theirs, weights = self.record.tensors("own"), self.matcher.weights
        return {name: weights.converted(name, theirs, own) for name, own in self.model.own.items()}

    def _batch(self, name: str) -> list[np.ndarray]:
        axes = enumerate(self.input_axes)
        return [self.record.array(name, number).transpose(own) for number, own in axes]

    def _probing(self, probe: Probe, may_search: bool = True) -> Probing:
        known = self._draft.differences[:]
        return Probing(
            self.model, self.record, probe, self.matcher, self.input_axes, known, may_search
        )

    def _at_root(self, stage: Stage, cause: str, error: float = 1.0) -> None:
        a, b = self.record.contents.probes[0].tape.modules[0], self.matcher.tapes[0].modules[0]
        self._draft.add([Difference.at(Place(a), Place(b), stage, cause, error)])

    def _check(self, probe: Probe) -> None:
        probing, draft = self._probing(probe), self._draft
        done = probing.settle()
        if probing.is_stale:
            del done
            probing = self._probing(probe, may_search=False)
            done = probing.settle()
        twins, counts = probing.twins(done), [len(e.outputs) for e in (probe.tape, done.tap.tape)]
        self._tapes.append(done.tap.tape)
        self._faulty |= probing.faulty
        self._report_forward(probing, twins)
        if done.failure and not draft.differences:
            raise done.failure
        if done.failure:
            tape = done.tap.tape
            names = filter(None, (tape.modules[each.module].name for each in reversed(tape.steps)))
            last = next(names, "input")
            draft.leave_out(f"what follows B's `{last}`, since B cannot go on from A's values")
        elif counts[0] != counts[1]:
            self._at_root("structure", contrast("the number of outputs", *counts))
        elif probe.tape.training:
            self._check_training(probing, done, twins)
        statistics = state.statistic_differences(
            self.record, done, twins, self.matcher.weights, probing.judge, probing.wrong
        )
        for each, is_warning in statistics:
            draft.add([each], as_warnings=is_warning)
        if probe.has_nan and probe.name != EXTREMES:
            draft.leave_out(f"the NaN that A gives in {probe.name}")
        if probe.name in (EVALUATION, TRAINING):
            draft.layers += probing.layer_errors(done)

    def _report_forward(self, probing: Probing, twins: Twins) -> None:
        draft = self._draft
        earlier = {(each.path_a, each.path_b, each.stage) for each in draft.differences}
        ties = list(tensors.tie_differences(self.matcher.weights))
        draft.add(each.difference for each in ties)
        # A tensor that only B ties cannot hold both of A's, so its layer is bound to differ.
        bound = {each.difference.path_b for each in ties if each.side == "B"}
        for each in probing.differences:
            when = _WHEN.get(probing.probe.name, "") if each.stage == "forward" else ""
            if (each.path_a, each.path_b, each.stage) not in earlier and each.path_b not in bound:
                draft.add([each.model_copy(update={"cause": when + each.cause})])
        latent = state.latent_differences(twins) if probing.probe.name == EVALUATION else ()
        for step, each in latent:
            if step.key not in probing.faulty:
                self._faulty.update([step.key] if each.stage == "forward" else [])
                draft.add([each])

    def _check_training(self, probing: Probing, done: Pass, twins: Twins) -> None:
        weights, draft = self.matcher.weights, self._draft
        if not probing.differences:
            draft.add(state.hidden_dropouts(twins))
        faulty = probing.theirs_faulty, self._faulty
        excused = [name for each in tensors.tie_differences(weights) for name in each.tensors]
        excused += [name for _, name in tensors.frozen_differences(weights)]
        draft.add(gradient_differences(done, twins, weights, probing.judge, faulty, excused))
        losses = done.probe.added_loss, done.added_loss
        if draft.differences or math.isclose(*losses, rel_tol=10 * twins.tolerance):
            return
        if self.record.contents.side.framework == self.model.conventions.title:
            self._at_root("gradient", contrast("the loss that the model adds itself", *losses))
        else:
            draft.leave_out(
                "the loss that the Keras model adds itself, which the other leaves to its loop"
            )

    def _check_weights(self) -> None:
        model, contents, weights = self.model, self.record.contents, self.matcher.weights
        self._draft.add(each for each, _ in tensors.frozen_differences(weights))
        both_can = contents.holds_penalties and model.conventions.holds_penalties
        remark = "" if both_can else "; a PyTorch model leaves that to its training loop"
        self._draft.add(tensors.setting_differences(weights, remark), as_warnings=not both_can)
        if self.own_weights:
            self._draft.add(conversion_differences(weights, self.record.tensors("own"), model.own))
        elif not (contents.has_trained_weights or model.side.has_trained_weights):
            found = tensors.initialiser_warnings(weights, self.record.tensors("own"), model.own)
            self._draft.add(found, as_warnings=True)

    def _check_whole_model(self) -> None:
        """Run B with nothing watching or repairing it, on inputs that the pairing has not seen."""
        model, layers = self.model, self._draft.layers
        rounding = sum(each.tolerance for each in layers if each.quantity == EVALUATION)
        for name in ("tried", "own"):
            if self._draft.differences:
                return
            events.status("running B: the whole model")
            if name == "tried":
                self.matcher.load()
            else:
                model.load(model.own if self.own_weights else self.converted())
            batch, is_random = self._batch("fresh"), self._tapes[0].is_random
            if error := excess_error(model, self.record, name, batch, is_random, rounding):
                weights = (
                    "perturbed weights" if name == "tried" else "the weights as they were loaded"
                )
                cause = f"{UNKNOWN}: each layer agreed, and the whole model with {weights} does not"
                self._at_root("forward", cause, error)

    def _add_notes(self, tapes: Sequence[Tape]) -> None:
        notes, is_different = self._draft.notes, bool(self._draft.differences)
        if not self.own_weights and (names := [f"`{e}`" for e in self.matcher.rearranged()]):
            notes.append(
                f"A's weights must be reordered for {listed(names)}; --save-weights does that"
            )
        for number, (x, axes) in enumerate(
            zip(self._batch("fresh"), self.input_axes, strict=True), 1
        ):
            if x.ndim == 3 and tuple(axes) != (0, 1, 2):
                notes.append(f"B was given input {number} transposed, as {dimensions(x.shape[1:])}")
        if is_different and any(each.has_free_draws for each in tapes):
            notes.append("a shuffle, or a draw from Python or NumPy, may differ by chance")
        if not is_different and "16" in self.model.dtype + self.record.contents.side.dtype:
            notes.append("16 bits round by about a percent, which hides any smaller fault")
