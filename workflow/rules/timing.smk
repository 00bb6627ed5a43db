timing_stage = Stage(plan, "timing")
health_stage = Stage(plan, "health")


rule timing:
    """Let the contenders of each speed comparison take turns, until its ratio is precise."""
    input:
        timing_stage.inputs,
    output:
        timing_stage.stamp,
    log:
        timing_stage.log,
    priority: timing_stage.priority
    container:
        timing_stage.image
    threads: timing_stage.threads
    resources:
        mem_mb=timing_stage.memory,
        runtime=timing_stage.runtime,
    params:
        command=timing_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"


rule health:
    """Check a machine's arithmetic and steadiness, for `crosstrain benchmark`."""
    input:
        health_stage.inputs,
    output:
        health_stage.stamp,
    log:
        health_stage.log,
    priority: health_stage.priority
    container:
        health_stage.image
    threads: health_stage.threads
    resources:
        mem_mb=health_stage.memory,
        runtime=health_stage.runtime,
    params:
        command=health_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
