"""A real API server takes the jobs. It has no kubelet, so the tests run the pods in its place.

Snakemake has only the rights of the Role that ships.
"""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import requests
from harness.clusters import KEPT, PROFILES, free_port, models_of, running, study_command, wait_for
from harness.support import REPOSITORY, crosstrain, run, tiny_study, write_npz, write_study
from kubernetes import client, config, utils

from crosstrain.environments.images import Image, Pins
from crosstrain.environments.virtual import Environment
from crosstrain.files import cache_root

pytestmark = pytest.mark.cluster


@pytest.fixture
def cluster(tmp_path_factory):
    folder, tools = tmp_path_factory.mktemp("kubernetes"), KEPT / "tools" / "bin"
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key = free_port(), folder / "accounts.key"
    run(["openssl", "genrsa", "-out", key, "2048"], cwd=folder)
    (folder / "tokens.csv").write_text("test-token,tester,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "authorization-mode": "RBAC",
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    address = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    file = folder / "kubeconfig"
    settings = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    file.write_text(json.dumps(settings))

    def start(program, options):
        command = [tools / program, *(f"--{name}={value}" for name, value in options.items())]
        return running(command, folder / f"{program}.log")

    def is_ready():
        try:
            return requests.get(
                f"{address['server']}/api/v1/namespaces/default",
                headers={"Authorization": "Bearer test-token"},
                verify=address["certificate-authority"],
            ).ok
        except OSError:
            return False

    with start("etcd", etcd), start("kube-apiserver", server):
        wait_for(is_ready, f"the API server; the logs are in {folder}", seconds=300, pause=1)
        admin = config.new_client_from_config(str(file))
        utils.create_from_yaml(admin, str(PROFILES / "kubernetes" / "role.yaml"))
        core = client.CoreV1Api(admin)
        core.create_namespaced_service_account("default", {"metadata": {"name": "default"}})
        token = core.create_namespaced_service_account_token("crosstrain", "default", {"spec": {}})
        settings["users"][0]["user"]["token"] = token.status.token
        file.write_text(json.dumps(settings))
        yield Cluster(file, core, client.BatchV1Api(admin))


@dataclass
class Cluster:
    kubeconfig: Path
    core: client.CoreV1Api
    batch: client.BatchV1Api
    seen: set = field(default_factory=set)

    def new_pods(self):
        """Make each new Job's pod, as its controller would."""
        for job in self.batch.list_namespaced_job("default").items:
            if (name := job.metadata.name) not in self.seen:
                self.seen.add(name)
                pod = {
                    "metadata": {"name": name, "labels": {"job-name": name}},
                    "spec": job.spec.template.spec,
                }
                self.core.create_namespaced_pod("default", pod)
                yield name, job.spec.template.spec

    def end(self, name, code, reason="Error"):
        state = {"terminated": {"exitCode": code, "reason": reason if code else "Completed"}}
        own = {
            "name": "snakemake",
            "state": state,
            "ready": False,
            "restartCount": 0,
            "image": "",
            "imageID": "",
        }
        self.report(name, phase="Failed" if code else "Succeeded", containerStatuses=[own])

    def report(self, name, **status):
        self.core.patch_namespaced_pod_status(name, "default", {"status": status})


def command_for(folder, *options):
    volumes = {"work": folder, "cache": cache_root(), "source": REPOSITORY}
    return study_command(
        folder,
        *("--profile", PROFILES / "kubernetes", "--seconds-between-status-checks", "1", *options),
        *("--kubernetes-persistent-volumes", *(f"{n}:{path}" for n, path in volumes.items())),
    )


def on_the_host(folder, *environments):
    """Return the variables under which jobs are planned for images that nobody will pull."""
    variables = {"CROSSTRAIN_REGISTRY": "registry.invalid/lab"}
    tags = (
        f"registry.invalid/lab/crosstrain-{each.name}:{Image(each).key}" for each in environments
    )
    Pins(digests=dict.fromkeys(tags, "sha256:" + "ab" * 32)).write(folder / "images.json")
    return os.environ | variables


def start_on_the_host(pod):
    """The failures do not depend on the image, so the host's environment stands in for it."""
    (container,) = pod.containers
    python = (
        Environment.bundled("paddle").python if "-paddle@" in container.image else sys.executable
    )
    script = container.args[1].replace("/opt/environment/bin/python", str(python))
    return subprocess.Popen([*container.command, "-c", script])


def test_a_run_survives_a_pod_that_fails_and_one_that_is_evicted(tmp_path, cluster):
    straight, folder, output = tmp_path / "straight", tmp_path / "broken", tmp_path / "log"
    for each in (straight, folder):
        write_study(each, tiny_study(batch_size=4, checkpoint_every=200, execution={"threads": 1}))
        write_npz(each / "data.npz", train=8000)
    run(study_command(straight, "--cores", "1", "--until", "train"), cwd=REPOSITORY)
    variables = on_the_host(folder, *map(Environment.bundled, ("workflow", "paddle")))
    fates = [signal.SIGKILL, signal.SIGTERM]

    def newest():
        return max((file.name for file in folder.glob("results/**/step-*")), default="")

    def run_new_pods():
        for name, pod in cluster.new_pods():
            before, process = newest(), start_on_the_host(pod)
            if not (fates and "/train-" in pod.containers[0].args[1]):
                cluster.end(name, process.wait())
                continue
            wait_for(lambda before=before: newest() > before, "a checkpoint", pause=0.02)
            process.send_signal(fate := fates.pop(0))
            process.wait()
            if fate == signal.SIGKILL:
                cluster.end(name, 137, "OOMKilled")
            else:
                cluster.report(
                    name, phase="Failed", reason="Evicted", message="The node was low on memory."
                )
        return snakemake.poll() is not None

    variables["KUBECONFIG"] = str(cluster.kubeconfig)
    with running(command_for(folder, "--until", "train"), output, env=variables) as snakemake:
        wait_for(run_new_pods, "the study", seconds=600, pause=0.3)
    said = output.read_text()
    assert snakemake.returncode == 0, said
    assert "trying again (1 of 5): Kubernetes says: OOMKilled" in said
    assert "trying again (2 of 5): Kubernetes says: Evicted: The node was low on memory." in said
    assert len(re.findall(r"resuming from step [1-9]", said)) == 2
    assert models_of(folder) == models_of(straight) != {}
    assert not cluster.core.list_namespaced_pod("default").items
    assert not cluster.core.list_namespaced_secret("default").items
    assert len(list(folder.glob(".snakemake/**/kubernetes-logs/*.log"))) == 2


def test_a_job_that_the_api_server_refuses_is_not_sent_again(tmp_path, cluster):
    write_study(tmp_path, tiny_study())
    write_npz(tmp_path / "data.npz")
    variables = on_the_host(tmp_path, *map(Environment.bundled, ("workflow", "paddle")))
    variables["KUBECONFIG"] = str(cluster.kubeconfig)
    command = command_for(tmp_path, "--kubernetes-service-account-name", "Not_A_Name")
    said = run(command, cwd=REPOSITORY, env=variables, succeeds=False).stdout
    assert said.count('Invalid value: "Not_A_Name"') == 1, said
    assert "trying again" not in said


def test_each_job_is_accepted_with_its_image_and_resources(tmp_path, registry, cluster):
    # With a lock of its own, a job that is given a GPU still runs in an image that works here.
    own = {"name": "paddle", "backend": "paddle", "lock": str(REPOSITORY / "envs" / "paddle.txt")}
    study = tiny_study([own], execution={"threads": 1})
    asked = {"threads": 2, "resources": {"gpu": 1, "mem_mb": 3000, "machine_type": "big"}}
    study["experiments"]["big"] = {"extends": "base", "execution": asked}
    write_study(tmp_path, study)
    write_npz(tmp_path / "data.npz")

    images, sifs = {}, {}
    for name in ("paddle", "workflow"):
        how = {"cwd": tmp_path, "env": registry, "timeout": 3000}
        images[name] = crosstrain("images", "--push", name, **how).stdout.splitlines()[-1]
        sifs[images[name]] = crosstrain("images", "--sif", name, **how).stdout.splitlines()[-1]
        repository, digest = images[name].split("@")
        address, path = repository.split("/", 1)
        accepted = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        assert requests.get(f"http://{address}/v2/{path}/manifests/{digest}", headers=accepted).ok

    pods, output = {}, tmp_path / "snakemake.log"

    def run_new_pods():
        for name, pod in cluster.new_pods():
            pods[name], (container,) = pod, pod.containers
            mounts = [each.mount_path for each in container.volume_mounts if each.name != "workdir"]
            start = ["apptainer", "exec", "--containall", "--no-privs", "--pwd", "/"]
            start += ["--bind", ",".join(mounts), sifs[container.image]]
            run([*start, *container.command, *container.args], cwd=tmp_path, env=registry)
            cluster.end(name, 0)
        return snakemake.poll() is not None

    variables = registry | {"KUBECONFIG": str(cluster.kubeconfig)}
    with running(command_for(tmp_path), output, env=variables) as snakemake:
        wait_for(run_new_pods, "the study", seconds=1200, pause=0.5)
    assert snakemake.returncode == 0, output.read_text()[-6000:]

    def granted(log):
        (pod,) = (pod for pod in pods.values() if f"/logs/{log}" in pod.containers[0].args[1])
        return pod.containers[0].image, pod.containers[0].resources.limits, pod.node_selector

    disk = {"ephemeral-storage": "4G"}
    assert granted("big/paddle/seed0/train") == (
        images["paddle"],
        disk | {"cpu": "2", "memory": "3G", "nvidia.com/gpu": "1"},
        {"node.kubernetes.io/instance-type": "big"},
    )
    tolerations = [each for pod in pods.values() for each in pod.tolerations or ()]
    assert {(e.operator, e.value) for e in tolerations if "gpu" in e.key} == {("Exists", None)}
    small = disk | {"cpu": "1", "memory": "8G"}
    assert granted("base/paddle/seed0/train") == (images["paddle"], small, None)
    assert granted("report") == (images["workflow"], small | {"memory": "4G"}, None)
    record = json.loads((tmp_path / "results/tiny/runs/big/paddle/seed0/run.json").read_text())
    assert record["machine"]["image"] == images["paddle"].partition("@")[2]
    assert (tmp_path / "results/tiny/report.html").exists()
