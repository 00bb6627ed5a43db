import json

import pytest
from harness.clusters import FEW_ROUNDS, PROFILES, models_of, speed_bases, study_command
from harness.support import REPOSITORY, crosstrain, run, tiny_study, write_npz, write_study

from crosstrain.files import cache_root, sha256_of

pytestmark = pytest.mark.cluster


def in_containers(folder, variables, *options):
    command = study_command(folder, "--profile", PROFILES / "apptainer", "--cores", "2", *options)
    return run(command, cwd=REPOSITORY, env=variables, timeout=3000)


def sif_of(name, variables):
    done = crosstrain("images", "--sif", name, cwd=REPOSITORY, env=variables, timeout=3000)
    return cache_root() / done.stdout.splitlines()[-1]


def test_the_default_study_gives_the_plain_runs_bytes(tmp_path, containers, plain_models):
    in_containers(tmp_path, containers, *FEW_ROUNDS)
    assert speed_bases(tmp_path) == {"rounds"}
    assert models_of(tmp_path) == plain_models
    assert (tmp_path / "results/quickstart/report.html").exists()
    for backend in ("tensorflow", "paddle"):
        digest = f"sha256:{sha256_of(sif_of(backend, containers))}"
        records = list(tmp_path.glob(f"results/*/runs/*/{backend}/*/run.json"))
        assert [json.loads(r.read_text())["machine"]["image"] for r in records] == [digest] * 6
    assert (
        "Nothing to be done"
        in run(study_command(tmp_path, "-c1", *FEW_ROUNDS), cwd=REPOSITORY).stdout
    )


def test_outside_data_is_mounted_and_the_hosts_variables_are_not(tmp_path, containers, outside_tmp):
    data = outside_tmp / "my data, v2" / "data.npz"
    write_npz(data)
    folder = tmp_path / "a study"
    write_study(folder, tiny_study() | {"datasets": {"toy": {"npz": str(data)}}})
    in_containers(folder, containers | {"FLAGS_from_the_host": "1"})
    record = json.loads((folder / "results/tiny/runs/base/paddle/seed0/run.json").read_text())
    assert record["status"] == "ok"
    assert record["machine"]["image"].startswith("sha256:")
    assert "FLAGS_from_the_host" not in json.dumps(record)
    assert {p.name for p in folder.iterdir()} == {
        ".crosstrain",
        ".snakemake",
        "results",
        "study.yaml",
    }


def test_an_image_has_no_root_user_source_or_secret(tmp_path, containers):
    secret = "https://pypi.org/simple"
    variables = containers | {"UV_DEFAULT_INDEX": secret}
    tag = crosstrain("images", "paddle", cwd=tmp_path, env=variables).stdout.splitlines()[-1]
    described = run(
        ["buildah", "inspect", "--type=image", tag], cwd=tmp_path, env=containers
    ).stdout
    assert json.loads(described)["OCIv1"]["config"]["User"] == "1000:1000"
    assert "pypi.org" not in described
    listing = "find /run /opt /root -path '*crosstrain*' -o -path '/run/*' -type f -size +0"
    command = ["apptainer", "--silent", "exec", "--containall", sif_of("paddle", containers)]
    variables = containers | {"APPTAINER_NO_PRIVS": "1"}
    assert run([*command, "sh", "-c", listing], cwd=tmp_path, env=variables).stdout == ""


def test_with_a_registry_an_image_is_pulled_by_its_digest(tmp_path, registry):
    pushed = crosstrain("images", "--push", "paddle", cwd=tmp_path, env=registry, timeout=3000)
    reference = pushed.stdout.splitlines()[-1]
    assert "@sha256:" in reference
    elsewhere = registry | {"CROSSTRAIN_CACHE": str(tmp_path / "cache")}
    said = crosstrain("images", "--sif", "paddle", cwd=tmp_path, env=elsewhere, timeout=3000).stdout
    assert f"pulling {reference}" in said
    start = ["apptainer", "exec", "--cleanenv", "--no-privs", said.splitlines()[-1]]
    run([*start, "python", "-c", "import paddle"], cwd=tmp_path, env=registry)
