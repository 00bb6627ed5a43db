"""Kill a real invocation, in each of the ways that people and schedulers do."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from harness.support import (
    REPOSITORY,
    read_rows,
    snakemake,
    snakemake_command,
    tiny_study,
    write_npz,
    write_study,
)

LAYERS = [
    {"conv": {"filters": 4, "kernel": 3}},
    "relu",
    "flatten",
    {"dropout": {"rate": 0.2}},
    {"dense": {"units": "classes"}},
]
STUDY = tiny_study(
    layers=LAYERS,
    augment={"flip": True, "crop": 1},
    batch_size=4,
    epochs=2,
    checkpoint_every=70,
    execution={"threads": 1},
)
RUN = "results/tiny/runs/base/paddle/seed0"
ONLY_TRAIN = ("--until", "train")


def make_study(folder):
    write_study(folder, STUDY)
    write_npz(folder / "data.npz", train=9600)
    return folder


def steps_done(folder):
    with suppress(FileNotFoundError):
        return (folder / RUN / "steps.csv").read_text().count("\n") - 1
    return 0


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_alive(group):
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == group and process.info["status"] != "zombie":
                return True
    return False


@contextmanager
def paused_after(folder, steps):
    """Start the study on a terminal, and freeze it in mid-run. Yields its group and its screen."""
    screen, (reader, terminal) = [], pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    process = subprocess.Popen(
        snakemake_command(folder, *ONLY_TRAIN),
        cwd=REPOSITORY,
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)

    def watch():
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                screen.append(chunk.decode(errors="replace"))

    threading.Thread(target=watch, daemon=True).start()
    try:
        wait_until(
            lambda: (
                process.poll() is not None
                or (steps_done(folder) >= steps and "samples/s" in "".join(screen))
            )
        )
        assert process.poll() is None, "".join(screen)
        os.killpg(process.pid, signal.SIGSTOP)
        yield process.pid, screen
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGCONT)
        process.wait(300)
        wait_until(lambda: not is_alive(process.pid))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bytes(tmp_path):
    straight, broken = make_study(tmp_path / "straight"), make_study(tmp_path / "broken")
    snakemake(straight, *ONLY_TRAIN)

    with paused_after(broken, 150) as (group, screen):
        assert "another invocation is already running" in snakemake(broken, succeeds=False).stdout
        os.killpg(group, signal.SIGKILL)
    assert re.search(r"train base/paddle/seed0 .*epoch 1/2, loss [\d.]+", "".join(screen))

    for send, number in (
        (os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
    ):
        with paused_after(broken, steps_done(broken) + 100) as (group, screen):
            send(group, number)
        said = "".join(screen)
        assert said.count(f"with a checkpoint saved at step {steps_done(broken)};") == 1
        assert not re.search(r"Exception|Error|error|Traceback", said)
        newest = max(file.stem for file in broken.glob("results/tiny/checkpoints/**/step-*"))
        assert newest == f"step-{steps_done(broken):08d}"
        assert steps_done(broken) < 4800

    assert "resuming from step" in snakemake(broken, *ONLY_TRAIN).stdout
    models = [(folder / RUN / "model.safetensors").read_bytes() for folder in (straight, broken)]
    assert models[0] == models[1]
    losses = [[row["loss"] for row in read_rows(f / RUN / "steps.csv")] for f in (straight, broken)]
    assert losses[0] == losses[1]
    assert len(losses[0]) == 4800
    (log,) = broken.glob("results/tiny/logs/**/train.log")
    assert "epoch 2/2: loss" in log.read_text()
    assert not re.search(rb"[\r\x1b\x1e]", log.read_bytes())


def test_a_signal_that_another_thread_takes_wakes_the_main_one():
    program = """
import signal, threading
from crosstrain.pipeline.watching.stopping import Stop
Stop().listen()
threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
threading.Semaphore(0).acquire()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"KeyboardInterrupt" in done.stderr
