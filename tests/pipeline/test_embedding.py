"""Inside another Snakefile, the workflow plans the study that was named, or stops."""

import pytest
from harness.support import REPOSITORY, TOOLS, run, tiny_study, write_npz, write_study

OURS = f'"{REPOSITORY}/workflow/Snakefile"'
CONFIGFILE = 'configfile: "study.yaml"\n'
MODULE = f"module trainer:\n    snakefile: {OURS}\n    config: config\n\nuse rule * from trainer"
INCLUDE = f"include: {OURS}\n"


def dry_run(folder, snakefile, *options, **how):
    write_study(folder, tiny_study())
    write_npz(folder / "data.npz")
    (folder / "Snakefile").write_text(snakefile)
    return run([TOOLS / "snakemake", "-n", *options], cwd=folder, **how).stdout


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("snakefile", "cause"),
    [
        (f"{CONFIGFILE}{MODULE}\n", "cannot be used as a Snakemake `module`"),
        slow(f"{CONFIGFILE}{MODULE} as trainer_*\n", "cannot be used as a Snakemake `module`"),
        slow(CONFIGFILE + INCLUDE, "does not take its study from the `configfile:`"),
        slow(INCLUDE + CONFIGFILE, "does not take its study from the `configfile:`"),
        slow('config["name"] = "mine"\n' + INCLUDE, "does not take its study from the"),
        slow(f'include: "{REPOSITORY}/Snakefile"\n', "--configfile names no study"),
    ],
    ids=["module", "renamed", "configfile-above", "configfile-below", "assigned", "none"],
)
def test_the_bundled_study_is_never_planned_in_place_of_the_users(tmp_path, snakefile, cause):
    said = dry_run(tmp_path, snakefile, succeeds=False)
    assert cause in said
    assert "crosstrain run study.yaml" in said
    assert "quickstart" not in said


@pytest.mark.slow
def test_an_included_workflow_plans_the_study_on_the_command_line(tmp_path):
    assert "results/tiny/" in dry_run(tmp_path, INCLUDE, "all", "--configfile", "study.yaml")
