"""Apptainer: making its files, and what a container sees of the host."""

import csv
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from crosstrain.environments.builders import PROXY_VARIABLES, run_tool
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root
from crosstrain.machine.gpus import GRANT_VARIABLES
from crosstrain.workspace import INVOCATION_VARIABLE

_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
# All that a job takes from the host's environment: its devices, and its way to the network.
_PASSED = (
    *_CERTIFICATES,
    *GRANT_VARIABLES,
    *("OPENBLAS_CORETYPE", "TMPDIR", "NO_COLOR", INVOCATION_VARIABLE),
    *PROXY_VARIABLES,
    "CROSSTRAIN_PEER_NETWORKS",
    *("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"),
)
_OPTIONS = ("CLEANENV", "NO_EVAL", "NO_PRIVS", "NV", "MOUNT")


def available_program() -> str | None:
    return next(filter(shutil.which, ("apptainer", "singularity")), None)


def find_program() -> str:
    if program := available_program():
        return program
    raise CrosstrainError(
        "containers need `apptainer` on PATH. Install it, or load its module; without "
        "--profile apptainer, the study runs with no container."
    )


def convert(source: str, sif: Path, scratch: Path, log: Path | None) -> None:
    program = find_program()
    prefix = program.upper()
    of_jobs = {f"{prefix}_{option}" for option in _OPTIONS}
    variables = {name: value for name, value in os.environ.items() if name not in of_jobs}
    variables.setdefault(f"{prefix}_TMPDIR", str(scratch))
    command = [program, "build", "--disable-cache"]
    if "--mksquashfs-args" in subprocess.getoutput(f"{program} build --help"):
        command += ["--mksquashfs-args", "-comp zstd -Xcompression-level 1"]
    run_tool([*command, str(sif), source], log, variables)


def entering(sif: Path) -> list[str]:
    """Return the prefix that runs a command in the image, as Snakemake runs a job there."""
    program = shutil.which(find_program())
    return [str(program), "exec", "--home", str(Path.cwd()), str(sif)]


def configure(read: Iterable[Path], written: Iterable[Path], *, with_gpu: bool) -> None:
    """Set Apptainer's own variables for every container that this process starts.

    They leave --apptainer-args to the user, and keep a token off any command line.
    """
    prefix = find_program().upper()
    certificates = [Path(os.environ[name]) for name in _CERTIFICATES if os.environ.get(name)]
    cache_root().mkdir(parents=True, exist_ok=True)
    written = [*written, cache_root(), Path(tempfile.gettempdir())]
    earlier = csv.reader(os.environ.get(f"{prefix}_MOUNT", "").splitlines())
    settings = {
        f"{prefix}_CLEANENV": "1",
        f"{prefix}_NO_EVAL": "1",
        f"{prefix}_NO_PRIVS": "1" if os.geteuid() == 0 else None,
        f"{prefix}_NV": "1" if with_gpu else None,
        f"{prefix}_MOUNT": _as_table([*earlier, *mounts([*read, *certificates], written)]),
    } | {f"{prefix}ENV_{name}": os.environ.get(name) for name in _PASSED}
    for name, value in settings.items():
        # Unset as well, since a cluster job inherits what the submitting host chose.
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def mounts(read: Iterable[Path], written: Iterable[Path]) -> list[list[str]]:
    """Mount each path in place, under the name it was given and the one its links lead to."""
    # Apptainer mounts these by itself.
    given = [Path.cwd(), Path("/tmp"), Path("/var/tmp")]
    writable, readable = _places(written), _places(read)
    chosen: list[Path] = []
    found = []
    for place in sorted(writable | readable):
        # A folder around a writable one must not make that one read-only.
        writes = any(other.is_relative_to(place) for other in (*writable, *given))
        if not any(place.is_relative_to(outer) for outer in (*given, *chosen)):
            chosen.append(place)
            fields = ["type=bind", f"source={place.resolve()}", f"destination={place}"]
            found.append(fields + ([] if writes else ["ro"]))
    return found


def _as_table(rows: list[list[str]]) -> str:
    """Apptainer reads its mounts as CSV, and refuses rows of unequal length."""
    width = max(map(len, rows), default=0)
    padded = ((*row, *["type=bind"] * (width - len(row))) for row in rows if row)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(dict.fromkeys(padded))
    return text.getvalue().rstrip("\n")


def _places(paths: Iterable[Path]) -> set[Path]:
    names = (name for path in paths for name in (os.path.normpath(path.absolute()), path.resolve()))
    return {place for place in map(Path, names) if place.exists() and place.parent != place}
