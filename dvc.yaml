# DVC versions and moves the results. Snakemake decides what must run, by content keys, so this stage
# always runs and its outputs are never deleted first.
vars:
  - config/config.yaml:name

stages:
  study:
    cmd: scripts/study
    always_changed: true
    params:
      - config/config.yaml:
    outs:
      - results/${name}/data: {persist: true}
      - results/${name}/checkpoints: {persist: true}
      - results/${name}/parity: {persist: true}
      - results/${name}/runs: {persist: true}
      - results/${name}/tables: {persist: true}
      - results/${name}/figures: {persist: true}
      - results/${name}/study.json: {persist: true}
      - results/${name}/runs.csv: {persist: true}
      - results/${name}/parity.csv: {persist: true}
      - results/${name}/report.html: {persist: true}
    metrics:
      - results/${name}/summary.json: {persist: true}
    plots:
      - results/${name}/curves.csv: {persist: true, template: scatter, x: step, y: val_loss}
