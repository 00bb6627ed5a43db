"""Aggregate the runs into tables, figures and the page."""

from pathlib import Path
from typing import Literal

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Job
from crosstrain.results.layout import Results
from crosstrain.results.records import StudyIndex
from crosstrain.wording import counted


class ReportJob(Job):
    stage: Literal["report"] = "report"
    results: Path
    index: StudyIndex


def run(job: ReportJob) -> list[Path]:
    from crosstrain.report.aggregate import write_report
    from crosstrain.report.parity_table import write_parity_table
    from crosstrain.report.runs import audit_failure

    results = Results(job.results)
    job.index.write(results.index)
    write_parity_table(
        results, (results.parity(*pair) for pair in job.index.parity), job.index.imports
    )
    files = [results.index, results.parity_table, *write_report(results)]
    # Failing leaves no stamp, so every later invocation writes the report and fails again.
    failures = [
        f"\n  {run}: {failure}"
        for run in job.index.runs
        if (failure := audit_failure(results.run(run.experiment, run.framework, run.seed)))
    ]
    if failures:
        raise CrosstrainError(
            f"unproven, in {counted(len(failures), 'run')}: with the trained weights, the import "
            f"and its original disagree.{''.join(failures)}\n{results.report} has the other runs. "
            "Change the part of the model that is named, or leave the experiment out."
        )
    return files
