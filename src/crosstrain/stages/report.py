"""Aggregate the runs into tables, figures and the page."""

from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Job, Placement
from crosstrain.results.diverged import audit_failure
from crosstrain.results.layout import Results
from crosstrain.results.records import RunRecord, StudyIndex
from crosstrain.wording import counted


class ReportJob(Job):
    stage = "report"
    index: StudyIndex

    def run(self, placement: Placement) -> list[Path]:
        from crosstrain.report.aggregate import write_report
        from crosstrain.report.parity_table import write_parity_table

        results = Results(self.results)
        self.index.write(results.index)
        write_parity_table(results, self.index.parity, self.index.imports)
        written = [results.index, results.parity_table, *write_report(results)]
        # Failing leaves no stamp, so every later invocation writes the report and fails again.
        failures = [
            f"\n  {run}: {failure}"
            for run in self.index.runs
            if (files := results.run(run.experiment, run.framework, run.seed)).audit.exists()
            and (failure := audit_failure(files, RunRecord.read(files.record)))
        ]
        if failures:
            raise CrosstrainError(
                f"unproven, in {counted(len(failures), 'run')}: with the trained weights, the "
                f"import and its original disagree.{''.join(failures)}\n{results.report} has the "
                "other runs. Change the part of the model that is named, or leave the "
                "experiment out."
            )
        return written
