"""parity.csv. A parity job writes it too, since a disagreement stops the report."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from crosstrain import workspace
from crosstrain.files import write_atomically
from crosstrain.locks import take_lock
from crosstrain.results.records import ParityRecord
from crosstrain.tables import Value, to_csv

COLUMNS = (
    "experiment",
    "framework",
    "quantity",
    "error",
    "tolerance",
    "ok",
    "reference",
    "layer",
    "step",
)


def write_parity_table(table: Path, records: Iterable[Path]) -> None:
    # Held to the end of this job, so that a job beside it cannot write an older view afterwards.
    take_lock(workspace.LOCKS / "parity-table", wait=True)
    rows: list[Sequence[Value]] = [COLUMNS]
    for record in (ParityRecord.read(path) for path in records if path.exists()):
        names = (record.experiment, record.framework)
        for each in record.comparisons:
            figures = (f"{each.error:.3g}", f"{each.tolerance:g}", str(each.ok).lower())
            rows.append((*names, each.quantity, *figures, record.reference, each.layer, each.step))
        if record.outcome == "inconclusive":
            rows.append((*names, "inconclusive", "", "", "", record.reference, "", ""))
    write_atomically(table, to_csv(rows))


def describe_disagreement(record: ParityRecord) -> str:
    first = record.failure
    assert first
    where = f'first at the layer "{first.layer}"' if first.layer else "in the loss"
    batch = f", on a batch of {first.examples}" if first.examples else ""
    return (
        f'parity: {record.framework} and {record.reference} disagree on "{record.experiment}", '
        f"{where}: at step {first.step}{batch}, {first.quantity} differs by {first.error:.2g}, "
        f"and the tolerance is {first.tolerance:g}."
    )
