"""W&B runs offline only, with its error reporting off, and cut off from the network if possible."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness.support import (
    REPOSITORY,
    read_rows,
    run,
    snakemake_command,
    tiny_study,
    write_npz,
    write_study,
)
from harness.trained_run import python_of

from crosstrain.environments.virtual import Environment
from crosstrain.files import cache_root
from crosstrain.results.records import Keys
from crosstrain.stages.train import TrainJob
from crosstrain.study.loading import resolve_study
from crosstrain.tracking import Watch, sidecars
from crosstrain.tracking.sidecars import Sidecar, tracked

pytestmark = pytest.mark.xdist_group("tracking")

KEY = "0123456789abcdef" * 2 + "01234567"
RUN = "results/tiny/runs/base/paddle/seed0"


def only_loopback():
    start = 'ip link set lo up && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", start, "sh"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if works else []


def recorded(*paths):
    reader = [python_of("tracking"), Path(__file__).with_name("read_trackers.py"), *paths]
    variables = os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    return json.loads(run(reader, cwd=REPOSITORY, env=variables).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracked")
    write_npz(folder / "data.npz")
    study = tiny_study(optimizer={"name": "sgd", "lr": 0.1, "schedule": {"name": "cosine"}})
    wandb = {"project": "toys", "entity": "team", "mode": "offline"}
    study |= {"hardware": "old laptop", "tracking": {"tensorboard": True, "wandb": wandb}}
    write_study(folder, study)
    (folder / RUN / "tensorboard").mkdir(parents=True)
    (folder / RUN / "tensorboard/stale").touch()
    (folder / RUN / "steps.csv").write_text("step,loss\n99,1\n")
    (folder / "home").mkdir()
    python_of("tracking"), python_of("paddle")
    variables = os.environ | {
        "WANDB_API_KEY": KEY,
        "WANDB_ERROR_REPORTING": "false",
        "HOME": str(folder / "home"),
        "CROSSTRAIN_CACHE": str(cache_root()),
    }
    command = [*only_loopback(), *snakemake_command(folder, "--until", "train")]
    done = run(command, cwd=REPOSITORY, env=variables)
    assert "warning: tracking" not in done.stdout
    (folder / "terminal.txt").write_text(done.stdout)
    return folder


@pytest.fixture(scope="module")
def records(folder):
    return recorded(folder / RUN / "tensorboard", *folder.glob("results/tiny/wandb/*/*.wandb"))


@pytest.fixture(scope="module")
def curves(folder):
    """What each tracker must show, from the run's own files."""
    steps, epochs = (read_rows(folder / RUN / f"{name}.csv") for name in ("steps", "epochs"))
    assert (len(steps), len(epochs)) == (8, 2)

    def curve(rows, column):
        return [[int(row["step"]), pytest.approx(float(row[column]), rel=1e-6)] for row in rows]

    speeds = [row | {"speed": 16 / float(row["seconds"])} for row in steps if row["warmup"] == "0"]
    return {
        **{f"train/{name}": curve(steps, name) for name in ("loss", "accuracy", "lr")},
        "train/samples_per_s": curve(speeds, "speed"),
        "epoch/samples_per_s": curve(epochs, "samples_per_s"),
        "test/loss": curve(epochs, "val_loss"),
        "test/accuracy": curve(epochs, "val_accuracy"),
    }


def test_tensorboards_reader_finds_the_runs_curves_and_no_older_ones(folder, records, curves):
    assert {tag: records[0][tag] for tag in curves} == curves
    assert records[0]["config"]["optimizer"]["lr"] == 0.1
    assert not (folder / RUN / "tensorboard/stale").exists()


def test_wandb_gets_the_curves_and_the_config_grouped_by_hardware(records, curves):
    _, found = records
    for tag, expected in curves.items():
        assert [[row["step"], row[tag]] for row in found["history"] if tag in row] == expected
    assert (found["project"], found["entity"], found["group"]) == ("toys", "team", "old laptop")
    assert (found["name"], found["config"]["batch_size"]) == ("base/paddle/seed0", 16)
    assert (found["summary"]["status"], found["exit_code"]) == ("ok", 0)


def test_the_api_key_reaches_no_file_or_log(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def training(folder, **changes):
    document = tiny_study() | {"tracking": {"tensorboard": True}} | changes
    loaded = resolve_study(document, folder / "study.yaml")
    return TrainJob(
        config=loaded.configs[0],
        framework=loaded.study.frameworks[0],
        seed=0,
        data=folder,
        graph=folder,
        folder=folder,
        checkpoints=folder,
        keys=Keys(**dict.fromkeys(Keys.model_fields, "key")),
        tracking=loaded.study.tracking,
    )


def test_steps_arrive_while_the_run_goes_on_and_a_urls_secret_does_not(folder, tmp_path):
    remote = {"npz": "data.npz", "url": f"http://127.0.0.1/?token={KEY}", "sha256": "0" * 64}
    with tracked(training(tmp_path, datasets={"toy": remote}), tmp_path, None):
        shutil.copy(folder / RUN / "steps.csv", tmp_path)
        [events] = (tmp_path / "tensorboard").iterdir()
        deadline = time.monotonic() + 120
        while events.read_bytes().count(b"train/loss") < 8:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert b"interrupted" in events.read_bytes()
    assert KEY.encode() not in events.read_bytes()


def test_a_tracker_that_fails_only_warns(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("a file where the folder should be")
    with tracked(training(tmp_path), tmp_path, None):
        pass
    assert "warning: tracking.tensorboard: failed" in capsys.readouterr().out


def test_an_environment_that_cannot_be_built_only_warns(tmp_path, monkeypatch, capsys):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    with pytest.raises(LookupError), tracked(training(tmp_path), tmp_path, None):
        raise LookupError("the run's own failure is not swallowed")
    assert "warning: tracking: could not start" in capsys.readouterr().out


def watch(folder):
    places = {"run": folder, "results": folder}
    return Watch(tracker="tensorboard", name="", hardware="", config={}, patience_s=0.3, **places)


def stand_in(folder, script):
    sidecar = Sidecar([sys.executable, "-c", script], watch(folder), folder)
    sidecar.wait_for_startup()
    sidecar.ask_to_finish()
    sidecar.wait()


def test_a_tracker_that_hangs_is_ended(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sidecars, "STARTUP_PATIENCE_S", 0.1)
    before = psutil.Process().children()
    stand_in(tmp_path, "import time; time.sleep(600)")
    assert "did not finish within 0.3 s, and was ended" in capsys.readouterr().out
    assert psutil.Process().children() == before


def test_a_hanging_tracker_whose_job_was_killed_ends_itself(tmp_path):
    os.mkfifo(tmp_path / "steps.csv")
    (tmp_path / "watch.json").write_text(watch(tmp_path).model_dump_json())
    python_of("tracking")
    command = [*Environment.bundled("tracking").command, "tracker", tmp_path / "watch.json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, timeout=120)
    assert done.returncode == -9


def test_a_key_that_a_client_quotes_is_masked(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    stand_in(tmp_path, "import os; exit('bad key ' + os.environ['WANDB_API_KEY'])")
    assert capsys.readouterr().out.endswith("bad key <WANDB_API_KEY>\n")


def test_a_clients_own_error_line_hides_nothing(tmp_path, capsys):
    stand_in(tmp_path, "print('no route', 'error: giving up', sep='\\n'); exit(1)")
    assert capsys.readouterr().out.endswith("no route error: giving up\n")
