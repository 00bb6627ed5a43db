usage:
  software-stack-deployment:
    # The workflow builds its own hash-locked environments.
    conda: false
    apptainer: true
    apptainer+conda: false
  report: true
