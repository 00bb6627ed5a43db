"""Imported operations at zeros, ties, negative numbers and extremes, against the original's own."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study
from importing.originals.edges import POINTS

from crosstrain.bundle import BACKENDS
from crosstrain.results.records import ImportRecord

HERE = Path(__file__).parent
SOURCES = {"torch": "torch", "keras": "tensorflow", "paddle": "paddle"}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("edges")]


@pytest.fixture(scope="module", params=SOURCES)
def imported(request, tmp_path_factory):
    kind, lab = request.param, Lab(tmp_path_factory.mktemp("edges"), threads=1)
    for name in ("edges.py", f"edges_{kind}.py"):
        shutil.copy(HERE / "originals" / name, lab.folder)
    x, y = np.tile(POINTS, (8, 1)), np.arange(8) % 2
    np.savez(lab.folder / "data.npz", x_train=x, y_train=y, x_test=x + 0.25, y_test=y)
    layers = [{kind: {"call": f"edges_{kind}.py:Edges"}}, {"dense": {"units": "classes"}}]
    files = lab.import_model(lab.config(tiny_study(layers=layers)))
    printed = lab.run()
    assert files.record.exists(), printed
    run_script(Target(SOURCES[kind]), f"edges_{kind}.py", cwd=lab.folder, threads=1)
    return SimpleNamespace(folder=lab.folder, files=files)


def test_the_proof_holds_at_these_points(imported):
    assert ImportRecord.read(imported.files.record).proof("").failure is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_values_and_gradients_in_float32_are_the_originals(imported, backend):
    graph, how = imported.files.folder / "graph.json", {"cwd": imported.folder, "threads": 1}
    run_script(Target(backend), HERE / "edges_worker.py", backend, graph, **how)
    ours, theirs = (np.load(imported.folder / f"{name}.npz") for name in (backend, "original"))
    forms = [name.removeprefix("value ") for name in theirs if name.startswith("value ")]
    ends = np.cumsum([theirs[f"value {form}"].size for form in forms])
    found = {
        f"{what} {form}": each
        for what, parts in (
            ("value", np.split(ours["values"], ends[:-1])),
            ("gradient", ours["gradients"]),
        )
        for form, each in zip(forms, parts, strict=True)
    }
    wrong = [
        f"{name}: {each} for {theirs[name]}"
        for name, each in found.items()
        if not np.allclose(each, theirs[name], rtol=1e-5, atol=1e-6)
    ]
    assert not wrong, "\n".join(wrong)
