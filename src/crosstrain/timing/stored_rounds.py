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
from crosstrain.timing.job import TimingJob


def overlapping(job: TimingJob, results: Results) -> Iterator[tuple[Path, TimingRecord | None]]:
    """List the stored records that this job would replace. A damaged one is None."""
    for file in results.timing_records():
        record = None
        with suppress(CrosstrainError):
            record = TimingRecord.read(file)
        keys = (each.key for each in job.members)
        if record is None or file == job.record or not record.keys.isdisjoint(keys):
            yield file, record


def imports_of(job: TimingJob) -> dict[str, str]:
    """A contender's key is known before its model is imported, so it cannot hold these."""
    found = {}
    for member in (each for each in job.members if imported_layers(each.config.model)):
        record = ImportRecord.read(ModelFiles(member.graph.parent).record)
        found[member.key] = key_of(record.graph, sorted(record.sources.values()))
    return found


def is_current(record: TimingRecord, job: TimingJob) -> bool:
    now = imports_of(job)
    is_same = all(now.get(key, digest) == digest for key, digest in record.imports.items())
    configs = {each.key: each.config for each in job.members}
    own = (each for each in record.contenders if each.key in configs)
    was_warm = any(each.compiled_from_cache(configs[each.key]) for each in own)
    return is_same and record.options == job.options and not was_warm


def lacks_only_stock(job: TimingJob, results: Results) -> bool:
    """Say whether stored rounds hold the study's own contenders, and none of their twins."""
    twins = {each.key for each in job.members if each.is_stock_twin}
    own = {each.key for each in job.members if not (each.is_stock_twin or each.is_original)}
    # The job's own record lacks the twins only if they failed, as they would again.
    return not job.record.exists() and any(
        record and record.options == job.options and record.keys & (own | twins) == own
        for _, record in overlapping(job, results)
    )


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
