"""Of version 0.2's runs in mixed precision, only an imported model's were wrong."""

import pytest
from release.projects import RUNS, changed, epochs_trained, files_of, losses, run_study, unpack


@pytest.mark.slow
def test_only_the_imports_mixed_run_is_remade(tmp_path):
    project = unpack("precisions", tmp_path, "0.2")
    right = files_of(project, "full", "typed")
    # An import is proven afresh, after which its runs are stamped again.
    right = {
        name: content for name, content in right.items() if name.suffix not in (".key", ".stamp")
    }
    full, wrong = (losses(project / RUNS / name / "torch/seed0") for name in ("full", "mixed"))
    assert wrong[0] != pytest.approx(full[0], rel=0.01)

    output = run_study(project)
    assert list(trained := epochs_trained(output)) == ["mixed/torch/seed0"]
    assert trained["mixed/torch/seed0"][0] == 1
    assert "an import's float32 sections ran in 16 bits" in output
    assert not changed(right, project)
    assert losses(project / RUNS / "mixed/torch/seed0")[0] == pytest.approx(full[0], rel=1e-3)
    assert not epochs_trained(run_study(project))
