# Every job in its environment's image. The workflow builds or pulls the images, mounts the study's
# files and passes a GPU through where there is one: docs/containers.md.
software-deployment-method: [apptainer]
apptainer-args: --cleanenv
cores: all
