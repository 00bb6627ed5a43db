"""Energy and compile time are shown only as what they cover."""

import json

import pytest
from harness.synthetic import Study

from crosstrain.launch.caches import empty_caches, names_a_cache
from crosstrain.machine import usage


def edit(file, change):
    stored = json.loads(file.read_text())
    change(stored)
    file.write_text(json.dumps(stored))


@pytest.mark.parametrize(("has_rapl", "whole"), [(True, 45), (False, None)])
def test_a_gpus_energy_is_the_runs_only_with_the_processors(tmp_path, monkeypatch, has_rapl, whole):
    zone, gpu = tmp_path / "intel-rapl:0", [100.0]
    monkeypatch.setattr(usage, "_gpu_joules", lambda: gpu[0])
    zone.mkdir()
    (zone / "name").write_text("package-0" if has_rapl else "dram")
    (zone / "energy_uj").write_text("0")
    meter, gpu[0] = usage.EnergyMeter(on_gpu=True, powercap=tmp_path), 140.0
    (zone / "energy_uj").write_text("5000000")
    assert (meter.read(), meter.read_gpu()) == (whole, 40)


@pytest.mark.parametrize(
    ("device", "stored", "shown"),
    [
        ("cpu", {"energy_j": 5}, {"energy_j": 5}),
        ("gpu", {"energy_j": 45, "gpu_energy_j": 40}, {"energy_j": 45, "gpu_energy_j": 40}),
        ("gpu", {"gpu_energy_j": 40}, {"gpu_energy_j": 40}),
        ("gpu", {"energy_j": 40}, {}),
    ],
)
def test_energy_of_unknown_coverage_is_not_shown(tmp_path, device, stored, shown):
    study = Study(tmp_path).add()
    changes = {"usage": stored, "placement": {"device": device, "threads": 2}}
    edit(study.results.run("base", "tensorflow", 0).record, lambda run: run.update(changes))
    figures = study.summary()["experiments"]["base"]["tensorflow"]
    assert {name: each["mean"] for name, each in figures.items() if "energy" in name} == shown


@pytest.mark.parametrize("is_cold", [True, False])
def test_a_compile_time_from_a_warm_cache_is_not_shown(tmp_path, is_cold):
    study = Study(tmp_path).add(options={"execution": {"compile": True}}).time()
    changes = {"versions": {"torch": "2"}, "is_cold": is_cold}
    edit(study.results.timing("rounds"), lambda record: record["contenders"][0].update(changes))
    rounds = study.summary()["experiments"]["base"]["tensorflow"]["rounds"]
    assert ("compile_s" in rounds) == is_cold


def test_a_cache_among_xlas_flags_is_dropped_and_the_others_stay(tmp_path):
    flags = {"TF_XLA_FLAGS": "--tf_xla_persistent_cache_directory=/kept --tf_xla_auto_jit=2"}
    assert names_a_cache(flags) and not names_a_cache({"XLA_FLAGS": "--xla_dump_to=/x"})
    assert empty_caches(tmp_path, flags)["TF_XLA_FLAGS"].split() == ["--tf_xla_auto_jit=2"]
