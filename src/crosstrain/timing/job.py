"""The timing stage's job, and which of the stored rounds serve it."""

from pathlib import Path

from crosstrain.files import key_of, remove
from crosstrain.importers.data_reads import DataRecord
from crosstrain.launch.job import Placement, SharedJob
from crosstrain.models.model import imported_layers
from crosstrain.results.layout import DataFiles, ModelFiles, Results
from crosstrain.results.migrations import compiled_from_cache
from crosstrain.results.records import ImportRecord
from crosstrain.results.stamps import read_stamp
from crosstrain.results.timing import TimingRecord
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.contender import ContenderJob
from crosstrain.timing.turns import time_contenders


class TimingJob(SharedJob):
    stage = "timing"
    members: tuple[ContenderJob, ...]
    contrasts: tuple[dict[str, float], ...]
    """Weights for contenders, by key. Each contrast's interval must become precise."""
    options: TimingOptions
    budget_share: float
    """A study whose contenders need several machines divides its budget among their jobs."""
    one_image: bool
    record: Path

    def run(self, placement: Placement) -> list[Path]:
        stored = self.overlapping()
        # An import that ran again, as for a new seed, may well have given the same model.
        record = stored.get(self.record)
        if not (record and self._is_current(record)):
            timed = time_contenders(self, placement)
            record = timed.model_copy(update={"imports": self._imports()})
        for file in stored:
            remove(file.parent)
        record.write(self.record)
        return [self.record]

    def overlapping(self) -> dict[Path, TimingRecord | None]:
        """List the stored records that this job would replace. A damaged one is None."""
        found, keys = {}, {each.key for each in self.members}
        for file in Results(self.results).timing_records():
            record = TimingRecord.find(file)
            if record is None or file == self.record or record.keys & keys:
                found[file] = record
        return found

    def is_timed(self) -> bool:
        """Rounds serve any study whose contenders they hold, wherever it is planned."""
        wanted, apart = {each.key for each in self.members if not each.is_original}, False
        for file, record in self.overlapping().items():
            if record is None:
                return False
            if read_stamp(file.with_name("timing.stamp")) and self._is_current(record):
                if file == self.record or record.keys >= {each.key for each in self.members}:
                    return True
                wanted, apart = wanted - record.keys, apart or record.one_image
        return apart and not wanted

    def lacks_only_stock(self) -> bool:
        """Say whether stored rounds hold the study's own contenders, and none of their twins."""
        twins = {each.key for each in self.members if each.is_stock_twin}
        own = {each.key for each in self.members if not (each.is_stock_twin or each.is_original)}
        # The job's own record lacks the twins only if they failed, as they would again.
        return not self.record.exists() and any(
            record and record.options == self.options and record.keys & (own | twins) == own
            for record in self.overlapping().values()
        )

    def _imports(self) -> dict[str, str]:
        """A contender's key is known before the user's code has run, so it cannot hold these."""
        found = {}
        for member in (each for each in self.members if imported_layers(each.config.model)):
            record = ImportRecord.read(ModelFiles(member.graph.parent).record)
            found[member.key] = key_of(record.graph, sorted(record.sources.values()))
        for member in (each for each in self.members if each.config.dataset.call):
            digest = DataRecord.read(DataFiles(member.data).record).digest
            found[member.key] = key_of(found.get(member.key), digest)
        return found

    def _is_current(self, record: TimingRecord) -> bool:
        now = self._imports()
        is_same = all(now.get(key, digest) == digest for key, digest in record.imports.items())
        configs = {each.key: each.config for each in self.members}
        own = (each for each in record.contenders if each.key in configs)
        was_warm = any(compiled_from_cache(each, configs[each.key]) for each in own)
        return is_same and record.options == self.options and not was_warm
