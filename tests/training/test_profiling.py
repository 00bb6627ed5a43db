import json
import pstats

import pytest
from harness.support import snakemake, tiny_study, write_npz, write_study

pytestmark = pytest.mark.xdist_group("profiling")
FRAMEWORKS = ("tensorflow", "paddle")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    write_npz(folder / "data.npz", train=160)
    study = tiny_study(FRAMEWORKS, epochs=1, execution={"profile": True})
    # An experiment for each, which saves the parity check.
    base = study["experiments"].pop("base")
    study["experiments"] = {name: base | {"frameworks": [name]} for name in FRAMEWORKS}
    # Tuned Paddle convolves by matrix products, which a trace does not tell from the others.
    study["experiments"]["paddle"]["execution"] = {"profile": True, "preset": "stock"}
    write_study(folder, study)
    snakemake(folder, "--until", "train")
    return {name: folder / "results/tiny/runs" / name / name / "seed0" for name in FRAMEWORKS}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_profiled_run_is_marked_and_has_a_profile_of_its_whole_loop(runs, framework):
    run = runs[framework]
    assert "profiled" in json.loads((run / "run.json").read_text())["marks"]
    functions = pstats.Stats(str(run / "profile/loop.pstats")).get_stats_profile().func_profiles
    assert functions["add_step"].ncalls == "10"
    assert "loop.py" in (run / "profile/loop.txt").read_text()


def test_paddles_trace_holds_the_convolutions_of_five_steps(runs):
    [file] = (runs["paddle"] / "profile").glob("*.json")
    names = [event.get("name", "") for event in json.loads(file.read_text())["traceEvents"]]
    assert sum(name.startswith("ProfileStep#") for name in names) == 5
    assert sum(name.startswith("conv2d dygraph") for name in names) == 5


def test_tensorflows_trace_holds_its_convolutions_and_marks_its_steps(runs):
    [file] = (runs["tensorflow"] / "profile").glob("plugins/profile/*/*.xplane.pb")
    assert b"Conv2D" in file.read_bytes()
    assert b"step_num" in file.read_bytes()
