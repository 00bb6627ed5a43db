import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness.clusters import (
    KEPT,
    free_port,
    models_of,
    running,
    slurm_cluster,
    study_command,
    wait_for,
)
from harness.support import REPOSITORY, run

from crosstrain.bundle import BACKENDS
from crosstrain.environments.virtual import Environment

STAND_IN = "localhost/stand-in"


@pytest.fixture
def slurm(tmp_path_factory):
    """Two real nodes, with no jobs so far. They have no network, so this builds what they run."""
    for backend in BACKENDS:
        Environment.bundled(backend).build()
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def containers():
    """The variables under which the real Dockerfile is built on the stand-in base."""
    storage = KEPT / "storage.conf"
    storage.write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{KEPT}/storage"\nrunroot = "{KEPT}/run"\n'
    )
    # Only Buildah is offered, since the stand-in is in its store and no other builder's.
    only = KEPT / "bin"
    only.mkdir(exist_ok=True)
    for other in ("docker", "podman"):
        (only / other).write_text("#!/bin/sh\nexit 1\n")
        (only / other).chmod(0o755)
    variables = os.environ | {
        "PATH": f"{only}:{os.environ['PATH']}:{KEPT}/tools/bin",
        "CONTAINERS_STORAGE_CONF": str(storage),
        "BUILDAH_ISOLATION": "chroot",
    }
    variables.pop("CROSSTRAIN_REGISTRY", None)

    def buildah(*arguments):
        done = subprocess.run(
            ["buildah", *arguments], env=variables, capture_output=True, text=True
        )
        return done.stdout.strip()

    if not buildah("images", "--quiet", STAND_IN):
        draft = buildah("from", "scratch")
        buildah("add", draft, KEPT / "base.tar", "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", draft)
        buildah("commit", "--rm", draft, STAND_IN)
    digest = buildah("images", "--format={{.Digest}}", STAND_IN)
    assert digest.startswith("sha256:"), "Buildah could not import the stand-in base"
    return variables | {"CROSSTRAIN_BASE_IMAGE": f"{STAND_IN}@{digest}"}


@pytest.fixture(scope="session")
def registry(containers, tmp_path_factory):
    """As `containers`, with a real registry on loopback."""
    folder, address = tmp_path_factory.mktemp("registry"), f"127.0.0.1:{free_port()}"
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/data}}}}\n"
        f"http: {{addr: '{address}'}}\n"
    )
    (folder / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{address}"\ninsecure = true\n'
    )
    # Compressing the layers would take most of the test's time.
    (folder / "buildah").write_text(
        '#!/bin/sh\nif [ "$1" = push ]; then shift; set -- push --compression-level=0 "$@"; fi\n'
        f'exec {shutil.which("buildah")} "$@"\n'
    )
    (folder / "buildah").chmod(0o755)
    with running(["docker-registry", "serve", folder / "config.yml"], folder / "log"):
        wait_for(lambda: "listening on" in (folder / "log").read_text(), "the registry")
        yield containers | {
            "PATH": f"{folder}:{containers['PATH']}",
            "CROSSTRAIN_REGISTRY": f"{address}/lab",
            "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
            "APPTAINER_NOHTTPS": "1",
        }


@pytest.fixture(scope="session")
def plain_models(tmp_path_factory):
    """The digest of each model of the default study, run with no container and no scheduler."""
    folder = tmp_path_factory.mktemp("plain")
    run(study_command(folder, "--cores", "2", "--until", "train"), cwd=REPOSITORY, timeout=3000)
    models = models_of(folder)
    assert len(models) == 12
    return models


@pytest.fixture
def outside_tmp():
    """A folder that Apptainer does not mount by itself, as it does /tmp."""
    with tempfile.TemporaryDirectory(dir=KEPT) as folder:
        yield Path(folder)
