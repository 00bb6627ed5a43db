"""The purity check: a model's results must depend on its inputs, weights and draws alone.

State that only logs is harmless. So what a pass changes is set to the values that a long run would
give it, and is refused only if the model's results then change.
"""

import os
import random
import re
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, cast

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.graph import INPUTS, Fields
from crosstrain.importers import modules, user_code
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Draws, Original, Pass, PassInputs, differentiated
from crosstrain.importers.proof.comparison import cotangents_for
from crosstrain.importers.proof.gradients import COTANGENT_SIZES
from crosstrain.importers.proof.state import Slot, differences, state_of
from crosstrain.importers.user_code import UNKNOWN_PLACE, Refusal
from crosstrain.models.weights import Tensors
from crosstrain.wording import listed

# A counter is set to these, whatever its code compares it with. Most periods divide the last two.
_LATE_STEPS = (37, 10_080_000 - 1, 10_080_000)
_MOST_MILESTONES = 40
_LONGEST_HISTORY = 10**6
_ADVANCING_SECONDS = 0.5
_TOLERANCE = 1e-9
_DRAWS = "it draws from Python's or NumPy's generator as it runs"
_OVERRIDES = "it overrides {}, but the experiment sets the loss and the training step"


@dataclass
class Purity:
    original: Original
    """A new original, which the check leaves unfit for any other use."""
    input_spec: InputSpec
    tensors: Tensors
    batches: tuple[Fields, Fields]
    trains: bool
    """False for a model that only ever runs as in evaluation."""
    code: set[CodeType] = field(default_factory=set)
    """The functions that the passes ran, other than a framework's."""
    written: set[str] = field(default_factory=set)
    """The weights and statistics that the passes changed."""

    def refusals(self) -> list[Refusal]:
        found = [
            (_OVERRIDES.format(getattr(each, "__name__", each)), user_code.place_of_code(each))
            for each in self.original.overridden_methods()
        ]
        found += self._state_refusals()
        if self._reseeds():
            found.append(("it sets a seed as it runs, so its draws repeat", UNKNOWN_PLACE))
        for size in COTANGENT_SIZES if self.original.gradients.has_hooks else ():
            self._passes(self.batches[0], size)
        return found + list(self.original.gradients.refusals())

    def _state_refusals(self) -> list[Refusal]:
        fresh = self._state()
        with self._profiling() as drawing:
            first = self._passes(self.batches[0])
        settled = self._state()
        if not (drawing or differences(fresh, settled)):
            return []
        # A first pass may set things up, which draws and fills caches.
        with self._profiling() as drawing:
            self._passes(self.batches[1])
        moving = differences(settled, self._state())
        if own := [name for name, each in moving.items() if each.kind == "generator"]:
            return [("it draws from a random generator of its own", name) for name in own]
        if drawing:
            return [(_DRAWS, place) for place in drawing]
        if not _are_alike(first, self._passes(self.batches[0])):
            return [self._state_refusal(moving or differences(fresh, settled))]
        return self._fast_forward(first, moving)

    def _fast_forward(self, first: list[Pass], moving: dict[str, Slot]) -> list[Refusal]:
        """Set all that moves to later values. A counter that wraps round may then move another."""
        tried: dict[str, Slot] = {}
        for _ in range(2):
            if moving.keys() <= tried.keys():
                break
            tried, before = tried | moving, self._state()
            counts = any(map(self._could_count, tried.values()))
            for step in sorted({*_LATE_STEPS, *(self._milestones(before) if counts else ())}):
                if not self._holds_at(step, tried, first):
                    return [self._state_refusal(tried)]
            moved = differences(before, self._state()).items()
            # A history's new entries are no counters.
            own = ((n, e) for n, e in moved if n in before or not n.endswith("]"))
            moving = {n: e for n, e in own if e.kind == "number"}
        return []

    def _holds_at(self, step: int, names: Iterable[str], first: list[Pass]) -> bool:
        now = self._state()
        for slot in (now[name] for name in names if name in now):
            self._advance(slot, step)
        try:
            return _are_alike(first, self._passes(self.batches[0]))
        except user_code.ModelFailed as error:
            # A log that is too short for such a step says nothing of the results.
            return isinstance(error.__context__, LookupError | StopIteration)

    def _advance(self, slot: Slot, step: int) -> None:
        value, length = slot.value, min(step, _LONGEST_HISTORY)
        if slot.kind == "number" and slot.assign:
            slot.assign(type(value)(step))
        elif isinstance(value, np.ndarray):
            with suppress(ValueError, OverflowError):
                value.fill(step)
        elif slot.kind == "array":
            self.original.assign(value, np.full(value.shape, step))
        elif isinstance(value, list | deque) and value:
            value.extend([value[-1]] * (length - len(value)))
        elif slot.kind == "iterator":
            until = time.monotonic() + _ADVANCING_SECONDS
            for _ in islice(value, length):
                if time.monotonic() > until:
                    break

    def _milestones(self, state: Mapping[str, Slot]) -> list[int]:
        """List the numbers that the model's code could compare a counter with, and those before."""
        own = [each for each in self.code if user_code.is_local(each.co_filename)]
        words = _names_used_by(own)
        numbers = [
            x for code in own for e in code.co_consts for x in (e if type(e) is tuple else [e])
        ]
        numbers += [
            each.value
            for name, each in state.items()
            if each.kind == "number" and _last_word(name) in words
        ]
        whole = {int(x) for x in numbers if type(x) in (int, float) and 2 < x < 2**31}
        return [x for each in sorted(whole)[-_MOST_MILESTONES:] for x in (each - 1, each)]

    def _passes(self, examples: Fields, size: float = 1.0) -> list[Pass]:
        """Take a pass in each mode, always from the same tensors and with the same draws."""
        xs, run = self.input_spec.arguments(examples), self.original.run
        passes = [run(self.tensors, PassInputs(xs, Draws.in_evaluation("purity", len(xs[0]), [])))]
        if self.trains:
            random = np.random.default_rng(0)
            draw = Draws(
                "purity", random.integers(draws.PRIME, size=(len(examples[INPUTS]), 2)), []
            )
            outputs = passes[0].outputs
            weights = cotangents_for(outputs, outputs[differentiated(outputs)[0]].shape, random)
            cotangents = {label: np.asarray(size * x) for label, x in weights.items()}
            passes.append(run(self.tensors, PassInputs(xs, draw, cotangents)))
        self.written.update(name for each in passes for name in each.statistics)
        return [replace(each, modules={}) for each in passes]

    def _reseeds(self) -> bool:
        """Say whether the passes leave the framework's generator alike from any seed."""
        generators, states = self.original.generators, []
        if not any({"seed", "manual_seed", "set_seed"} & set(e.co_names) for e in self.code):
            return False
        for seed in (1, 2):
            generators.seed(seed)
            self._passes(self.batches[0])
            states.append(generators.own_state())
        return states[0] is not None and states[0] == states[1]

    def _could_count(self, slot: Slot) -> bool:
        if slot.kind != "array":
            return True
        value = slot.value
        array = value if isinstance(value, np.ndarray) else self.original.as_array(value)
        return np.size(cast(np.ndarray, array)) == 1

    def _state(self) -> dict[str, Slot]:
        words, counters = _names_used_by(self.code), self.original.unread_counters().items()
        unread = [each for name, own in counters if name not in words for each in own]
        loaded = [each for name, each in self.original.stored().items() if name in self.tensors]
        return state_of(self.original, [*loaded, *unread])

    def _state_refusal(self, names: Iterable[str]) -> Refusal:
        """A framework's own notes change too, so name only what the model's code mentions."""
        words = _names_used_by(self.code)
        place = listed(name for name in names if _last_word(name) in words) or "its state"
        return "this changes as the model runs, and its results depend on it", place

    @contextmanager
    def _profiling(self) -> Iterator[dict[str, None]]:
        """Note the functions that run, and yield the places that draw from Python or NumPy."""
        before, ran, places = modules.host_random_state(), set[CodeType](), dict[str, None]()

        def listen(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                ran.add(frame.f_code)
            elif event == "c_call" and _is_draw(function, frame.f_code.co_filename):
                stack = [(each.f_code.co_filename, line) for each, line in walk_stack(frame)]
                if not any(file == tempfile.__file__ for file, _ in stack):
                    places[user_code.place_of(stack[::-1], *user_code.FRAMEWORKS)] = None

        sys.setprofile(listen)
        try:
            yield places
        finally:
            sys.setprofile(None)
        self.code |= {each for each in ran if user_code.is_model_code(each.co_filename)}
        if modules.host_random_state() != before and not places:
            places[UNKNOWN_PLACE] = None


def _is_draw(function: Any, caller: str) -> bool:
    """A generator that is made for one pass leaves no state, but asks the system for its seed."""
    if function is os.urandom:
        return caller == random.__file__ or user_code.is_local(caller)
    return isinstance(getattr(function, "__self__", None), random.Random)


def _names_used_by(code: Iterable[CodeType]) -> set[object]:
    """List the names and the keys that these functions use."""
    parts = (part for e in code for part in (e.co_names, e.co_freevars, e.co_consts))
    return {word for part in parts for word in part if isinstance(word, str)}


def _last_word(path: str) -> str:
    return re.findall(r"[^\W\d]\w*", path)[-1]


def _are_alike(first: list[Pass], second: list[Pass]) -> bool:
    def results(passes: list[Pass]) -> dict[object, np.ndarray]:
        return {
            (number, kind, name): value
            for number, each in enumerate(passes)
            for kind, own in enumerate((each.outputs, each.gradients, each.statistics))
            for name, value in own.items()
        }

    ours, theirs = results(first), results(second)
    return ours.keys() == theirs.keys() and all(
        value.shape == theirs[key].shape
        and np.allclose(value, theirs[key], _TOLERANCE, _TOLERANCE**2, equal_nan=True)
        for key, value in ours.items()
    )
