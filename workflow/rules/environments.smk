environment_stage = Stage(plan, "environment")


rule environment:
    """Build a hash-locked environment into the cache."""
    input:
        environment_stage.inputs,
    output:
        environment_stage.stamp,
    log:
        environment_stage.log,
    localrule: True
    container:
        environment_stage.image
    threads: environment_stage.threads
    params:
        command=environment_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
