rule timing:
    """Let the contenders of each speed comparison take turns, until its ratio is precise."""
    input:
        unpack(
            study.timing.reads(
                environment=ENVIRONMENT,
                download=rules.download.output.stamp,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
                parity=rules.parity.output.record,
            )
        ),
    output:
        rounds=RESULTS / "runs/timing/{contest}/timing.json",
        stamp=RESULTS / "runs/timing/{contest}/timing.stamp",
    log:
        LOGS / "timing-{contest}.log",
    priority: study.timing.priority
    container:
        study.timing.container
    threads: study.timing.threads
    resources:
        mem_mb=study.timing.memory,
        runtime=study.timing.minutes,
    params:
        crosstrain=study.timing.crosstrain,
        job=study.timing.job,
    shell:
        "{params.crosstrain} stage timing {params.job} --threads {threads} --log {log:q}"


rule health:
    """Check a machine's arithmetic and steadiness, for `crosstrain benchmark`."""
    input:
        unpack(
            study.health.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
            )
        ),
    output:
        record=RESULTS / "runs/health/health.json",
        stamp=RESULTS / "runs/health/health.stamp",
    log:
        LOGS / "health.log",
    priority: study.health.priority
    container:
        study.health.container
    threads: study.health.threads
    resources:
        mem_mb=study.health.memory,
        runtime=60,
    params:
        crosstrain=study.health.crosstrain,
        job=study.health.job,
    shell:
        "{params.crosstrain} stage health {params.job} --threads {threads} --log {log:q}"
