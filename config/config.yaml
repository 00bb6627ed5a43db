# yaml-language-server: $schema=../workflow/schemas/study.schema.json
# One small network on both frameworks, under both presets. It needs no download.
# Run: make run
name: quickstart # results go to results/quickstart
frameworks: [tensorflow, paddle]
seeds: [0, 1, 2] # more seeds give narrower intervals
timing: {precision: 0.05} # measure each speed ratio to within 5%

datasets:
  fashion: {sample: fashion-mnist} # or {folder: photos, size: 64}, {tfds: mnist}, {npz: FILE}, ...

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
      - dense: {units: classes} # as many as the dataset has

experiments: # each runs once for every framework and seed
  tuned:
    dataset: fashion
    model: small
    input: {mean: 0.5, std: 0.5} # (pixel / 255 - mean) / std
    optimizer: {name: adam, lr: 0.002}
    batch_size: 64
    epochs: 2
    execution: {threads: 1} # so that two cores train two runs at once
  stock: # the frameworks' own layers and default settings
    extends: tuned
    execution: {preset: stock}
