"""parity.csv. A parity job writes it too, since a disagreement stops the report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from crosstrain import workspace
from crosstrain.files import write_atomically
from crosstrain.locks import take_lock
from crosstrain.results.layout import Results
from crosstrain.results.records import ImportRecord, ParityRecord
from crosstrain.tables import Value, to_csv
from crosstrain.wording import listed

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


def read_proofs(results: Results, imports: Mapping[str, str]) -> list[ParityRecord]:
    files = {experiment: results.import_record(key) for experiment, key in imports.items()}
    return [ImportRecord.read(file).proof(name) for name, file in files.items() if file.exists()]


def write_parity_table(
    results: Results, pairs: Iterable[tuple[str, str]], imports: Mapping[str, str]
) -> None:
    # Held to the end of this job, so that a job beside it cannot write an older view afterwards.
    take_lock(workspace.LOCKS / "parity-table", wait=True)
    rows: list[Sequence[Value]] = [COLUMNS]
    files = (results.parity(*pair) for pair in pairs)
    records = map(ParityRecord.read, filter(Path.exists, files))
    for record in (*read_proofs(results, imports), *records):
        names = (record.experiment, record.framework)
        for each in record.comparisons:
            figures = (f"{each.error:.3g}", f"{each.tolerance:g}", str(each.ok).lower())
            rows.append((*names, each.quantity, *figures, record.reference, each.layer, each.step))
        if record.outcome == "inconclusive":
            rows.append((*names, "inconclusive", "", "", "", record.reference, "", ""))
    write_atomically(results.parity_table, to_csv(rows))


def describe_disagreement(records: Sequence[ParityRecord]) -> str:
    """`records` are one experiment's, each of a framework against the first."""
    lines = [_describe_pair(record) for record in records if record.failure]
    if apart := standing_apart(records):
        lines.insert(0, f"parity: {apart}.")
    return "\n".join(lines)


def standing_apart(records: Sequence[ParityRecord]) -> str | None:
    """Name the odd one out. That takes three frameworks, and is not always clear even then."""
    failed = [(record, record.failure) for record in records if record.failure]
    holding = [record.framework for record in records if record.outcome == "holds"]
    if not failed or len(failed) + len(holding) < 2:
        return None
    reference, names = records[0].reference, [record.framework for record, _ in failed]
    if holding and len(failed) == 1:
        return f"{names[0]} stands apart, since {listed([reference, *holding])} agree"
    first = failed[0][1]
    alike = all(
        (each.quantity, each.layer, each.step) == (first.quantity, first.layer, first.step)
        and math.isclose(each.error, first.error, rel_tol=0.01)
        for _, each in failed
    )
    if alike and not holding:
        return (
            f"{reference} stands apart, since {listed(names)} all differ from it at the same place "
            "and by the same amount"
        )
    agreeing = f", which agrees with {listed(holding)}" if holding else ""
    return f"no single framework stands apart: {listed(names)} differ from {reference}{agreeing}"


def _describe_pair(record: ParityRecord) -> str:
    first = record.failure
    assert first
    where = f'first at the layer "{first.layer}"' if first.layer else "in the loss"
    batch = f", on a batch of {first.examples}" if first.examples else ""
    return (
        f'parity: {record.framework} and {record.reference} disagree on "{record.experiment}", '
        f"{where}: at step {first.step}{batch}, {first.quantity} differs by {first.error:.2g}, "
        f"and the tolerance is {first.tolerance:g}."
    )
