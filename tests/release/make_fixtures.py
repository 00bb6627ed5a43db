"""Have version 0.1 write `fixtures-0.1.tar.xz` and `surface.json`."""

import argparse
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from harness.support import REPOSITORY, read_rows, run, write_npz, write_study
from release import surface

COMMIT = "9d53f48"
HERE = Path(__file__).parent
RESULTS = "results/old"
KERNEL_SETTINGS = ("TF_", "KERAS_", "XLA_", "FLAGS_", "OMP_", "MKL_", "ONEDNN_", "CUDA_")
EVERY_LAYER = [
    {"conv": {"filters": 4, "kernel": 3, "padding": "same", "bias": False, "init": "he_normal"}},
    "batch_norm",
    "relu",
    {"max_pool": {"size": 2}},
    {"conv": {"filters": 4, "kernel": 3, "padding": 1, "groups": "depthwise", "l2": 0.001}},
    "relu6",
    {"avg_pool": {"size": 2}},
    {"dropout": {"rate": 0.2}},
    {
        "residual": {
            "layers": ["flatten", {"dense": {"units": 6}}],
            "shortcut": ["global_avg_pool", {"dense": {"units": 6}}],
        }
    },
    {"dense": {"units": "classes", "name": "head"}},
]
NORMALISED_FEATURES = [
    "flatten",
    {"dense": {"units": 8}},
    "batch_norm",
    "relu",
    {"dense": {"units": "classes"}},
]
BASE = {
    "dataset": "toy",
    "model": "every_layer",
    "input": {"mean": 0.3, "std": 0.25},
    "augment": {"flip": True, "crop": 1},
    # Adam's usual epsilon would blow rounding errors up beyond the tests' tolerances.
    "optimizer": {
        "name": "adam",
        "lr": 0.01,
        "epsilon": 0.001,
        "groups": {"head": {"name": "sgd", "lr": 0.05, "momentum": 0.9}},
    },
    "batch_size": 16,
    "epochs": 2,
    "execution": {"threads": 1},
}


def study_of(experiments, frameworks=("paddle",), seeds=(0,)):
    return {
        "name": "old",
        "frameworks": list(frameworks),
        "seeds": list(seeds),
        "datasets": {"toy": {"npz": "data.npz", "split": {"validation": 0.25}}},
        "models": {
            "every_layer": {"layers": EVERY_LAYER},
            "normalised_features": {"layers": NORMALISED_FEATURES},
        },
        "experiments": experiments,
    }


