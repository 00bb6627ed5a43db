# `train` is an input only where an experiment starts from another one's run.
PARITY = RESULTS / "parity/{experiment}/{framework}"


rule probe:
    """Record what an experiment's first framework computes in a few steps."""
    input:
        unpack(
            study.probe.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
                train=RUN / "model.safetensors",
            )
        ),
        weights=study.probe.local_files,
    output:
        probe=temp(NOTES / "probes/{experiment}/{framework}/probe.npz"),
        stamp=NOTES / "probes/{experiment}/{framework}/probe.stamp",
    log:
        LOGS / "{experiment}/{framework}/probe.log",
    container:
        study.probe.container
    threads: study.probe.threads
    resources:
        mem_mb=study.probe.memory,
        runtime=60,
    params:
        crosstrain=study.probe.crosstrain,
        job=study.probe.job,
    shell:
        "{params.crosstrain} stage probe {params.job} --threads {threads} --log {log:q}"


rule parity:
    """Repeat those steps in another framework and compare. A disagreement blocks training."""
    input:
        unpack(
            study.parity.reads(
                environment=ENVIRONMENT,
                prepare=rules.prepare.output.manifest,
                model=rules.model.output.graph,
                check=rules.check.output.stamp,
                train=RUN / "model.safetensors",
                probe=rules.probe.output.probe,
                parity=PARITY / "parity.json",
            )
        ),
        weights=study.parity.local_files,
    output:
        record=PARITY / "parity.json",
        stamp=PARITY / "parity.stamp",
    log:
        LOGS / "{experiment}/{framework}/parity.log",
    container:
        study.parity.container
    threads: study.parity.threads
    resources:
        mem_mb=study.parity.memory,
        runtime=60,
    params:
        crosstrain=study.parity.crosstrain,
        job=study.parity.job,
    shell:
        "{params.crosstrain} stage parity {params.job} --threads {threads} --log {log:q}"
