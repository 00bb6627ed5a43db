"""What the runs ran on and with: machines, versions, data and what `tuned` did."""

from collections import Counter
from dataclasses import dataclass

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.wording import counted, listed

MAX_SKIPPED = 50
_PER_RUN = {"image": None, "commit": None}


@dataclass(frozen=True)
class Card:
    title: str
    facts: dict[str, str | None]
    items: tuple[str, ...] = ()


def machines(analysis: Analysis) -> list[Card]:
    records = [(group.source, run.record) for group in analysis.groups for run in group.runs]
    cards = []
    for alike in gather(
        records, lambda each: (each[0], each[1].machine.model_copy(update=_PER_RUN))
    ).values():
        source, machine = alike[0][0], alike[0][1].machine
        used = [record for _, record in alike]
        versions = sorted({f"{name} {v}" for r in used for name, v in r.versions.items()})
        facts = {
            "Processor": machine.cpu,
            "Size": f"{counted(machine.cores, 'core')}, {machine.memory_mb / 1024:.1f} GB",
            "GPU": machine.gpu,
            "Driver": machine.gpu_driver,
            "System": machine.system,
            "Ran on": listed(
                f"{r.placement.device} with {counted(r.placement.threads, 'thread')}" for r in used
            ),
            "Precision": listed(record.setup.experiment.precision for record in used),
            "Libraries": ", ".join(versions),
            "Image": listed(r.machine.image for r in used if r.machine.image),
            "Commit": listed(r.machine.commit for r in used if r.machine.commit),
            "Runs": f"{len(used):,}",
        }
        cards.append(Card(" · ".join(filter(None, (source, machine.hardware))), facts))
    return cards


def datasets(analysis: Analysis) -> list[Card]:
    by_data = gather(analysis.groups, lambda group: group.record.keys.data)
    return [_dataset(groups) for groups in by_data.values()]


def _dataset(groups: list[Group]) -> Card:
    manifest, skipped = groups[0].record.dataset, groups[0].record.dataset.skipped
    splits = ("train", "validation", "test")
    facts = {
        "Samples": ", ".join(f"{manifest.count(s):,} {s}" for s in splits if manifest.count(s)),
        "Shape": " × ".join(map(str, manifest.shape)),
        "Classes": f"{len(manifest.classes):,}",
        "Models": listed(
            f"{g.record.setup.experiment.model} ({g.record.parameters:,} parameters)"
            for g in groups
        ),
        "Prepared with": ", ".join(f"{name} {v}" for name, v in manifest.versions.items()),
        "Skipped": counted(len(skipped), "broken image") if skipped else None,
    }
    more = [f"… and {len(skipped) - MAX_SKIPPED:,} more"] * (len(skipped) > MAX_SKIPPED)
    title = f"Dataset {groups[0].record.setup.experiment.dataset}"
    return Card(title, facts, (*skipped[:MAX_SKIPPED], *more))


def tunings(analysis: Analysis) -> list[Card]:
    tuned = [group for group in analysis.groups if group.record.tuning]
    alike = gather(tuned, lambda group: (group.contender, group.record.tuning))
    variants = Counter(name for name, _ in alike)
    return [
        Card(name + f", in {listed(g.experiment for g in groups)}" * (variants[name] > 1), {}, done)
        for (name, done), groups in alike.items()
    ]
