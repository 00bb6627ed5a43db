# yaml-language-server: $schema=../../workflow/schemas/study.schema.json
# A graph network in Flax, on made-up molecules. It reaches a mean error of about 0.05 atoms.
# Run: snakemake --cores all --configfile config/studies/molecules.yaml
name: molecules
frameworks: [tensorflow, paddle, torch, jax]
seeds: [0, 1, 2]

datasets:
  molecules:
    call: config/studies/molecules.py:molecules
    args: {train: 4000, test: 1000}
    pad: {atoms: 0, senders: -1, receivers: -1}

models:
  graph_network:
    layers:
      - flax:
          call: config/studies/molecules.py:GraphNetwork
          args: {width: 32, depth: 2}

experiments:
  baseline:
    dataset: molecules
    model: graph_network
    model_inputs: [atoms, senders, receivers]
    loss: {call: config/studies/molecules.py:loss, targets: [count]}
    metrics:
      error: {call: config/studies/molecules.py:error, targets: [count], better: lower}
    optimizer: {name: adam, lr: 3e-3, schedule: {name: cosine, warmup: 50}}
    batch_size: 32
    epochs: 5
