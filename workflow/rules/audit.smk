audit_stage = Stage(plan, "audit")


rule audit:
    """Compare an imported model with its original again, with a run's trained weights."""
    input:
        audit_stage.inputs,
    output:
        audit_stage.stamp,
    log:
        audit_stage.log,
    priority: audit_stage.priority
    container:
        audit_stage.image
    threads: audit_stage.threads
    resources:
        mem_mb=audit_stage.memory,
        runtime=audit_stage.runtime,
    params:
        command=audit_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
