# A run that diverges is a result too. Its model, scores and audit are files that say so.


rule train:
    """Train one run, from its newest checkpoint if it has one."""
    input:
        unpack(
            study.train.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
                parity=rules.parity.output.record,
                train=RUN / "model.safetensors",
            )
        ),
        weights=study.train.local_files,
    output:
        model=RUN / "model.safetensors",
        record=RUN / "run.json",
        steps=RUN / "steps.csv",
        epochs=RUN / "epochs.csv",
        stamp=RUN / "train.stamp",
    log:
        RUN_LOGS / "train.log",
    priority: study.train.priority
    container:
        study.train.container
    threads: study.train.threads
    resources:
        mem_mb=study.train.memory,
        runtime=240,
    params:
        crosstrain=study.train.crosstrain,
        job=study.train.job,
    shell:
        "{params.crosstrain} stage train {params.job} --threads {threads} --log {log:q}"


rule evaluate:
    """Score a run's final weights, and time their predictions."""
    input:
        unpack(
            study.evaluate.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
                train=rules.train.output.model,
            )
        ),
    output:
        scores=RUN / "evaluation.json",
        stamp=RUN / "evaluate.stamp",
    log:
        RUN_LOGS / "evaluate.log",
    priority: study.evaluate.priority
    container:
        study.evaluate.container
    threads: study.evaluate.threads
    resources:
        mem_mb=study.evaluate.memory,
        runtime=60,
    params:
        crosstrain=study.evaluate.crosstrain,
        job=study.evaluate.job,
    shell:
        "{params.crosstrain} stage evaluate {params.job} --threads {threads} --log {log:q}"


rule audit:
    """Compare an imported model with its original again, with a run's trained weights."""
    input:
        unpack(
            study.audit.reads(
                environment=ENVIRONMENT,
                download=rules.download.output.stamp,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                train=rules.train.output.model,
            )
        ),
        code=study.audit.local_files,
    output:
        record=RUN / "audit.json",
        stamp=RUN / "audit.stamp",
    log:
        RUN_LOGS / "audit.log",
    priority: study.audit.priority
    container:
        study.audit.container
    threads: study.audit.threads
    resources:
        mem_mb=study.audit.memory,
        runtime=60,
    params:
        crosstrain=study.audit.crosstrain,
        job=study.audit.job,
    shell:
        "{params.crosstrain} stage audit {params.job} --threads {threads} --log {log:q}"
