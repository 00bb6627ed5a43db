"""A real API server takes the jobs. There is no kubelet, so the test runs each under Apptainer."""

import json

import pytest
import requests
from harness.clusters import KEPT, PROFILES, free_port, running, study_command, wait_for
from harness.support import REPOSITORY, crosstrain, run, tiny_study, write_npz, write_study
from kubernetes import client, config

from crosstrain.files import cache_root

pytestmark = pytest.mark.cluster


@pytest.fixture
def kubeconfig(tmp_path_factory):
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
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    file = folder / "kubeconfig"
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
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
                f"{cluster['server']}/api/v1/namespaces/default",
                headers={"Authorization": "Bearer test-token"},
                verify=cluster["certificate-authority"],
            ).ok
        except OSError:
            return False

    with start("etcd", etcd), start("kube-apiserver", server):
        wait_for(is_ready, f"the API server; the logs are in {folder}", seconds=300, pause=1)
        yield file


def test_each_job_is_accepted_with_its_image_and_resources(tmp_path, registry, kubeconfig):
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

    volumes = {"work": tmp_path, "cache": cache_root(), "source": REPOSITORY}
    command = study_command(
        tmp_path,
        *("--profile", PROFILES / "kubernetes", "--seconds-between-status-checks", "1"),
        *("--kubernetes-persistent-volumes", *(f"{n}:{path}" for n, path in volumes.items())),
    )
    api = client.BatchV1Api(config.new_client_from_config(str(kubeconfig)))
    pods, output = {}, tmp_path / "snakemake.log"

    def run_new_jobs():
        for job in api.list_namespaced_job("default").items:
            if job.metadata.name not in pods:
                pods[job.metadata.name] = pod = job.spec.template.spec
                (container,) = pod.containers
                mounts = [m.mount_path for m in container.volume_mounts if m.name in volumes]
                start = ["apptainer", "exec", "--containall", "--no-privs", "--pwd", "/"]
                start += ["--bind", ",".join(mounts), sifs[container.image]]
                run([*start, *container.command, *container.args], cwd=tmp_path, env=registry)
                done = {"status": {"succeeded": 1}}
                api.patch_namespaced_job_status(job.metadata.name, "default", done)
        return snakemake.poll() is not None

    with running(command, output, env=registry | {"KUBECONFIG": str(kubeconfig)}) as snakemake:
        wait_for(run_new_jobs, "the study", seconds=1200, pause=0.5)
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
    small = disk | {"cpu": "1", "memory": "8G"}
    assert granted("base/paddle/seed0/train") == (images["paddle"], small, None)
    assert granted("report") == (images["workflow"], small | {"memory": "4G"}, None)
    record = json.loads((tmp_path / "results/tiny/runs/big/paddle/seed0/run.json").read_text())
    assert record["machine"]["image"] == images["paddle"].partition("@")[2]
    assert (tmp_path / "results/tiny/report.html").exists()
