"""Each step's batch, as a function of the seed and the step."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from crosstrain.backends.api import Batch, NetworkSpec, ProcessGroup, share_of
from crosstrain.data.prepared import Examples
from crosstrain.graph import draws
from crosstrain.graph.graph import INPUTS, Fields, Node
from crosstrain.models.draws import generator
from crosstrain.objectives.classification import OWN_SHARE, PARTNERS
from crosstrain.study.experiments import Experiment
from crosstrain.training.augmenting import Augmentation, Rows
from crosstrain.training.device_dataset import DeviceDataset

Key = TypeVar("Key")
Made = TypeVar("Made")
Transform = Callable[[np.ndarray], np.ndarray]
_SMALL_BATCH_VALUES, _SMALL_BATCHES_AT_ONCE = 2**18, 8


@dataclass(frozen=True)
class Batches:
    examples: Examples
    transform: Transform
    experiment: Experiment
    spec: NetworkSpec
    seed: int
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    device_dataset: DeviceDataset | None = None

    def at(self, step: int) -> Batch:
        """Return this worker's share, which is all that it reads."""
        size, count = self.experiment.batch_size, len(self.examples)
        epoch, position = divmod(step, -(-count // size))
        order = example_order(count, self.seed, epoch if self.experiment.shuffle else None)
        chosen = order[position * size : (position + 1) * size]
        if draw := epoch % self.examples.draws:
            chosen = chosen.astype(np.int64) + draw * count
        parts = min(self.experiment.micro_batches, len(chosen))
        *earlier, last = (
            self._share(chosen, share_of(len(chosen), n, parts), step) for n in range(parts)
        )
        return replace(last, earlier=tuple(earlier))

    def _share(self, chosen: np.ndarray, part: slice, step: int) -> Batch:
        total, group = part.stop - part.start, self.process_group
        own = share_of(total, group.rank, group.world_size)
        if own.start == own.stop:
            batch = self._rows(chosen, slice(0, 1), step).rows(slice(0, 0))
        else:
            batch = self._rows(chosen, slice(part.start + own.start, part.start + own.stop), step)
        return replace(batch, total=total)

    def _rows(self, chosen: np.ndarray, rows: slice, step: int) -> Batch:
        total = len(chosen)
        fields = self._beside_inputs(chosen, rows, step)
        masks = {
            node.inputs[1]: self._mask(node, step, total)[rows]
            for node in self.spec.graph.of_op("dropout")
            if node.inputs[1] in self.spec.graph.inputs
        }
        if draws.KEYS in self.spec.graph.inputs:
            keys = generator(self.seed, draws.KEYS, step).integers(draws.PRIME, size=(total, 2))
            masks[draws.KEYS] = keys[rows]
        objective, everyone = self.spec.objective, slice(0, total)
        whole = partial(self._beside_inputs, chosen, everyone, step)
        fields |= objective.targets(fields, (objective.built_in or objective).terms(total, whole))
        if self.spec.graph.figures:
            fields |= self._totals(chosen, rows, step)
        return Batch({INPUTS: self._inputs(chosen, rows, step)} | fields | masks, total)

    def _beside_inputs(self, chosen: np.ndarray, rows: slice, step: int) -> Fields:
        examples, augmentation = self.examples, self._augmentation(chosen, step)
        fields = examples.beside_inputs(chosen[rows])
        if augmentation.options.moves_pixels:
            for name in examples.masks:
                fields[name] = augmentation.masks(fields[name], rows, examples.unlabelled)
            for name in examples.further_images:
                if fields[name].shape[1:3] == examples.inputs.shape[1:3]:
                    fields[name] = augmentation.images(fields[name], rows)
        if augmentation.options.mixup:
            partners = chosen[augmentation.with_partners(rows)[:-1]]
            fields[PARTNERS] = np.asarray(examples.labels)[partners]
            fields[OWN_SHARE] = np.full(len(partners), augmentation.own_share)
        return fields

    def _totals(self, chosen: np.ndarray, rows: slice, step: int) -> Fields:
        """Give a share what it must know of the whole batch, such as its count of labels."""
        division, everyone = self.spec.division, slice(0, len(chosen))
        whole = self._beside_inputs(chosen, everyone, step) if division.totals.inputs else {}
        if INPUTS in division.totals.inputs:
            whole[INPUTS] = replace(self, device_dataset=None)._inputs(chosen, everyone, step)
        return division.inputs(whole, len(chosen), rows.stop - rows.start)

    def _inputs(self, chosen: np.ndarray, rows: slice, step: int) -> np.ndarray:
        augmentation, options = self._augmentation(chosen, step), self.experiment.augment
        read: Rows = augmentation.with_partners(rows) if options.mixup else rows
        if self.device_dataset and not options.resized_crop:
            inputs = self.device_dataset.inputs(chosen, read, augmentation)
        else:
            stored = np.asarray(self.examples.inputs)[chosen[read]]
            inputs = self.transform(augmentation.images(stored, read))
        return augmentation.mixed(inputs) if options.mixup else inputs

    def _augmentation(self, chosen: np.ndarray, step: int) -> Augmentation:
        return Augmentation(self.experiment.augment, self.seed, step, len(chosen))

    def _mask(self, node: Node, step: int, total: int) -> np.ndarray:
        # Raw bits, 16 to a value: several times quicker than floats, and within 1e-5 of the rate.
        shape = self.spec.graph.types[node.inputs[1]].shape[1:]
        count = total * math.prod(shape)
        source = generator(self.seed, f"dropout/{node.layer}", step).bit_generator
        bits = source.random_raw(-(-count // 4)).view(np.uint16)[:count]
        kept = bits >= min(round(node.attributes["rate"] * 2**16), 2**16 - 1)
        return kept.view(np.uint8).reshape(total, *shape)


@lru_cache(maxsize=2)
def example_order(count: int, seed: int, epoch: int | None) -> np.ndarray:
    order = np.arange(count, dtype=np.min_scalar_type(count))
    if epoch is not None:
        generator(seed, "order", epoch).shuffle(order)
    return order


def batches_ahead(
    batch_at: Callable[[int], Batch], steps: Iterable[int], spec: NetworkSpec
) -> Generator[Batch, None, None]:
    """Make batches in the background: in one thread on a CPU, whose cores the step needs.

    Waking that thread costs more than a small batch does, so it is given several.
    """
    if spec.device == "gpu":
        return ahead(batch_at, steps, spec.threads)
    is_small = spec.share_size * math.prod(spec.graph.in_shape) <= _SMALL_BATCH_VALUES
    return ahead(batch_at, steps, at_once=_SMALL_BATCHES_AT_ONCE if is_small else 1)


def ahead(
    make: Callable[[Key], Made], keys: Iterable[Key], threads: int = 1, at_once: int = 1
) -> Generator[Made, None, None]:
    """Work as `map` does, but make the next few results in the background."""
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(threads, "input") as pool:
        for key in keys:
            waiting.append(pool.submit(make, key))
            if len(waiting) > threads + at_once:
                for _ in range(at_once):
                    yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
