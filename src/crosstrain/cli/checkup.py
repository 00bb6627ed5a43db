"""What this machine can run, and the remedy for what it cannot. Contacts no cluster."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from crosstrain.bundle import BACKENDS, environment_name, image_names
from crosstrain.environments import apptainer
from crosstrain.environments.builders import available_builder
from crosstrain.environments.images import Image, registry
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root
from crosstrain.machine.description import describe_machine
from crosstrain.machine.gpus import survey_gpus, why_unsuited


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    state: str
    remedy: str | None = None
    blocks: bool = False
    """Whether the fault stops even a plain run."""


def examine() -> Iterator[Diagnosis]:
    machine = describe_machine(None, None)
    yield Diagnosis("python", f"{platform.python_version()} on {platform.machine()}")
    yield Diagnosis("cpu", f"{machine.cpu}, {machine.cores} cores, {machine.memory_mb:,} MB")
    yield from _gpus()
    yield _cache()
    yield from _environments()
    yield from _containers()
    yield _slurm()
    yield _kubernetes()


def _gpus() -> Iterator[Diagnosis]:
    survey = survey_gpus()
    if not survey.gpus:
        remedy = "studies run on the CPU; for a GPU, nvidia-smi must list it in this shell"
        yield Diagnosis("gpu", f"none: {survey.why_none}", remedy)
    for gpu in survey.gpus:
        reasons = "; ".join(filter(None, (why_unsuited(gpu, backend) for backend in BACKENDS)))
        remedy = f"{reasons}: there, set `device: cpu`, or give a `lock` or `python` of your own"
        state = f"{gpu.name}, driver {gpu.driver}"
        yield Diagnosis(f"gpu {gpu.index}", state, remedy if reasons else None)


def _cache() -> Diagnosis:
    root = cache_root()
    nearest = next(place for place in (root, *root.parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        remedy = "set CROSSTRAIN_CACHE to a folder that you can write to"
        return Diagnosis("cache", f"{root} cannot be written", remedy, blocks=True)
    free = shutil.disk_usage(nearest).free / 1e9
    remedy = "environments take several GB: free some space, or set CROSSTRAIN_CACHE"
    return Diagnosis("cache", f"{root}, {free:,.0f} GB free", remedy if free < 5 else None)


def _environments() -> Iterator[Diagnosis]:
    device = "gpu" if survey_gpus().gpus else "cpu"
    for name in (*(environment_name(backend, device) for backend in BACKENDS), "tfds"):
        environment = Environment.bundled(name)
        state = "built" if environment.is_built else "built on first use, from the package index"
        yield Diagnosis(name, f"environment {state}")


def _containers() -> Iterator[Diagnosis]:
    if builder := available_builder():
        yield Diagnosis("builder", builder.program)
    else:
        remedy = "install Docker (and start it), Podman or Buildah, or set CROSSTRAIN_REGISTRY"
        yield Diagnosis("builder", "none works", remedy)
    if program := apptainer.available_program():
        yield Diagnosis("apptainer", str(shutil.which(program)))
    else:
        yield Diagnosis("apptainer", "not on PATH", "install Apptainer, or load its module")
    try:
        ready = [name for name in image_names() if Image(Environment.bundled(name)).sif.exists()]
        source = f"pulled from {registry()}" if registry() else "built here"
        yield Diagnosis("images", f"{', '.join(ready) or 'none'} in the cache; others are {source}")
    except CrosstrainError as error:
        yield Diagnosis("images", "a setting is wrong", str(error), blocks=True)


def _slurm() -> Diagnosis:
    if not shutil.which("sbatch"):
        return Diagnosis("slurm", "sbatch is not on PATH", "run from a cluster's login node")
    if not find_spec("snakemake_executor_plugin_slurm"):
        remedy = "pip install snakemake-executor-plugin-slurm"
        return Diagnosis("slurm", "the executor plugin is missing", remedy)
    return Diagnosis("slurm", str(shutil.which("sbatch")))


def _kubernetes() -> Diagnosis:
    if not find_spec("snakemake_executor_plugin_kubernetes"):
        remedy = "install crosstrain with its `kubernetes` extra"
        return Diagnosis("kubernetes", "the executor plugin is missing", remedy)
    named = os.environ.get("KUBECONFIG") or "~/.kube/config"
    if any(Path(file).expanduser().is_file() for file in named.split(os.pathsep)):
        return Diagnosis("kubernetes", f"configured in {named}")
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return Diagnosis("kubernetes", "running in a pod")
    return Diagnosis("kubernetes", f"no {named}", "set KUBECONFIG to your cluster's file")
