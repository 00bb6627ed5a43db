"""`crosstrain init`: start a study in a folder of the user's own."""

import argparse
import re
import shlex
from pathlib import Path

from crosstrain.bundle import ROOT
from crosstrain.cli.commands import Commands, add_command
from crosstrain.errors import CrosstrainError

STUDY, SCHEMA = "study.yaml", "study.schema.json"


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "init",
        run,
        summary="write a study that runs as it stands, with its editor schema and a dvc.yaml",
        example="crosstrain init my-study --from lenet",
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="DIR")
    workloads = sorted(path.stem for path in (ROOT / "config" / "studies").glob("*.yaml"))
    parser.add_argument("--from", dest="workload", choices=workloads, help="a reference workload")


def run(arguments: argparse.Namespace) -> None:
    folder, workload = arguments.folder, arguments.workload
    template = ROOT / "config" / (f"studies/{workload}.yaml" if workload else "config.yaml")
    study = re.sub(r"(?m)^# yaml-language-server:.*\n", "", _read(template))
    study = re.sub(r"(?m)^# Run: .*", f"# Run: crosstrain run {STUDY}", study)
    pipeline = _read(ROOT / "dvc.yaml").replace("config/config.yaml", STUDY)
    files = {
        STUDY: f"# yaml-language-server: $schema={SCHEMA}\n{study}",
        SCHEMA: _read(ROOT / "workflow" / "schemas" / SCHEMA),
        "dvc.yaml": pipeline.replace("scripts/study", f"crosstrain run {STUDY}"),
    }
    if taken := [str(folder / name) for name in (STUDY, "dvc.yaml") if (folder / name).exists()]:
        raise CrosstrainError(f"{' and '.join(taken)}: already there; choose another folder")
    if not (folder / ".gitignore").exists():
        files[".gitignore"] = "/results/\n/dvc_plots/\n.snakemake/\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    print(f"Wrote {', '.join(files)}. Next:\n  {enter}crosstrain run {STUDY}")


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
