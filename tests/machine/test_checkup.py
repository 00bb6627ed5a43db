from harness.gpus import stand_in_gpus
from harness.support import crosstrain


def doctor(folder, gpus, succeeds=True, **variables):
    """On a machine with nothing installed but the stand-in nvidia-smi."""
    bare = {"PATH": str(folder / "gpu-bin"), "CROSSTRAIN_CACHE": str(folder / "cache")}
    env = stand_in_gpus(folder, gpus) | bare | variables
    return crosstrain("doctor", cwd=folder, env=env, succeeds=succeeds).stdout


def test_it_names_the_gpus_and_the_fix_for_each_missing_tool(tmp_path):
    said = doctor(tmp_path, 2)
    assert said.count("NVIDIA Stand-in, driver 580.35") == 2
    assert "paddle-gpu      environment built on first use" in said
    for fix in ("install Docker", "install Apptainer", "run from a cluster's login node"):
        assert f"fix: {fix}" in said
    assert not (tmp_path / "cache").exists()


def test_a_cache_that_cannot_be_written_fails_it(tmp_path):
    (tmp_path / "file").touch()
    said = doctor(tmp_path, 0, succeeds=False, CROSSTRAIN_CACHE=str(tmp_path / "file" / "cache"))
    assert "fix: set CROSSTRAIN_CACHE" in said
    assert "nvidia-smi lists no GPU" in said


def test_it_says_which_locks_cannot_use_a_card(tmp_path):
    env = stand_in_gpus(tmp_path, 1, capability="7.0") | {"CROSSTRAIN_CACHE": str(tmp_path)}
    said = " ".join(crosstrain("doctor", cwd=tmp_path, env=env).stdout.split())
    assert "has compute capability 7.0, and the torch lock needs 7.5 or later" in said
    assert "the paddle lock" not in said
