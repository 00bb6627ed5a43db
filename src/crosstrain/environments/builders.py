"""Docker, Podman and Buildah, as far as they differ."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from crosstrain.environments.mirror import uv_settings
from crosstrain.errors import CrosstrainError
from crosstrain.scratch import scratch_folder

_PROGRAMS = ("docker", "podman", "buildah")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_CERTIFICATES = "/run/secrets/certificates"


@dataclass(frozen=True)
class ImageBuilder:
    program: str

    def build(
        self, recipe: Path, context: Path, tag: str, arguments: Mapping[str, str], log: Path | None
    ) -> None:
        command = [self.program, "build", "--file", str(recipe), "--tag", tag]
        if self.program == "buildah":
            command.append("--layers")
        for name, value in arguments.items():
            command += ["--build-arg", f"{name}={value}"]
        with scratch_folder() as private:
            run_tool([*command, *_secrets(private), str(context)], log)

    def export(self, tag: str, scratch: Path, log: Path | None) -> str:
        """Write the image out, uncompressed, and return its address for Apptainer."""
        out = scratch / "image"
        uncompressed = ["--compression-format=gzip", "--compression-level=0"]
        command = {
            "docker": ["save", "--output", str(out), tag],
            "podman": ["save", "--format=oci-dir", "--uncompressed", "--output", str(out), tag],
            "buildah": ["push", *uncompressed, tag, f"oci:{out}"],
        }[self.program]
        run_tool([self.program, *command], log)
        return f"{'docker-archive' if self.program == 'docker' else 'oci'}:{out}"

    def push(self, tag: str, log: Path | None) -> str:
        """Return the digest that the registry gave the image."""
        if self.program != "docker":
            with tempfile.NamedTemporaryFile() as file:
                run_tool([self.program, "push", "--digestfile", file.name, tag], log)
                return Path(file.name).read_text().strip()
        run_tool(["docker", "push", tag], log)
        ask = ["docker", "image", "inspect", "--format={{json .RepoDigests}}", tag]
        named = json.loads(subprocess.run(ask, capture_output=True, check=True).stdout)
        repository = tag.rpartition(":")[0]
        # Docker drops its own registry from names.
        return next(d for r, _, d in (n.partition("@") for n in named) if repository.endswith(r))


def available_builder() -> ImageBuilder | None:
    for program in filter(shutil.which, _PROGRAMS):
        # Docker's client is often there without an engine, or without the right to use it.
        # The Dockerfile's mounts also need BuildKit, which comes as its buildx plugin.
        asks = [["info"], ["buildx", "version"]] if program == "docker" else [["info"]]
        if not any(subprocess.run([program, *ask], capture_output=True).returncode for ask in asks):
            return ImageBuilder(program)
    return None


def find_builder() -> ImageBuilder:
    if builder := available_builder():
        return builder
    raise CrosstrainError(
        "building an image needs Docker, Podman or Buildah, and none works here (Docker needs its "
        "buildx plugin). Install one, or run `crosstrain images --push` elsewhere and set "
        "CROSSTRAIN_REGISTRY."
    )


def run_tool(command: Sequence[str], log: Path | None, env: dict[str, str] | None = None) -> None:
    """Run a tool, with its output in the log, or else on the terminal."""
    if log is None:
        status, end = subprocess.run(command, env=env, stdout=2, check=False).returncode, ""
    else:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a+", encoding="utf-8", errors="replace") as file:
            status = subprocess.run(command, env=env, stdout=file, stderr=file).returncode
            file.seek(0)
            end = f". The end of {log}:\n" + "".join(f"  | {line}" for line in deque(file, 15))
    if status:
        raise CrosstrainError(f"`{Path(command[0]).name} {command[1]}` failed{end.rstrip()}")


def _secrets(private: Path) -> list[str]:
    """Pass on the settings of the package index, as mounts that leave nothing in a layer."""
    options, settings, given = [], {}, os.environ | uv_settings()
    index = given.get("UV_DEFAULT_INDEX") or given.get("UV_INDEX_URL", "")
    if urlsplit(index).scheme in ("http", "https"):
        settings = dict.fromkeys(("UV_DEFAULT_INDEX", "PIP_INDEX_URL"), index)
    settings |= {name: given[name] for name in PROXY_VARIABLES if name in given}
    if hosts := given.get("UV_INSECURE_HOST"):
        settings |= dict.fromkeys(("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"), hosts)
    if (bundle := given.get("SSL_CERT_FILE")) and Path(bundle).is_file():
        options += ["--secret", f"id=certificates,src={bundle}"]
        settings |= dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT"), _CERTIFICATES)
    file = private / "index"
    file.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in settings.items()))
    return [*options, "--secret", f"id=index,src={file}"]
