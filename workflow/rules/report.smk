rule report:
    """Aggregate the runs into tables, figures and the page."""
    input:
        unpack(
            study.report.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                parity=rules.parity.output.record,
                train=rules.train.output.record,
                evaluate=rules.evaluate.output.scores,
                audit=rules.audit.output.record,
                timing=rules.timing.output.rounds,
                health=rules.health.output.record,
            )
        ),
    output:
        page=report(RESULTS / "report.html", category="Study"),
        runs=report(RESULTS / "runs.csv", category="Study"),
        summary=RESULTS / "summary.json",
        curves=RESULTS / "curves.csv",
        parity=RESULTS / "parity.csv",
        study=RESULTS / "study.json",
        stamp=RESULTS / "runs/report.stamp",
    log:
        LOGS / "report.log",
    container:
        study.report.container
    resources:
        mem_mb=more_on_retry(4000),
        runtime=30,
    params:
        crosstrain=study.report.crosstrain,
        job=study.report.job,
    shell:
        "{params.crosstrain} stage report {params.job} --log {log:q}"
