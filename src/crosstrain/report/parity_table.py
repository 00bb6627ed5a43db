"""parity.csv. A parity job writes it too, since a disagreement stops the report."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from crosstrain import workspace
from crosstrain.files import write_atomically
from crosstrain.locks import take_lock
from crosstrain.results.records import ParityRecord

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
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for record in (ParityRecord.read(path) for path in records if path.exists()):
        for each in record.comparisons:
            names = map(_as_text, (record.experiment, record.framework, each.quantity))
            figures = (f"{each.error:.3g}", f"{each.tolerance:g}", str(each.ok).lower())
            where = (_as_text(record.reference), _as_text(each.layer or ""), each.step)
            writer.writerow((*names, *figures, *where))
        if record.outcome == "inconclusive":
            names = map(_as_text, (record.experiment, record.framework, "inconclusive"))
            writer.writerow((*names, "", "", "", _as_text(record.reference), "", ""))
    write_atomically(table, text.getvalue())


def _as_text(name: str) -> str:
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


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
