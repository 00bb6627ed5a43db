# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# An encoder and a decoder that returns its own loss, on made-up dates.
# Run: snakemake --cores all --configfile config/studies/translate.yaml
name: translate
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  dates:
    call: config/studies/translate.py:dates
    args: {train: 4000, test: 1000}
    pad: {source: 0, target: -100}

models:
  transformer:
    layers:
      - torch:
          call: config/studies/translate.py:Translator
          args: {width: 48, heads: 4, depth: 1}

experiments:
  baseline:
    dataset: dates
    model: transformer
    model_inputs: {source: source, target: target}
    loss: {output: loss}
    metrics:
      exact: {call: config/studies/translate.py:exact, targets: [target], better: higher}
    optimizer: {name: adam, lr: 5e-3, schedule: {name: cosine, warmup: 50}}
    batch_size: 32
    epochs: 5
