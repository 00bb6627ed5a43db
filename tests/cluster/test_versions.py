"""Here and not in `make test` because it installs a second TensorFlow."""

import json

import pytest
from harness.support import TOOLS, read_rows, run, snakemake, tiny_study, write_npz, write_study

pytestmark = pytest.mark.cluster


def test_two_releases_of_tensorflow_agree_in_one_study(tmp_path):
    (tmp_path / "old.in").write_text("tensorflow-cpu==2.20.0\n")
    resolve = [TOOLS / "uv", "pip", "compile", "--python-version=3.11", "--generate-hashes"]
    run([*resolve, "--universal", "old.in", "-o", "old.txt"], cwd=tmp_path)
    assert "pydantic" not in (tmp_path / "old.txt").read_text()
    old = {"name": "tf-old", "backend": "tensorflow", "lock": "old.txt"}
    write_study(tmp_path, tiny_study(["tensorflow", old], execution={"threads": 1}))
    write_npz(tmp_path / "data.npz")
    snakemake(tmp_path, timeout=3000)

    results = tmp_path / "results" / "tiny"
    for name, release in (("tensorflow", "2.22.0"), ("tf-old", "2.20.0")):
        record = json.loads((results / f"runs/base/{name}/seed0/run.json").read_text())
        assert (record["status"], record["versions"]["tensorflow"]) == ("ok", release)
    parity = read_rows(results / "parity.csv")
    assert {(row["framework"], row["ok"].lower()) for row in parity} == {("tf-old", "true")}
