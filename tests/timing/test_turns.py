"""Real workers, taking turns."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from harness.backends import GPU, Target, framework_of, run_script, targets
from harness.lab import Lab
from harness.support import tiny_study, write_npz

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Placement
from crosstrain.machine import memory
from crosstrain.machine.cores import usable_cores
from crosstrain.study.schema import TimingOptions
from crosstrain.timing import turns
from crosstrain.timing.contender import ContenderJob
from crosstrain.timing.job import TimingJob
from crosstrain.timing.speeds import log_speeds

WIDE = [{"conv": {"filters": 64, "kernel": 3}}, "relu"] * 2 + [
    "flatten",
    {"dense": {"units": "classes"}},
]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz", train=70, shape=(16, 16, 3))
    return Lab(tmp_path)


def contender(
    lab, key="one", backend="paddle", layers=None, device="cpu", compile=False, **changes
):
    execution = {"preset": "stock", "threads": 1, "device": device, "compile": compile}
    config = lab.config(tiny_study(layers=layers), execution=execution, **changes)
    return ContenderJob(
        key=key, **lab.shared(config, backend, 0) | {"framework": framework_of(backend)}
    )


def placement():
    return Placement(2)


def started(job, stack):
    worker = turns.Worker(job, placement(), stack)
    worker.wait_until_warm()
    return worker


def timing_job(*members):
    return TimingJob(
        members=members,
        contrasts=[{members[0].key: 1, members[1].key: -1}],
        options=TimingOptions(budget=0.01),
        budget_share=1,
        one_image=False,
        record=Path("timing.json"),
    )


@pytest.mark.parametrize("target", targets("turns"))
def test_a_worker_takes_its_turns_takes_no_cpu_between_them_and_profiles_itself(lab, target):
    with ExitStack() as stack:
        worker = started(contender(lab, "one", target.backend, WIDE, target.device), stack)
        # Five steps pass the end of an epoch, whose batch of 6 is left out.
        samples, seconds = worker.turn("training", 5, True)
        assert samples == 80 and seconds > 0
        assert worker.turn("inference", 0, True)[0] % 16 == 0 < worker.turn("latency", 0, True)[0]
        time.sleep(0.1)
        before = worker.cpu_seconds()
        time.sleep(0.3)
        assert worker.cpu_seconds() == before
        (process,) = (each for each in psutil.Process().children() if "--rank=0" in each.cmdline())
        assert process.status() == psutil.STATUS_STOPPED

        shares = worker.ask("profile", 5, str(worker.scratch))
        assert sum(shares.values()) == pytest.approx(1)
        kernels = {kind: share for kind, share in shares.items() if kind != "outside kernels"}
        assert max(kernels, key=kernels.get) == "convolution" or (
            target.device == GPU == "gpu" and kernels
        )
    assert not process.is_running()


def test_contenders_that_warm_up_on_spare_cores_take_their_turns_on_the_same_one(lab, monkeypatch):
    first, second, *_ = usable_cores()
    monkeypatch.setattr(turns, "free_to_borrow", list)
    launcher = turns._Launcher(
        [contender(lab, key) for key in "ab"], Placement(1, (first,), spare_cores=(second,))
    )
    with launcher.launch(0, "ab"):
        workers = [each for each in psutil.Process().children() if "--rank=0" in each.cmdline()]
        started_on = {int(each.cmdline()[each.cmdline().index("--cores") + 1]) for each in workers}
        threads = [thread.id for worker in workers for thread in worker.threads()]
        assert started_on == {first, second}
        assert {core for each in threads for core in os.sched_getaffinity(each)} == {first}


@pytest.mark.slow
def test_one_and_two_workers_that_lack_the_memory_take_turns_by_launch(lab, monkeypatch):
    monkeypatch.setattr(turns, "free_memory_mb", lambda: 100)
    job = timing_job(contender(lab), contender(lab, "two", distribute={"workers": 2}))
    record = turns.time_contenders(job, placement())
    assert not record.together
    assert [each.placement.workers for each in record.contenders] == [1, 2]
    assert [list(log_speeds(each.turns)) for each in record.contenders] == [[0, 1]] * 2


def test_a_contender_that_fails_is_named_with_its_cause_and_the_way_out(lab):
    job = timing_job(contender(lab), contender(lab, "two"))
    next(lab.folder.glob("data-*/train-images.npy")).write_bytes(b"")
    with pytest.raises(CrosstrainError, match=r"(?s)base/paddle: .* is damaged.*timing: false"):
        turns.time_contenders(job, placement())


def test_stock_twins_that_fail_are_left_out_and_stop_nothing(lab):
    twins = (contender(lab, key).model_copy(update={"is_stock_twin": True}) for key in "ab")
    job = timing_job(*twins)
    next(lab.folder.glob("data-*/train-images.npy")).write_bytes(b"")
    assert turns.time_contenders(job, placement()).contenders == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "variable"),
    [("jax", "JAX_COMPILATION_CACHE_DIR"), ("torch", "TORCHINDUCTOR_CACHE_DIR")],
)
def test_compile_time_is_taken_without_the_users_disk_cache(lab, monkeypatch, backend, variable):
    cache = lab.folder / "compiled"
    monkeypatch.setenv(variable, str(cache))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    layers = ["flatten", {"dense": {"units": "classes"}}]
    job = contender(lab, "one", backend, layers, compile=backend == "torch")
    _, timed = turns._try_out(job, placement())
    assert timed.is_cold and timed.compile_s > 0 and not cache.exists()
    with ExitStack() as stack:
        started(job, stack)
    assert any(cache.iterdir())


def test_a_contender_that_is_killed_between_turns_is_an_error_and_no_hang(lab):
    with ExitStack() as stack, pytest.raises(CrosstrainError, match="SIGKILL"):
        worker = started(contender(lab), stack)
        next(each for each in psutil.Process().children() if "--rank=0" in each.cmdline()).kill()
        worker.turn("training", 1, False)


SOURCES = {
    "paddle": "import paddle\ndef make(): return paddle.nn.Conv2D(4, 32, 5)",
    "keras": "import keras\ndef make(): return keras.layers.Conv2D(32, 5)",
    "torch": "import torch\ndef make(): return torch.nn.Conv2d(4, 32, 5)",
}


@pytest.mark.parametrize(
    "kind", ["paddle", *(pytest.param(k, marks=pytest.mark.slow) for k in ("keras", "torch"))]
)
def test_an_original_runs_its_own_code_between_the_studys_layers(lab, kind):
    Path("model.py").write_text(SOURCES[kind])
    layers = [{"conv": {"filters": 4, "kernel": 1}}, {kind: {"call": "model.py:make"}}]
    layers += ["flatten", {"dropout": {"rate": 0.1}}, {"dense": {"units": "classes"}}]
    lab.import_model(lab.config(tiny_study(layers=layers)))
    lab.run()
    backend = "tensorflow" if kind == "keras" else kind
    job = contender(lab, "own", backend, layers).model_copy(update={"is_original": True})
    with ExitStack() as stack:
        worker = started(job, stack)
        assert worker.turn("training", 2, False)[0] == 32
        assert worker.turn("inference", 0, False)[0] % 16 == 0
        assert {"convolution", "matrix product"} <= worker.ask(
            "profile", 2, str(worker.scratch)
        ).keys()
    Path("model.py").write_text("def make(): raise ValueError('the own code ran')")
    with (
        ExitStack() as stack,
        pytest.raises(CrosstrainError, match=r"(?s)base/original.*own code ran"),
    ):
        started(job, stack)


def test_the_job_needs_only_what_a_frameworks_image_has(tmp_path):
    (tmp_path / "job.py").write_text(
        "import crosstrain.pipeline.execution, crosstrain.timing.turns"
    )
    run_script(Target("paddle"), "job.py", cwd=tmp_path)


def test_a_schedulers_limit_on_memory_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1500")
    assert memory.free_memory_mb() < 1500
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert memory.free_memory_mb() > 100
