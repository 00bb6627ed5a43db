DOWNLOAD = NOTES / "downloads/{download}/download.stamp"


rule download:
    """Fetch a dataset or a model into the cache. Local, since nodes often have no network."""
    input:
        unpack(
            study.download.reads(
                environment=ENVIRONMENT,
                download=DOWNLOAD,
            )
        ),
    output:
        stamp=DOWNLOAD,
    log:
        LOGS / "download-{download}.log",
    localrule: True
    container:
        study.download.container
    params:
        crosstrain=study.download.crosstrain,
        job=study.download.job,
    shell:
        "{params.crosstrain} stage download {params.job} --log {log:q}"


rule prepare:
    """Decode, split and resize a dataset into arrays that are mapped from disk."""
    input:
        unpack(
            study.prepare.reads(
                environment=ENVIRONMENT,
                download=rules.download.output.stamp,
            )
        ),
        source=study.prepare.local_files,
    output:
        manifest=RESULTS / "data/{data}/manifest.json",
        stamp=RESULTS / "data/{data}/prepare.stamp",
    log:
        LOGS / "prepare-{data}.log",
    container:
        study.prepare.container
    threads: 4
    resources:
        mem_mb=more_on_retry(4000),
        runtime=120,
    params:
        crosstrain=study.prepare.crosstrain,
        job=study.prepare.job,
    shell:
        "{params.crosstrain} stage prepare {params.job} --threads {threads} --log {log:q}"
