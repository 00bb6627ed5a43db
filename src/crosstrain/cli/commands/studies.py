"""The commands for before and after a study runs: `init`, `inspect`, `report` and `compare`."""

import argparse
import re
import shlex
from pathlib import Path

from crosstrain.bundle import ROOT
from crosstrain.cli.commands import Commands, add_command
from crosstrain.errors import CrosstrainError

STUDY, SCHEMA = "study.yaml", "study.schema.json"


def add_init(commands: Commands) -> None:
    parser = add_command(
        commands,
        "init",
        _init,
        summary="write a study that runs as it stands, with its editor schema and a dvc.yaml",
        example="crosstrain init my-study --data photos",
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="DIR")
    workloads = sorted(path.stem for path in (ROOT / "config" / "studies").glob("*.yaml"))
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--from", dest="workload", choices=workloads, help="a reference workload")
    start.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder, archive, table, .npz or text file, for which to write the study",
    )


def _init(arguments: argparse.Namespace) -> None:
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
    if taken := [
        str(folder / name) for name in (STUDY, "dvc.yaml", *own) if (folder / name).exists()
    ]:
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


def add_inspect(commands: Commands) -> None:
    parser = add_command(
        commands,
        "inspect",
        _inspect,
        summary="show a study's classes, samples and layers, without training",
        example="crosstrain inspect study.yaml",
    )
    parser.add_argument("study", type=Path, metavar="STUDY", help="the study file")


def _inspect(arguments: argparse.Namespace) -> None:
    from crosstrain.pipeline.inspection import inspect_study

    inspect_study(arguments.study)


def add_report(commands: Commands) -> None:
    parser = add_command(
        commands,
        "report",
        _report,
        summary="make a study's page, tables and figures again, from its results alone",
        example="crosstrain report results/mnist --name torch=PyTorch",
    )
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="a results folder"
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="a display name for a framework or an experiment, beside the study's own",
    )


def _report(arguments: argparse.Namespace) -> None:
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


def add_compare(commands: Commands) -> None:
    parser = commands.add_parser(
        "compare",
        help="set results from several machines, commits or versions side by side",
        description="Compare each results folder with the first, and write one page about them.",
        epilog="example:\n  crosstrain compare main/results/mnist results/mnist "
        "--fail-on-regression 5",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("baseline", type=Path, metavar="A", help="the baseline's results folder")
    parser.add_argument("others", type=Path, nargs="+", metavar="B", help="one to compare with it")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("comparison.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    parser.add_argument(
        "--fail-on-regression",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 when speed or accuracy fell by more than this and by more than the "
        "noise, and with 2 when that cannot be judged",
    )
    parser.set_defaults(run=_compare)


def _percentage(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < 100:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'expected a number from 0 to below 100, not "{text}"')


def _compare(arguments: argparse.Namespace) -> int:
    from crosstrain.report.compare import compare

    folders = [arguments.baseline, *arguments.others]
    return compare(folders, arguments.output, arguments.fail_on_regression)
