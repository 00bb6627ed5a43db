"""Aggregate the runs into tables, figures and the page."""

from pathlib import Path
from typing import Literal

from crosstrain.results.layout import Results
from crosstrain.results.records import StudyIndex
from crosstrain.stages.job import Job


class ReportJob(Job):
    stage: Literal["report"] = "report"
    results: Path
    index: StudyIndex


def run(job: ReportJob) -> list[Path]:
    from crosstrain.report.aggregate import write_report
    from crosstrain.report.parity_table import write_parity_table

    results = Results(job.results)
    job.index.write(results.index)
    write_parity_table(
        results, (results.parity(*pair) for pair in job.index.parity), job.index.imports
    )
    return [results.index, results.parity_table, *write_report(results)]
