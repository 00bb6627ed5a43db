# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A bidirectional LSTM under CTC, on made-up rows of MNIST digits.
# Run: snakemake --cores all --configfile config/studies/transcribe.yaml
name: transcribe
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  rows:
    call: config/studies/transcribe.py:rows
    args: {root: data/mnist, train: 6000, test: 1000}
    pad: {row: 0, digits: 0}

models:
  reader:
    layers:
      - paddle: {call: config/studies/transcribe.py:Reader, args: {width: 48}}

experiments:
  baseline:
    dataset: rows
    model: reader
    model_inputs: [row, row_length]
    loss: {call: config/studies/transcribe.py:loss, targets: [digits, row_length, digits_length]}
    metrics:
      exact:
        call: config/studies/transcribe.py:exact
        targets: [digits, row_length, digits_length]
        better: higher
    optimizer: {name: adam, lr: 1e-2, schedule: {name: cosine, warmup: 50}}
    batch_size: 32
    epochs: 5
