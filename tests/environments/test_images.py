import re
from pathlib import Path

import pytest

from crosstrain.bundle import lock_file
from crosstrain.cli import main
from crosstrain.environments.apptainer import mounts
from crosstrain.environments.images import DOCKERFILE, Image
from crosstrain.environments.virtual import Environment

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CROSSTRAIN_REGISTRY", "CROSSTRAIN_BASE_IMAGE"):
        monkeypatch.delenv(name, raising=False)


def stand_in(program, script=""):
    """Notes how it was called. The real Buildah is in tests/cluster."""
    Path(program).write_text(f'#!/bin/sh\necho "{program} $*" >> calls\n{script}\n')
    Path(program).chmod(0o755)


def test_the_base_is_cuda_pinned_by_digest():
    assert re.search(r"BASE_IMAGE=\S*nvidia/cuda:\S+@sha256:[0-9a-f]{64}\n", DOCKERFILE.read_text())


def test_the_tag_follows_the_lock_and_the_base(tmp_path, monkeypatch):
    own = tmp_path / "own.txt"
    own.write_text(lock_file("paddle").read_text().replace("3.3.1", "3.3.0"))
    tags = {Image(Environment("paddle", lock)).tag for lock in (lock_file("paddle"), own)}
    monkeypatch.setenv("CROSSTRAIN_BASE_IMAGE", f"other@{DIGEST}")
    assert len(tags | {Image(Environment.bundled("paddle")).tag}) == 3


@pytest.mark.parametrize(
    ("arguments", "variables", "says"),
    [
        (["paddle"], {}, "Docker, Podman or Buildah"),
        (["padle"], {}, 'did you mean "paddle"'),
        (["--push"], {}, "set CROSSTRAIN_REGISTRY"),
        (["--lock", "x.txt"], {}, "one backend"),
        (["--sif"], {"CROSSTRAIN_BASE_IMAGE": "ubuntu:latest"}, "a tag can move"),
        (["--push"], {"CROSSTRAIN_REGISTRY": "https://x/y"}, "expected a host"),
    ],
)
def test_what_cannot_be_built_says_why(arguments, variables, says, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["images", *arguments]) == 1
    assert says in capsys.readouterr().err


def test_a_docker_without_an_engine_is_passed_over_and_a_mirror_stays_secret(monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://me:hunter2@mirror.invalid/simple")
    stand_in("docker", "exit 1")
    stand_in("podman")
    assert main(["images", "paddle"]) == 0
    calls = Path("calls").read_text()
    assert re.search(r"podman build .*--secret id=index", calls)
    assert "docker build" not in calls
    assert "hunter2" not in calls


def test_a_docker_without_buildkit_is_passed_over():
    stand_in("docker", '[ "$1" != buildx ]')
    stand_in("podman")
    assert main(["images", "paddle"]) == 0
    assert re.findall(r"(\w+) build ", Path("calls").read_text()) == ["podman"]


def test_a_pushed_image_is_used_by_its_digest(monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_REGISTRY", "registry.invalid/lab")
    pinned = f"registry.invalid/lab/crosstrain-paddle@{DIGEST}"
    stand_in("docker", f"""[ "$1" != image ] || echo '["elsewhere/x@sha256:00", "{pinned}"]'""")
    assert main(["images", "--push", "paddle"]) == 0
    assert Image(Environment.bundled("paddle")).reference == pinned


def test_data_is_mounted_read_only_at_the_place_that_a_link_leads_to(tmp_path):
    (tmp_path / "data").symlink_to("/usr/share")
    found = mounts([Path("data"), Path("/usr/share/doc"), Path("absent")], [Path("/usr/lib")])
    assert list(map(",".join, found)) == [
        "type=bind,source=/usr/lib,destination=/usr/lib",
        "type=bind,source=/usr/share,destination=/usr/share,ro",
    ]
