# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# One small network on all four frameworks, under both presets. It brings its own data.
# Run: snakemake --cores all --configfile config/studies/frameworks.yaml
# Time: two to five minutes on two cores, once the environments are built. PyTorch's takes 5 GB.
# Test accuracy: 0.80 to 0.81
name: frameworks
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]
timing: {precision: 0.05}
display_names: {tensorflow: TensorFlow, paddle: Paddle, torch: PyTorch, jax: JAX}

datasets:
  fashion: {sample: fashion-mnist}

models:
  small:
    layers:
      - conv: {filters: 20, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - conv: {filters: 50, kernel: 5}
      - relu
      - max_pool: {size: 2}
      - flatten
      - dense: {units: classes}

experiments:
  tuned:
    dataset: fashion
    model: small
    input: {mean: 0.5, std: 0.5}
    optimizer: {name: adam, lr: 0.002}
    batch_size: 64
    epochs: 2
    execution: {threads: 1}
  stock:
    extends: tuned
    execution: {preset: stock}
