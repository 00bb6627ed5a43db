"""How options and executors get from the command line to the Snakefile."""

import json
import sys

from harness.support import (
    REPOSITORY,
    crosstrain,
    run,
    snakemake,
    tiny_study,
    write_npz,
    write_study,
)


def write(folder):
    write_npz(folder / "data.npz")
    return write_study(folder, tiny_study())


def test_a_cluster_job_finds_its_own_invocations_options(tmp_path):
    study, work = write(tmp_path / "my study"), tmp_path / "it's work"
    write_npz(work / "data.npz")
    for name in ("first", "second"):
        options = ["--set", f"name={name}", "--directory", work.name, "--dry-run"]
        crosstrain("run", study, *options, cwd=tmp_path)
    assert not (tmp_path / ".crosstrain").exists()
    saved = {json.loads(f.read_text())[1]["name"]: f for f in work.glob(".crosstrain/options/*")}
    assert saved.keys() == {"first", "second"}
    again = f"--mode remote --dry-run --config study={saved['first'].relative_to(work)}"
    command = [sys.executable, "-m", "snakemake", "-s", REPOSITORY / "Snakefile", *again.split()]
    said = run(command, cwd=work).stdout
    assert "results/first/" in said
    assert "results/second/" not in said


def test_a_workflow_whose_executor_is_unknown_is_not_taken_for_a_local_one(tmp_path):
    script = f"""
from pathlib import Path
from snakemake.api import ResourceSettings, SnakemakeApi
with SnakemakeApi() as api:
    api.workflow(ResourceSettings(cores=1), snakefile=Path("{REPOSITORY}/Snakefile")).dag()
"""
    said = run([sys.executable, "-c", script], cwd=tmp_path, succeeds=False).stdout
    assert "cannot tell which executor" in said


def test_the_plugin_takes_its_settings_under_its_own_name(tmp_path):
    write(tmp_path)
    options = ["--executor", "crosstrain-kubernetes", "--jobs", "1"]
    options += ["--crosstrain-kubernetes-persistent-volumes", "claim:/elsewhere"]
    assert "no shared volume (/elsewhere)" in snakemake(tmp_path, *options, succeeds=False).stdout


def test_without_the_kubernetes_extra_snakemake_starts_and_names_the_extra(tmp_path):
    script = """
import pkgutil, sys
official, everything = "snakemake_executor_plugin_kubernetes", pkgutil.iter_modules
sys.modules[official] = None
pkgutil.iter_modules = lambda *a: (each for each in everything(*a) if each.name != official)
from snakemake.cli import main
main()
"""
    options = ["-s", REPOSITORY / "Snakefile", "--executor", "crosstrain-kubernetes", "-j1", "-n"]
    said = run([sys.executable, "-c", script, *options], cwd=tmp_path, succeeds=False).stdout
    assert "install crosstrain's `kubernetes` extra" in said
