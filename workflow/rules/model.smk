model_stage = Stage(plan, "model")
check_stage = Stage(plan, "check")


rule model:
    """Turn a model's layers into the graph that all later stages read."""
    input:
        model_stage.inputs,
    output:
        model_stage.stamp,
    log:
        model_stage.log,
    container:
        model_stage.image
    threads: model_stage.threads
    resources:
        mem_mb=model_stage.memory,
        runtime=model_stage.runtime,
    params:
        command=model_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"


rule check:
    """Fit every model, weight file and checkpoint to its data before anything trains."""
    input:
        check_stage.inputs,
    output:
        check_stage.stamp,
    log:
        check_stage.log,
    container:
        check_stage.image
    threads: check_stage.threads
    resources:
        mem_mb=check_stage.memory,
        runtime=check_stage.runtime,
    params:
        command=check_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
