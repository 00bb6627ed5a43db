import re
import subprocess

import pytest

from crosstrain.bundle import lock_file
from crosstrain.environments.requirements import Requirements
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import size_of


def pins(lines):
    return {line.split()[0] for line in lines if "==" in line and not line.startswith("--")}


def entry(lock, package):
    return re.search(rf"(?m)^{package}==.*\n(?:\s+--hash.*\n)+", lock_file(lock).read_text())[0]


def test_comments_and_line_endings_do_not_make_another_environment(tmp_path):
    copy = tmp_path / "lock.txt"
    copy.write_bytes(b"# mine\r\n" + lock_file("paddle").read_bytes().replace(b"\n", b"\r\n"))
    assert Environment("paddle", copy).digest == Environment.bundled("paddle").digest


def test_a_lock_without_the_jobs_packages_gets_them_and_keeps_its_own_pins(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path))
    lock = tmp_path / "lock.txt"
    lock.write_text("NumPy==1.26.4 \\\n --hash=sha256:00\n")
    found = pins(Requirements.read(lock).hashed)
    assert [pin for pin in found if pin.lower().startswith("numpy")] == ["NumPy==1.26.4"]

    lock.write_text(entry("paddle", "idna"))
    environment = Environment("paddle", lock)
    environment.build()
    imports = "import idna, numpy, psutil, pydantic, safetensors, tqdm"
    subprocess.run([environment.python, "-I", "-c", imports], check=True)


def test_a_lock_without_hashes_is_refused_with_the_way_to_make_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path))
    (lock := tmp_path / "lock.txt").write_text("idna==3.10\n")
    with pytest.raises(CrosstrainError, match=r"(?s)lock\.txt.*idna.*--generate-hashes"):
        Environment("paddle", lock).build()
    assert not Environment("paddle", lock).is_built


def test_only_paddles_gpu_wheel_goes_without_a_hash():
    for lock in lock_file("job").parent.glob("*.txt"):
        wanted = {"paddlepaddle-gpu==3.3.1"} if lock.stem == "paddle-gpu" else set()
        requirements = Requirements.read(lock)
        assert pins(requirements.unhashed) == wanted
        assert all(line.endswith("\\") for line in requirements.hashed if "==" in line)


@pytest.mark.parametrize("backend", ["tensorflow", "paddle"])
def test_a_gpu_lock_differs_from_the_cpus_only_in_the_framework_and_cuda(backend):
    cpu, gpu = (pins(Requirements.read(lock_file(n)).hashed) for n in (backend, f"{backend}-gpu"))
    assert all(pin.startswith((backend, "nvidia-")) for pin in cpu ^ gpu)
    assert any(pin.startswith("nvidia-ml-py") for pin in gpu)
    assert not any(pin.startswith(("paddlepaddle==", "tensorflow-cpu")) for pin in gpu)


def test_an_image_offers_its_own_environment_and_builds_no_other(monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_IMAGE_LOCK", Environment.bundled("paddle").digest)
    Environment.bundled("paddle").build()
    assert Environment.bundled("paddle").command[0] == "/opt/environment/bin/python"
    with pytest.raises(CrosstrainError, match="built from another lock"):
        Environment.bundled("tensorflow").build()


@pytest.mark.parametrize("name", ["tensorflow", "paddle"])
def test_the_size_that_is_announced_is_near_the_true_one(name):
    (environment := Environment.bundled(name)).build()
    assert environment.size == pytest.approx(size_of(environment.folder), rel=0.2)
