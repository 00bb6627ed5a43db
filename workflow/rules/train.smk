train_stage = Stage(plan, "train")


rule train:
    """Train one run, from its newest checkpoint if it has one."""
    input:
        train_stage.inputs,
    output:
        train_stage.stamp,
    log:
        train_stage.log,
    priority: train_stage.priority
    container:
        train_stage.image
    threads: train_stage.threads
    resources:
        mem_mb=train_stage.memory,
        runtime=train_stage.runtime,
    params:
        command=train_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
