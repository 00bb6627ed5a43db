report_stage = Stage(plan, "report")


rule report:
    """Aggregate the runs into tables, figures and the page."""
    input:
        report_stage.inputs,
    output:
        report_stage.stamp,
    log:
        report_stage.log,
    container:
        report_stage.image
    threads: report_stage.threads
    resources:
        mem_mb=report_stage.memory,
        runtime=report_stage.runtime,
    params:
        command=report_stage.command,
    shell:
        "{params.command} --threads {threads} --log {log:q}"
