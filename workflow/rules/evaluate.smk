evaluate_stage = Stage(plan, "evaluate")


rule evaluate:
    """Score a run's final weights, and time their predictions."""
    input:
        evaluate_stage.inputs,
    output:
        evaluate_stage.stamp,
    log:
        evaluate_stage.log,
    priority: evaluate_stage.priority
    container:
        evaluate_stage.image
    threads: evaluate_stage.threads
    resources:
        mem_mb=evaluate_stage.memory,
        runtime=evaluate_stage.runtime,
    params:
        command=evaluate_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
