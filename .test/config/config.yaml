# The study that the workflow catalogue runs. It needs no download, and trains for seconds.
# Run: snakemake --snakefile workflow/Snakefile --directory .test --cores 2
name: catalogue
frameworks: [tensorflow, paddle]
seeds: [0]
timing: false

datasets:
  fashion: {sample: fashion-mnist, limit: {train: 256, test: 64}}

models:
  linear:
    layers: [flatten, {dense: {units: classes}}]

experiments:
  base:
    dataset: fashion
    model: linear
    optimizer: {name: sgd, lr: 0.1}
    batch_size: 32
    epochs: 1
    execution: {threads: 1}
