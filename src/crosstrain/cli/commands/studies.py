"""The commands for before and after a study runs: `init`, `inspect`, `report` and `compare`."""

import argparse
import re
import shlex
from contextlib import suppress
from pathlib import Path

from crosstrain.bundle import ROOT
from crosstrain.cli.commands import command, one_of, option
from crosstrain.errors import CrosstrainError

STUDY, SCHEMA = "study.yaml", "study.schema.json"
_WORKLOADS = sorted(path.stem for path in (ROOT / "config" / "studies").glob("*.yaml"))


def _percentage(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) < 100:
            return value
    raise argparse.ArgumentTypeError(f'expected a number from 0 to below 100, not "{text}"')


@command(
    "write a study that runs as it stands, with its editor schema and a dvc.yaml",
    "crosstrain init my-study --data photos",
    option("folder", nargs="?", type=Path, default=Path(), metavar="DIR"),
    one_of(
        option("--from", dest="workload", choices=_WORKLOADS, help="a reference workload"),
        option(
            "--data",
            type=Path,
            metavar="PATH",
            help="a folder, archive, table, .npz or text file, for which to write the study",
        ),
    ),
)
def init(arguments: argparse.Namespace) -> None:
    from crosstrain.cli.starter import starter_study, with_validation
    from crosstrain.data.survey import survey

    folder, workload = arguments.folder, arguments.workload
    template = ROOT / "config" / (f"studies/{workload}.yaml" if workload else "config.yaml")
    study = re.sub(r"(?m)^# yaml-language-server:.*\n", "", with_validation(_read(template)))
    study = re.sub(r"(?m)^# Run: .*", f"# Run: crosstrain run {STUDY}", study)
    pipeline = _read(ROOT / "dvc.yaml").replace("config/config.yaml", STUDY)
    code = template.with_suffix(".py")
    if arguments.data:
        study = starter_study(found := survey(arguments.data), folder)
        code = ROOT / "config" / "studies" / "gpt.py" if found.kind == "running text" else code
    study = study.replace(f"config/studies/{code.name}", code.name)
    own = {code.name: _read(code)} if code.exists() else {}
    files = {
        **own,
        STUDY: f"# yaml-language-server: $schema={SCHEMA}\n{study}",
        SCHEMA: _read(ROOT / "workflow" / "schemas" / SCHEMA),
        "dvc.yaml": pipeline.replace("scripts/study", f"crosstrain run {STUDY}"),
    }
    protected = (folder / name for name in (STUDY, "dvc.yaml", *own))
    if taken := [str(path) for path in protected if path.exists()]:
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


@command(
    "show a study's classes, samples and layers, without training",
    "crosstrain inspect study.yaml",
    option("study", type=Path, metavar="STUDY", help="the study file"),
)
def inspect(arguments: argparse.Namespace) -> None:
    from crosstrain.pipeline.inspection import inspect_study

    inspect_study(arguments.study)


@command(
    "make a study's page, tables and figures again, from its results alone",
    "crosstrain report results/mnist --name torch=PyTorch",
    option("folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="a results folder"),
    option(
        "--name",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="a display name for a framework or an experiment, beside the study's own",
    ),
)
def report(arguments: argparse.Namespace) -> None:
    from crosstrain.report.aggregate import write_report
    from crosstrain.report.runs import find_results
    from crosstrain.report.terminal import print_summary

    results, names = find_results(arguments.folder), {}
    for given in arguments.name:
        # A swept experiment's name has equals signs of its own.
        old, _, new = given.rpartition("=")
        if not (old and new):
            raise CrosstrainError(f"--name {given}: expected OLD=NEW, such as torch=PyTorch")
        names[old] = new
    write_report(results, names)
    print_summary(results)


@command(
    "set results from several machines, commits or versions side by side",
    "crosstrain compare main/results/mnist results/mnist --fail-on-regression 5",
    option("baseline", type=Path, metavar="A", help="the baseline's results folder"),
    option("others", type=Path, nargs="+", metavar="B", help="one to compare with it"),
    option(
        "-o",
        "--output",
        type=Path,
        default=Path("comparison.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    ),
    option(
        "--fail-on-regression",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 when speed or accuracy fell by more than this and by more than the "
        "noise, and with 2 when that cannot be judged",
    ),
    description="Compare each results folder with the first, and write one page about them.",
    allow_abbrev=True,
)
def compare(arguments: argparse.Namespace) -> int:
    from crosstrain.report.compare import compare as compare_results

    folders = [arguments.baseline, *arguments.others]
    return compare_results(folders, arguments.output, arguments.fail_on_regression)
