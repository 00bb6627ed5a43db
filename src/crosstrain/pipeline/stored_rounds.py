"""Which of the stored rounds still serve a timing job, and which it would replace."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.keys import key_of
from crosstrain.pipeline.stamps import read_stamp
from crosstrain.results.layout import ModelFiles, Results
from crosstrain.results.records import ImportRecord
from crosstrain.results.timing import TimingRecord
from crosstrain.stages.timing import TimingJob


def overlapping(job: TimingJob, results: Results) -> Iterator[tuple[Path, TimingRecord | None]]:
    """List the stored records that this job would replace. A damaged one is None."""
    for file in results.timing_records():
        record = None
        with suppress(CrosstrainError):
            record = TimingRecord.read(file)
        if record is None or not record.keys.isdisjoint(each.key for each in job.members):
            yield file, record


def imports_of(job: TimingJob) -> dict[str, str]:
    """A contender's key is known before its model is imported, so it cannot hold these."""
    found = {}
    for member in (each for each in job.members if imported_layers(each.setup.model)):
        record = ImportRecord.read(ModelFiles(member.graph.parent).record)
        found[member.key] = key_of(record.graph, sorted(record.sources.values()))
    return found


def is_current(record: TimingRecord, job: TimingJob) -> bool:
    now = imports_of(job)
    is_same = all(now.get(key, digest) == digest for key, digest in record.imports.items())
    return is_same and record.options == job.options


def is_timed(job: TimingJob, results: Results) -> bool:
    """Rounds serve any study whose contenders they hold, wherever it is planned."""
    wanted, apart = {each.key for each in job.members if not each.is_original}, False
    for file, record in overlapping(job, results):
        stamps = map(read_stamp, file.parent.glob("timing-*.key"))
        if record is None:
            return False
        if any(stamps) and is_current(record, job):
            if file == job.record or record.keys >= {each.key for each in job.members}:
                return True
            wanted, apart = wanted - record.keys, apart or record.one_image
    return apart and not wanted
