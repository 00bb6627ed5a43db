"""What `crosstrain run` prints, and what it says of a slip."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from harness.support import TOOLS, crosstrain, run, tiny_study, write_npz, write_study

IN_A_MOUNT = ["unshare", "--map-root-user", "--mount", "sh", "-c"]


def write(folder, **how):
    write_npz(folder / "data.npz")
    write_study(folder, tiny_study(**how))
    return folder


def needs_mounts():
    if not shutil.which("unshare") or subprocess.run([*IN_A_MOUNT, "true"]).returncode:
        pytest.skip("needs a mount namespace, which `unshare` cannot make here")


@pytest.mark.slow
def test_a_log_has_a_line_for_each_run_and_then_the_result(tmp_path):
    write(tmp_path, seeds=(0, 1), execution={"threads": 1})
    progress, _, result = crosstrain("run", "study.yaml", cwd=tmp_path).stdout.partition("\n\n")
    *_, disk, first, second = progress.splitlines()
    assert disk.startswith("check: the runs will add")
    for count, line in enumerate((first, second), 1):
        assert re.fullmatch(
            rf"base/paddle/seed\d: epoch 2/2: .* \({count} of 2 runs, .* left\)", line
        )
    assert result.endswith("Report: results/tiny/report.html\n")
    assert not re.search(r"[\r\x1b]|jobid|steps \(|Snakemake|profile", progress)

    again = ("run", "study.yaml", "--set", "hardware=Rack 7")
    assert re.search(
        r'"Rack 7", but 2 finished runs .* --fresh', crosstrain(*again, cwd=tmp_path).stdout
    )
    said = crosstrain(
        *again, "--set", "seeds=[2]", "--verbose", "--until", "train", cwd=tmp_path
    ).stdout
    for part in ("localrule train:", "Finished jobid", "base/paddle/seed2: epoch 1/2"):
        assert part in said


def test_what_an_engine_prints_stays_on_the_screen_above_the_live_view():
    script = """
import subprocess
from crosstrain.pipeline.watching.progress import StudyProgress
from crosstrain.pipeline.watching.views import open_view
view = open_view(StudyProgress([]))
view.refresh(is_stopping=False)
subprocess.run("printf 'FATAL: no such image' >&2", shell=True)
view.refresh(is_stopping=True)
view.close()
"""
    reader, terminal = pty.openpty()
    how = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    subprocess.run([sys.executable, "-c", script], check=True, **how)
    os.close(terminal)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            screen += chunk
    # The view was erased first, and the line has an end, so no later erasing reaches it.
    assert b"\x1b[2KFATAL: no such image\r\n" in screen


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--epochs", "3"], "use --set, as in: --set epochs=3"),
        (["--max-steps=3"], "--set max_steps=3"),
        (["--retries", "many"], "--retries/--restart-times/-T: invalid int value"),
    ],
)
def test_a_wrong_option_gets_one_line(tmp_path, options, says):
    said = crosstrain("run", "study.yaml", *options, cwd=write(tmp_path), succeeds=False).stdout
    assert says in said
    assert said.count("\n") == 1


def test_data_that_lies_beside_the_study_is_pointed_out(tmp_path):
    write(tmp_path / "my study")
    said = crosstrain("run", "my study/study.yaml", cwd=tmp_path, succeeds=False).stdout
    assert "data.npz lies beside the study" in said
    assert "cd 'my study' && crosstrain run study.yaml" in said


def test_a_read_only_folder_allows_a_dry_run_and_explains_a_real_one(tmp_path):
    needs_mounts()
    start = f"mount --bind -o ro {write(tmp_path)} {tmp_path} && cd {tmp_path}"
    command = f"{start} && {TOOLS}/crosstrain run study.yaml"
    assert "1 of 1 runs to train" in run([*IN_A_MOUNT, f"{command} -n"], cwd="/").stdout
    said = run([*IN_A_MOUNT, command], cwd="/", succeeds=False).stdout
    assert said == f"error: {tmp_path}: this folder cannot be written to\n"


def test_a_disk_that_is_full_at_the_start_gets_one_line(tmp_path):
    needs_mounts()
    (disk := tmp_path / "disk").mkdir()
    start = f"mount -t tmpfs -o size=64k none {disk} && cd {disk} && cp {write(tmp_path)}/*.* ."
    command = f"{start}; cat /dev/zero > filler 2>/dev/null; {TOOLS}/crosstrain run study.yaml"
    said = run([*IN_A_MOUNT, command], cwd="/", succeeds=False).stdout
    assert "the disk is full" in said
    assert said.count("\n") == 1
