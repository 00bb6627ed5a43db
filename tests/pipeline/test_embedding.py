"""Inside another Snakefile, `config` is the study, and a user's rule can follow its rules."""

import json

import pytest
from harness.support import REPOSITORY, TOOLS, run, tiny_study, trained, write_npz, write_study

OURS = f'"{REPOSITORY}/workflow/Snakefile"'
CONFIGFILE = 'configfile: "study.yaml"\n'
MODULE = f"module trainer:\n    snakefile: {OURS}\n    config: config\n\nuse rule * from trainer"
INCLUDE = f"include: {OURS}\n"
DOWNSTREAM = """
rule mine:
    default_target: True
    input:
        expand(rules.trainer_evaluate.output.scores, experiment="base", framework="paddle", seed=0),
    output:
        "mine.json",
    shell:
        "cp {input} {output}"
"""


def set_up(folder, snakefile, **experiment):
    write_study(folder, tiny_study(**experiment))
    write_npz(folder / "data.npz")
    (folder / "Snakefile").write_text(snakefile)


def snakemake(folder, *options, **how):
    return run([TOOLS / "snakemake", "--cores", "2", *options], cwd=folder, **how).stdout


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_a_users_rule_follows_the_renamed_rules_and_runs_only_when_they_did(tmp_path):
    set_up(tmp_path, f"{CONFIGFILE}{MODULE} as trainer_*\n{DOWNSTREAM}")
    assert trained(snakemake(tmp_path)) == {"base/paddle/seed0"}
    first = json.loads((tmp_path / "mine.json").read_text())["test"]["loss"]
    assert not (tmp_path / "results/tiny/report.html").exists()
    assert "Nothing to be done" in snakemake(tmp_path)

    write_study(tmp_path, tiny_study(epochs=3))
    assert trained(snakemake(tmp_path)) == {"base/paddle/seed0"}
    assert json.loads((tmp_path / "mine.json").read_text())["test"]["loss"] < first


@pytest.mark.parametrize(
    ("snakefile", "name"),
    [
        slow(f"{CONFIGFILE}{MODULE}\n", "tiny"),
        (CONFIGFILE + INCLUDE, "tiny"),
        slow(f'{CONFIGFILE}config["name"] = "mine"\n{INCLUDE}', "mine"),
        slow(f'{CONFIGFILE}include: "{REPOSITORY}/Snakefile"\n', "tiny"),
    ],
    ids=["module", "included", "assigned", "top-snakefile"],
)
def test_config_is_the_study(tmp_path, snakefile, name):
    set_up(tmp_path, snakefile)
    assert f"results/{name}/report.html" in snakemake(tmp_path, "-n", "all")


@pytest.mark.parametrize(
    ("snakefile", "cause"),
    [
        (INCLUDE + CONFIGFILE, "`config`, which is empty"),
        slow(f"{MODULE}\n", "`config`, which is empty"),
        slow(CONFIGFILE + MODULE.replace("\n\n", '\n    prefix: "x"\n\n') + "\n", "no `prefix`"),
    ],
    ids=["configfile-below", "no-config", "prefix"],
)
def test_the_bundled_study_is_never_planned_in_place_of_the_users(tmp_path, snakefile, cause):
    set_up(tmp_path, snakefile)
    said = snakemake(tmp_path, "-n", succeeds=False)
    assert cause in said
    assert "quickstart" not in said


@pytest.mark.slow
def test_an_included_workflow_plans_the_study_on_the_command_line(tmp_path):
    set_up(tmp_path, INCLUDE)
    assert "results/tiny/" in snakemake(tmp_path, "-n", "all", "--configfile", "study.yaml")
