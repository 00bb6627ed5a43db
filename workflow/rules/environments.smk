rule environment:
    """Build a hash-locked environment into the cache."""
    input:
        lock=study.environment.local_files,
    output:
        stamp=NOTES / "environments/{environment}/environment.stamp",
    log:
        LOGS / "environment-{environment}.log",
    localrule: True
    container:
        study.environment.container
    params:
        crosstrain=study.environment.crosstrain,
        job=study.environment.job,
    shell:
        "{params.crosstrain} stage environment {params.job} --log {log:q}"


rule image:
    """Build or pull that environment as an Apptainer image, when jobs run in containers."""
    input:
        lock=study.image.local_files,
    output:
        stamp=touch(NOTES / "images/{environment}/image.stamp"),
    log:
        LOGS / "image-{environment}.log",
    localrule: True
    container:
        study.image.container
    params:
        crosstrain=study.image.crosstrain,
        names=study.image.image_names,
    shell:
        "{params.crosstrain} images --sif {params.names:q} --log {log:q}"


ENVIRONMENT = (rules.image if study.uses_images else rules.environment).output.stamp
