download_stage = Stage(plan, "download")
prepare_stage = Stage(plan, "prepare")


rule download:
    """Fetch a dataset or pretrained weights. Local, since compute nodes often have no network."""
    input:
        download_stage.inputs,
    output:
        download_stage.stamp,
    log:
        download_stage.log,
    localrule: True
    container:
        download_stage.image
    threads: download_stage.threads
    params:
        command=download_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"


rule prepare:
    """Decode, split and resize a dataset into arrays that are mapped from disk."""
    input:
        prepare_stage.inputs,
    output:
        prepare_stage.stamp,
    log:
        prepare_stage.log,
    container:
        prepare_stage.image
    threads: prepare_stage.threads
    resources:
        mem_mb=prepare_stage.memory,
        runtime=prepare_stage.runtime,
    params:
        command=prepare_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
