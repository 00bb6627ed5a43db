"""`ema`, `keep` and `patience`: which weights a run scores and keeps, and when it stops early."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from crosstrain import events
from crosstrain.backends.api import AVERAGE, Network, NetworkSpec, State
from crosstrain.models.weights import Tensors
from crosstrain.study.experiments import Experiment
from crosstrain.training.checkpoints import BEST, Best, Checkpoint, Origin
from crosstrain.training.history import EpochRow


class Keeper:
    """A run's best validation epoch so far, with its weights if the run is to keep them."""

    def __init__(self, experiment: Experiment, spec: NetworkSpec, network: Network) -> None:
        self._experiment, self._spec, self._network = experiment, spec, network
        self._keeps_best = experiment.keep == "best"
        self.best, self._kept = Best(), Tensors()

    @property
    def is_out_of_patience(self) -> bool:
        return self.best.exhausts(self._experiment.patience)

    @property
    def may_stop(self) -> bool:
        """Whether the next epoch's score could end the run."""
        return self.best.waited + 1 == self._experiment.patience

    @property
    def kept_epoch(self) -> int | None:
        return self.best.epoch if self._keeps_best else None

    @property
    def slots(self) -> Tensors:
        """What a checkpoint holds besides the network's state."""
        return {name + BEST: value for name, value in self._kept.items()}

    def scored_weights(self) -> Tensors:
        return _averaged(self._network.read_state(with_slots=bool(self._spec.averaged)))

    def model(self, state: State) -> Tensors:
        """Choose the weights that a run leaves, if it ends in this state."""
        return _averaged(state) | self._kept

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Put the moving averages in place of the network's weights, for as long as it scores."""
        names = self._spec.averaged
        state = self._network.read_state() if names else State({})
        if names:
            self._network.write_state(State({n: state.slots[n + AVERAGE] for n in names}))
        yield
        if names:
            self._network.write_state(State({n: state.weights[n] for n in names}))

    def consider(self, row: EpochRow, weights: Callable[[], Tensors]) -> None:
        """`weights` gives those that the epoch was scored with."""
        if row.scored_on != "validation":
            return
        objective, best = self._spec.objective, self.best
        score = row.val[1 if objective.metrics else 0] * objective.lead.sign
        # Outputs that are not numbers still have an accuracy, but their loss gives them away.
        if score > best.score and not math.isnan(row.val[0]):
            self.best = Best(epoch=row.epoch, score=score)
            self._kept = weights() if self._keeps_best else {}
        else:
            self.best = best.model_copy(update={"waited": best.waited + 1})

    def restore(self, checkpoint: Checkpoint, origin: Origin, *, is_own: bool) -> None:
        """Another run's checkpoint may lack its best weights, or have been scored another way."""
        header, state, rows = checkpoint.header, checkpoint.state, checkpoint.history.epochs
        is_alike = is_own or _scoring(header.origin) == _scoring(origin)
        has_weights = header.origin.config.experiment.keep == "best" or not self._keeps_best
        if is_alike and has_weights and header.best:
            names = [name for name in state.slots if self._keeps_best and name.endswith(BEST)]
            self.best, self._kept = header.best, {State.tensor_of(n): state.slots[n] for n in names}
            return
        if is_alike and rows and rows[-1].step == header.position.step:
            self.consider(rows[-1], lambda: _averaged(state))
        if rows and (self._keeps_best or self._experiment.patience):
            events.note("the best epoch is chosen among those from this checkpoint on")


def _averaged(state: State) -> Tensors:
    return {name: state.slots.get(name + AVERAGE, value) for name, value in state.weights.items()}


def _scoring(origin: Origin) -> tuple[object, ...]:
    experiment = origin.config.experiment
    return experiment.ema, experiment.traced, origin.dataset.class_counts
