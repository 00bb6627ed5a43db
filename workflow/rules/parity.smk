probe_stage = Stage(plan, "probe")
parity_stage = Stage(plan, "parity")


rule probe:
    """Record what an experiment's first framework computes in a few steps."""
    input:
        probe_stage.inputs,
    output:
        temp(probe_stage.stamp),
    log:
        probe_stage.log,
    container:
        probe_stage.image
    threads: probe_stage.threads
    resources:
        mem_mb=probe_stage.memory,
        runtime=probe_stage.runtime,
    params:
        command=probe_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"


rule parity:
    """Repeat those steps in another framework and compare. A disagreement blocks training."""
    input:
        parity_stage.inputs,
    output:
        parity_stage.stamp,
    log:
        parity_stage.log,
    container:
        parity_stage.image
    threads: parity_stage.threads
    resources:
        mem_mb=parity_stage.memory,
        runtime=parity_stage.runtime,
    params:
        command=parity_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
