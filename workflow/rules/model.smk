rule model:
    """Turn a model's layers, or a user's own model, into the graph that later rules read."""
    input:
        unpack(
            study.model.reads(
                environment=ENVIRONMENT,
                download=rules.download.output.stamp,
                prepare=rules.prepare.output.manifest,
            )
        ),
        code=study.model.local_files,
    output:
        graph=RESULTS / "data/models/{model}/graph.json",
        stamp=RESULTS / "data/models/{model}/model.stamp",
    log:
        LOGS / "model-{model}.log",
    container:
        study.model.container
    threads: study.model.threads
    resources:
        mem_mb=study.model.memory,
        runtime=60,
    params:
        crosstrain=study.model.crosstrain,
        job=study.model.job,
    shell:
        "{params.crosstrain} stage model {params.job} --threads {threads} --log {log:q}"


rule check:
    """Fit every model, weight file and checkpoint to its data before anything trains."""
    input:
        unpack(
            study.check.reads(
                environment=ENVIRONMENT,
                download=rules.download.output.stamp,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
            )
        ),
    output:
        stamp=NOTES / "check.stamp",
    log:
        LOGS / "check.log",
    container:
        study.check.container
    resources:
        mem_mb=more_on_retry(2000),
        runtime=15,
    params:
        crosstrain=study.check.crosstrain,
        job=study.check.job,
    shell:
        "{params.crosstrain} stage check {params.job} --log {log:q}"
