environment_stage = Stage(plan, "environment")
image_stage = Stage(plan, "image")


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


rule image:
    """Build or pull that environment as an Apptainer image, when jobs run in containers."""
    output:
        touch(image_stage.stamp),
    log:
        image_stage.log,
    localrule: True
    container:
        image_stage.image
    threads: image_stage.threads
    params:
        command=image_stage.command,
    shell:
        "{params.command} --log {log:q}"
