name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # For actionlint and Apptainer.
      - uses: mamba-org/setup-micromamba@v2
      # As root, for the Apptainer and Slurm tests.
      - run: sudo --preserve-env=CI env "PATH=$PATH" bash .ci/run
