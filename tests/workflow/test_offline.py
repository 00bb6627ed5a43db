import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness.own_study import write_own_study, write_scans
from harness.support import TOOLS, crosstrain, run, tiny_study, trained, write_npz, write_study

from crosstrain.files import sha256_of

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def skip_without_namespaces():
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("needs a network namespace, which `unshare` cannot make here")


@pytest.mark.slow
def test_after_a_fetch_into_an_empty_cache_a_study_runs_with_no_network(tmp_path):
    skip_without_namespaces()
    write_npz(file := tmp_path / "served/data.npz")
    handler = partial(SimpleHTTPRequestHandler, directory=file.parent)
    variables = os.environ | {"CROSSTRAIN_CACHE": str(tmp_path / "cache")}
    offline = [*NO_NETWORK, TOOLS / "crosstrain", "run", "study.yaml", "--until", "train"]
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = {
            "url": f"http://127.0.0.1:{server.server_port}/data.npz",
            "sha256": sha256_of(file),
        }
        study = tiny_study() | {"tracking": {"tensorboard": True}}
        study["datasets"]["toy"] |= address
        write_study(tmp_path, study)
        said = crosstrain("fetch", "study.yaml", cwd=tmp_path, env=variables).stdout
        server.shutdown()
    assert "Installing tracking and paddle, once: about 1.1 GB" in said
    # Without uv's own cache too, which would otherwise stand in for the network.
    variables["UV_CACHE_DIR"] = str(tmp_path / "empty")
    assert trained(run(offline, cwd=tmp_path, env=variables).stdout) == {"base/paddle/seed0"}
    assert list(tmp_path.glob("results/**/events.out.tfevents*"))


@pytest.mark.slow
def test_after_a_fetch_a_study_with_its_own_code_and_packages_needs_no_network(tmp_path):
    skip_without_namespaces()
    write_scans(tmp_path / "scans")
    write_own_study(tmp_path)
    variables = os.environ | {"CROSSTRAIN_CACHE": str(tmp_path / "cache")}
    crosstrain("fetch", "study.yaml", cwd=tmp_path, env=variables)
    shutil.rmtree(tmp_path / ".crosstrain")
    variables["UV_CACHE_DIR"] = str(tmp_path / "empty")

    def offline(*arguments):
        command = [*NO_NETWORK, TOOLS / "crosstrain", *arguments]
        return run(command, cwd=tmp_path, env=variables).stdout

    assert offline("run", "study.yaml", "--rulegraph").count("digraph") == 1
    assert "Dataset toy" in offline("inspect", "study.yaml")
    said = offline("run", "study.yaml")
    assert trained(said) == {"base/paddle/seed0"}
    assert "preparing" not in said
    offline("clean", "--cache", "--checkpoints")
    assert "Nothing to be done" in offline("run", "study.yaml")
