"""Take another framework through a trial from the first one's states, and compare the two."""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from crosstrain import events
from crosstrain.backends import start_backend
from crosstrain.backends.api import Network, ProcessGroup
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.errors import CrosstrainError
from crosstrain.files import as_keyed, remove
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, StartingJob, WorkerSpec
from crosstrain.report.parity_table import describe_disagreement, write_parity_table
from crosstrain.results.layout import Results
from crosstrain.results.records import Comparison, ParityRecord
from crosstrain.training.parity.conditioning import explained_errors
from crosstrain.training.parity.errors import QUANTITIES, errors, tolerance_of, worst_of
from crosstrain.training.parity.probes import (
    Probe,
    all_finite,
    blew_up,
    read_probes,
    state_before,
    take_step,
)
from crosstrain.training.parity.trial import Trial, trials


class ParityJob(StartingJob):
    """Another framework's half of a parity check."""

    stage = "parity"
    probe: Path
    reference: str
    record: Path
    judges: tuple[Path, ...] = ()
    """An experiment's last such job is given all of its records, for the verdict."""
    stops_on_disagreement: bool = True
    pairs: tuple[tuple[str, str], ...] = ()
    imports: dict[str, str] = {}
    """parity.csv is made from the records of all the study's pairs and imports."""

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        both = trials(self.config, self.data, self.graph, self.seed, worker.placement)
        backend = start_backend(self.framework.backend, both[0].spec, ProcessGroup())
        with read_probes(self.probe) as probes:
            own, exact = (Findings(trial, probes[trial.spec.precision]) for trial in both)
            _compare_trial(backend, own)
            gc.collect()  # A network holds itself, through its compiled steps.
            exact_network = _compare_trial(backend, exact)
            notes = []
            if all(each.ok for each in exact.comparisons):
                notes = [*_excuse_lost_precision(own, exact_network), *_excuse_tipped(own)]
        comparisons = sorted(worst_of(own.comparisons + exact.comparisons), key=_telling_first)
        ParityRecord(
            experiment=self.config.name,
            framework=self.framework.name,
            reference=self.reference,
            comparisons=tuple(comparisons),
            notes=tuple(notes),
            device=worker.placement.device,
            unfinished=own.unfinished or exact.unfinished,
        ).write(self.record)

    def run(self, placement: Placement) -> list[Path]:
        remove(self.record)
        with as_keyed(self.digests):
            run_group(self, placement)
        write_parity_table(Results(self.results), self.pairs, self.imports)
        record = ParityRecord.read(self.record)
        for note in record.notes:
            events.warn(note)
        if record.outcome == "holds":
            events.note(f"parity with {record.reference} holds")
        elif record.outcome == "inconclusive":
            events.warn(f"parity with {record.reference} is inconclusive: {record.reason}")
        return [self.record]

    def verify(self) -> None:
        records = [ParityRecord.read(file) for file in self.judges]
        if not any(record.failure for record in records):
            return
        if self.stops_on_disagreement:
            raise CrosstrainError(
                f"{describe_disagreement(records)}\nThis experiment does not train. "
                f"{Results(self.results).parity_table} has every figure; "
                "`parity: {on_failure: warn}` would train it all the same."
            )
        events.warn(describe_disagreement(records))


@dataclass
class Findings:
    trial: Trial
    probes: list[Probe]
    """The reference framework's results."""
    comparisons: list[Comparison] = field(default_factory=list)
    unfinished: str | None = None


def _telling_first(comparison: Comparison) -> tuple[int, ...]:
    """Failures lead, in the order of computation, and float64's before the run's own."""
    is_exact = comparison.quantity.endswith("_float64")
    if comparison.ok:
        return 1, is_exact
    return 0, list(QUANTITIES).index(comparison.quantity.removesuffix("_float64")), not is_exact


def _compare_trial(backend: Backend, findings: Findings) -> Network:
    """Add a comparison for each step, quantity and tensor, and return the network it built."""
    trial, probes, spec = findings.trial, findings.probes, findings.trial.spec
    network = build_network(backend, spec)
    if not all_finite(trial.weights):
        findings.unfinished = "the starting weights are not all finite"
        return network
    suffix, compared = "_float64" if spec.precision == "float64" else "", 0
    for number, (step, theirs) in enumerate(zip(trial.steps, probes, strict=False)):
        earlier = probes[:number]
        state = state_before(trial, earlier)
        # Their gradients, if not finite, would make a sound framework seem to blow up too.
        given = theirs.seen.gradients if all_finite(theirs.seen.gradients) else None
        ours = take_step(network, spec, step, state, given)
        if blew_up(step, ours, earlier) and blew_up(step, theirs, earlier):
            break
        compared += 1
        findings.comparisons += (
            Comparison(
                quantity=quantity + suffix,
                error=error,
                tolerance=tolerance_of(quantity, spec),
                ok=error <= tolerance_of(quantity, spec),
                layer=layer,
                step=number,
                examples=step.size,
            )
            for (quantity, layer), error in errors(spec, step, state.weights, ours, theirs)
        )
        del ours
    if compared < len(trial.steps):
        findings.unfinished = (
            f"the numbers blew up in both frameworks after {compared} of {len(trial.steps)} steps "
            f"in {spec.precision}"
        )
    return network


def _excuse_lost_precision(own: Findings, exact: Network) -> Iterator[str]:
    """Drop the disagreements that the model's conditioning explains, and yield a note on them."""
    trial, apart = own.trial, [each for each in own.comparisons if not each.ok]
    explained = {
        step: explained_errors(
            exact, trial.spec, trial.steps[step], state_before(trial, own.probes[:step])
        )
        for step in sorted({each.step for each in apart if math.isfinite(each.error)})
    }
    excused = [
        each
        for each in apart
        if math.isfinite(each.error)
        and each.error <= explained[each.step].get((each.quantity, each.layer), 0)
    ]
    if excused:
        own.comparisons = [each for each in own.comparisons if each.ok or each not in excused]
        first = excused[0]
        yield (
            f"this model loses precision in {trial.spec.precision}: on a batch of "
            f"{first.examples}, {first.quantity} differs by {first.error:.2g}"
            f"{f' at {first.layer}' if first.layer else ''}, which rounding explains, and float64 "
            "agrees. The usual causes are a feature that is far larger than its spread, and a "
            "batch norm over very few values"
        )


def _excuse_tipped(own: Findings) -> Iterator[str]:
    """Drop a step whose gradients disagree, if those of every other step of its shape agree.

    A gradient jumps when rounding tips a ReLU, and a batch norm can magnify that without bound, so
    no tolerance holds on every batch. A faulty kernel is wrong on the other batches too.
    """
    for quantity, name in (("gradient", "gradients"), ("train_update", "updates")):
        found = [each for each in own.comparisons if each.quantity == quantity]
        for size in sorted({each.examples or 0 for each in found}):
            alike = [each for each in found if each.examples == size]
            apart = [each for each in alike if not each.ok]
            alone = len({each.step for each in apart}) == 1 < len({each.step for each in alike})
            if alone and all(math.isfinite(each.error) for each in apart):
                own.comparisons = [each for each in own.comparisons if each.ok or each not in apart]
                yield (
                    f"{own.trial.spec.precision}: step {apart[0].step}'s {name} differ by "
                    f"{apart[0].error:.2g} at {apart[0].layer} and another step's agree, as when "
                    "rounding tips a ReLU; the float64 gradients agree"
                )
