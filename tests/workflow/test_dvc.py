"""Two collaborators, a git repository and a real DVC remote."""

import json
import os

import pytest
from harness.own_study import write_own_study, write_scans
from harness.support import TOOLS, copy_repository, run, tiny_study, trained, write_npz, write_study

LR = "experiments.other.optimizer.lr"


@pytest.fixture
def shell(tmp_path):
    variables = os.environ | {
        "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
        "DVC_SITE_CACHE_DIR": str(tmp_path / "dvc-state"),
        "DVC_GLOBAL_CONFIG_DIR": str(tmp_path / "dvc-config"),
        **{
            f"GIT_{who}_{what}": "test@example.org"
            for who in ("AUTHOR", "COMMITTER")
            for what in ("NAME", "EMAIL")
        },
    }
    return lambda folder, command: run(["sh", "-ec", command], cwd=folder, env=variables).stdout


@pytest.mark.slow
def test_a_collaborator_pulls_results_and_retrains_only_what_they_change(tmp_path, shell):
    a, b = copy_repository(tmp_path / "a"), tmp_path / "b"

    def configure(folder, lr):
        study = tiny_study(execution={"threads": 1})
        study["experiments"]["other"] = {"extends": "base", "optimizer": {"lr": lr}}
        write_study(folder, study).replace(folder / "config/config.yaml")

    configure(a, 0.001)
    write_npz(a / "data.npz")
    shell(a, "git init -q; echo data.npz >> .git/info/exclude; git add -A; git commit -qm study")
    assert shell(a, "dvc config core.analytics").strip() == "false"
    assert trained(shell(a, "dvc repro")) == {"base/paddle/seed0", "other/paddle/seed0"}
    shell(
        a, f"dvc remote add -d store '{tmp_path}/store'; dvc push; git add -A; git commit -qm run"
    )

    # B has the prepared data from the remote, and not the file that it came from.
    shell(tmp_path, "git clone -q a b; cd b; dvc pull")
    assert list(b.glob("results/tiny/checkpoints/base/paddle/seed0/*/step-*.safetensors"))
    assert "Nothing to be done" in shell(b, "dvc repro")
    assert "Nothing to be done" in shell(b, 'PYTHONPATH="$PWD/src" snakemake --cores 2')
    assert shell(b, "git status --porcelain") == ""

    configure(b, 0.005)
    assert trained(shell(b, "dvc repro")) == {"other/paddle/seed0"}
    changed = json.loads(shell(b, "dvc params diff --json"))["config/config.yaml"]
    assert (changed[LR]["old"], changed[LR]["new"]) == (0.001, 0.005)
    moved = json.loads(shell(b, "dvc metrics diff --json"))["results/tiny/summary.json"]
    losses = [name for name in moved if "test_loss" in name]
    assert losses
    assert all("other" in name for name in losses)
    shell(b, "dvc plots show")
    assert "val_loss" in (b / "dvc_plots/index.html").read_text()

    shell(b, "git commit -qam faster")
    output = shell(b, f"dvc exp run --temp -S config/config.yaml:{LR}=0.02")
    assert trained(output) == {"other/paddle/seed0"}
    assert f'"{LR.rpartition(".")[2]}": 0.02' in shell(b, "dvc exp show --json")

    write_npz(a / "data.npz", seed=1)
    assert trained(shell(a, "dvc repro")) == {"base/paddle/seed0", "other/paddle/seed0"}


@pytest.mark.slow
def test_a_collaborator_who_lacks_a_datasets_source_trains_on_what_was_pulled(tmp_path, shell):
    a, b = copy_repository(tmp_path / "a"), tmp_path / "b"
    write_scans(a / "scans")
    write_own_study(a).replace(a / "config/config.yaml")
    shell(a, "git init -q; echo scans >> .git/info/exclude; git add -A; git commit -qm study")
    assert trained(shell(a, "dvc repro")) == {"base/paddle/seed0"}
    shell(
        a, f"dvc remote add -d store '{tmp_path}/store'; dvc push; git add -A; git commit -qm run"
    )

    shell(tmp_path, "git clone -q a b; cd b; dvc pull")
    # B has a cache of their own, and so another key for digests.
    own_cache = f"export CROSSTRAIN_CACHE='{tmp_path}/cache'"
    assert "Nothing to be done" in shell(b, f"{own_cache}; dvc repro")
    assert shell(b, "git status --porcelain") == ""
    write_own_study(b, seeds=[0, 1]).replace(b / "config/config.yaml")
    said = shell(b, f"{own_cache}; dvc repro")
    assert trained(said) == {"base/paddle/seed1"}
    assert "Resolving" not in said