class OriginalFactory:
    def __init__(self, checkout, scratch):
        self.checkout, self.scratch = checkout, scratch
        self.program = checkout / ".venv/bin/crosstrain"
        self.kept = scratch / "kept"
        self.answers = self.kept / "answers"
        self.answers.mkdir(parents=True, exist_ok=True)

    def crosstrain(self, folder, *arguments):
        """Return what the command printed on its standard output."""
        command = [self.program, *arguments]
        return subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL, text=True)

    def run_study(self, folder, *options):
        self.crosstrain(folder, "run", "study.yaml", "--cores", "2", *options)

    def start(self, folder, study):
        shutil.rmtree(folder, ignore_errors=True)
        self.crosstrain(self.scratch, "init", folder)
        (folder / "study.schema.json").unlink()
        write_study(folder, study)
        # 45 are left to train on: batches of 16 end with 13, and batches of 22 with one.
        write_npz(folder / "data.npz", train=60)
        return folder

    def keep_run(self, source, name):
        (self.answers / name).mkdir(parents=True, exist_ok=True)
        for file in ("steps.csv", "model.safetensors"):
            shutil.copy(source / file, self.answers / name)

    def finished(self):
        stock = {"preset": "stock", "threads": 1}
        experiments = {
            "stock": BASE | {"execution": stock},
            "tuned": {"extends": "stock", "execution": {"preset": "tuned"}},
        }
        study = study_of(experiments, frameworks=("tensorflow", "paddle"))
        folder = self.start(self.kept / "finished", study)
        self.run_study(folder)

        # The release reads these two files while it plans, so they take a second invocation.
        first = min(folder.glob(f"{RESULTS}/checkpoints/stock/tensorflow/seed0/*/step-*"))
        shutil.copy(first, folder / "checkpoint.safetensors")
        on_paddle = {"extends": "tuned", "frameworks": ["paddle"]}
        weights = f"{RESULTS}/runs/stock/paddle/seed0/model.safetensors"
        experiments["transferred"] = on_paddle | {"weights": weights}
        experiments["resumed"] = on_paddle | {"resume_from": "checkpoint.safetensors"}
        experiments["touched"] = {
            "dataset": "toy",
            "model": "normalised_features",
            "frameworks": ["paddle"],
            "optimizer": {"name": "sgd", "lr": 0.1},
            "batch_size": 22,
            "epochs": 2,
            "execution": stock,
        }
        write_study(folder, study)
        self.run_study(folder)
        steps = read_rows(folder / RESULTS / "runs/touched/paddle/seed0/steps.csv")
        assert steps[-1]["samples"] == "1"

    def longer(self):
        experiments = {"tuned": BASE | {"epochs": 4}}
        study = study_of(experiments, frameworks=("tensorflow", "paddle"))
        folder = self.start(self.scratch / "longer", study)
        self.run_study(folder, "--until", "train")
        for framework in study["frameworks"]:
            self.keep_run(folder / RESULTS / f"runs/tuned/{framework}/seed0", f"longer/{framework}")

    def three_seeds(self):
        self.run_study(
            self.start(self.kept / "three-seeds", study_of({"base": BASE}, seeds=range(3)))
        )

    def interrupted(self, study):
        a_run = "runs/base/paddle/seed0"
        unbroken = self.start(self.scratch / "unbroken", study)
        self.run_study(unbroken, "--until", "train")
        self.keep_run(unbroken / RESULTS / a_run, "unbroken")

        folder = self.start(self.kept / "interrupted", study)
        command = [self.program, "run", "study.yaml", "--cores", "1"]
        with subprocess.Popen(command, cwd=folder, start_new_session=True) as process:
            while not any(folder.glob(f"{RESULTS}/checkpoints/base/paddle/seed0/*/step-*")):
                assert process.poll() is None
                time.sleep(0.002)
            os.killpg(process.pid, signal.SIGTERM)
        wait_for_group(process.pid)
        done = len(read_rows(folder / RESULTS / a_run / "steps.csv"))
        assert 3 <= done < 30, f"the signal came at step {done} of 36; try again"

    def inference(self):
        folder = self.kept / "finished"
        with np.load(folder / "data.npz") as data:
            np.save(folder / "images.npy", data["x_test"][:4])
        a_run = f"{RESULTS}/runs/tuned/paddle/seed0"
        for name, model in (("run", a_run), ("checkpoint", "checkpoint.safetensors")):
            on_paddle = (model, "--framework", "paddle")
            scores = ("--json", self.answers / f"evaluate-{name}.json")
            printed = self.crosstrain(folder, "evaluate", *on_paddle, *scores)
            (self.answers / f"evaluate-{name}.txt").write_text(printed)
            printed = self.crosstrain(
                folder, "predict", *on_paddle, "images.npy", "--top=3", "--csv"
            )
            (self.answers / f"predict-{name}.csv").write_text(printed)
        for framework in ("tensorflow", "paddle"):
            exported = self.scratch / f"exported-{framework}"
            self.crosstrain(folder, "export", a_run, "--framework", framework, "-o", exported)
            shutil.copy(exported / "export.json", self.answers / f"export-{framework}.json")

    def write_surface(self):
        offered = {
            "flags": surface.flags(self.program, self.scratch),
            "make_targets": surface.make_targets(self.checkout),
            "rules": surface.rules(self.program, self.scratch / "unbroken"),
            "profiles": surface.profiles(self.checkout),
            "result_fields": surface.result_fields(self.kept / "finished" / RESULTS),
            "study_keys": surface.study_keys(self.checkout),
        }
        (HERE / "surface.json").write_text(json.dumps(offered, indent=1) + "\n")

    def write_archive(self, file):
        # A very short host name turns up in any binary file by chance.
        names = (self.scratch, self.checkout, f"{Path.home()}/", socket.gethostname())
        private = [str(name).encode() for name in names if len(str(name)) > 4]
        with tarfile.open(HERE / file, "w:xz") as archive:
            for path in sorted(self.kept.rglob("*")):
                name = path.relative_to(self.kept)
                if {"logs", ".snakemake", ".crosstrain"} & set(name.parts):
                    continue
                content = path.read_bytes() if path.is_file() else b""
                leaked = [text for text in private if text in content]
                assert not leaked, f"{name} holds {leaked}"
                # A bare entry has no owner and no time.
                entry = tarfile.TarInfo(name.as_posix())
                entry.size = len(content)
                if path.is_dir():
                    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry, io.BytesIO(content))


def wait_for_group(group):
    """Snakemake can exit before its job has saved the checkpoint."""
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            while os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)


def export_release(commit, folder):
    folder.mkdir()
    run(["git", "archive", "--output", folder / "release.tar", commit], cwd=REPOSITORY)
    run(["tar", "-xf", "release.tar"], cwd=folder)
    run(["make", "setup"], cwd=folder)
    return folder


@contextmanager
def making(commit, kind):
    parser = argparse.ArgumentParser(description=f"Have {commit} write its fixtures.")
    parser.add_argument("--checkout", type=Path, help=f"a clean clone at {commit}, with its .venv")
    checkout = parser.parse_args().checkout
    if checkout:
        described = run(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=checkout)
        if not described.stdout.startswith(commit) or "dirty" in described.stdout:
            parser.error(f"{checkout} is at {described.stdout.strip()}, not {commit}")
    # The release records these in each run, and some of them may hold a path.
    for variable in [name for name in os.environ if name.startswith(KERNEL_SETTINGS)]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        code = checkout.resolve() if checkout else export_release(commit, scratch / "code")
        yield kind(code, scratch)


def main():
    with making(COMMIT, OriginalFactory) as maker:
        maker.finished()
        maker.longer()
        maker.three_seeds()
        maker.interrupted(study_of({"base": BASE | {"epochs": 12}}))
        maker.inference()
        maker.write_surface()
        maker.write_archive("fixtures-0.1.tar.xz")


if __name__ == "__main__":
    main()
