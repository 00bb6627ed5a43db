"""What a diverged run has in place of its model and its scores.

Snakemake wants every output that a rule declares, and a diverged run is a result like any other.
"""

from pathlib import Path

from crosstrain.files import write_atomically
from crosstrain.models.weights import DIVERGED
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import AuditRecord, RunRecord


def mark_if_diverged(files: RunFiles, *outputs: Path) -> bool:
    """If the run diverged, fill each output with a line of JSON that says so."""
    record = RunRecord.read(files.record)
    for output in outputs if record.status == "diverged" else ():
        write_atomically(output, DIVERGED + b', "diverged_at": %d}\n' % (record.diverged_at or 0))
    return record.status == "diverged"


def audit_failure(files: RunFiles, record: RunRecord) -> str | None:
    is_audited = record.status == "ok" and files.audit.exists()
    return AuditRecord.read(files.audit).failure if is_audited else None
