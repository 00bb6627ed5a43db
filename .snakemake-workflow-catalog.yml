usage:
  software-stack-deployment:
    # The workflow builds its own hash-locked environments.
    conda: false
    apptainer: true
    apptainer+conda: false
  # results/<study>/report.html takes the place of `snakemake --report`.
  report: false
