"""`crosstrain run` starts Snakemake on the bundled workflow, and `fetch` gets ready for that."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from crosstrain.bundle import ROOT
from crosstrain.cli.commands import command, option
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.pipeline.engine.arguments import finds_profile, parse_arguments, run_snakemake

_STUDY_OPTIONS = (
    option("study", type=Path),
    option(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key, such as seeds=[0] or experiments.base.optimizer.lr=1e-4; an "
        "experiment's key on its own, such as epochs, changes every experiment",
    ),
)


@command(
    "download all that a study needs, so that it then runs with no network",
    "crosstrain fetch study.yaml",
    *_STUDY_OPTIONS,
    option("--containers", action="store_true", help="for runs under Apptainer"),
    option("--gpu", action="store_true", help="for GPUs that this machine lacks"),
)
def fetch(arguments: argparse.Namespace) -> None:
    from crosstrain.pipeline import fetching
    from crosstrain.pipeline.options import parse_changes
    from crosstrain.study.loading import load_study

    changes = parse_changes(dict(map(_split_change, arguments.set)))
    fetching.fetch(load_study(arguments.study, changes), arguments.containers, arguments.gpu)
    print(f"{arguments.study} now runs with no network.")


@command(
    "run a study; options after the study that are not listed here go to Snakemake",
    "crosstrain run study.yaml --cores 4 --set epochs=1\n"
    "crosstrain run study.yaml --dry-run\n"
    "crosstrain run study.yaml --profile slurm",
    *_STUDY_OPTIONS,
    option("--fresh", action="store_true", help="train and measure every run again"),
    option("--profile", help="apptainer, slurm, kubernetes, or a profile of your own"),
    option("--cores", "-c", help="default: all"),
    option("--config", "-C", nargs="+", default=[], help=argparse.SUPPRESS),
    option("--verbose", action="store_true", help="show all of Snakemake's output"),
    lambda parser: parser.set_defaults(passed_on=[]),
)
def run(arguments: argparse.Namespace) -> None:
    options = list(arguments.passed_on)
    options += ["--profile", _find_profile(arguments.profile)] if arguments.profile else []
    options += ["--cores", arguments.cores] if arguments.cores else []
    options += ["--verbose"] if arguments.verbose else []
    config = [*arguments.config, *(["fresh=true"] if arguments.fresh else [])]
    run_study(arguments.study, dict(map(_split_change, arguments.set)), options, config)


def run_study(study: Path, changes: dict[str, str], options: list[str], config: list[str]) -> None:
    """`options` and `config` are Snakemake's, which ends this process."""
    from crosstrain.pipeline.invocation import preview_alone
    from crosstrain.pipeline.options import Options, parse_changes, save_options
    from crosstrain.study.loading import load_study

    load_study(study, parse_changes(changes))
    options = [*options, "--snakefile", str(ROOT / "Snakefile")]
    if not any(each.startswith("--workflow-profile") for each in options):
        options += ["--workflow-profile", str(ROOT / "profiles" / "default")]
    parsed = _parse(options)
    folder = Path(parsed.directory or ".")
    if folder.exists() and not os.access(folder, os.W_OK):
        if not parsed.dryrun:
            raise CrosstrainError(f"{folder.absolute()}: this folder cannot be written to")
        preview_alone(Options(study.absolute(), changes, "fresh=true" in config), folder)
        return
    if parsed.executor in (None, "local") and parsed.cores is None and parsed.jobs is None:
        options = ["--cores", "all", *options]
    # Not --configfile: Snakemake would parse the study itself, as another version of YAML.
    saved = save_options(study, changes, folder)
    run_snakemake([*options, "--config", f"study={saved}", *config])


def _parse(options: list[str]) -> Any:
    try:
        return parse_arguments(options)
    except CrosstrainError as error:
        if not (unknown := re.match(r"unrecognized arguments: (--?([^\s=]+))", str(error))):
            raise
        typed = re.search(rf"{re.escape(unknown[1])}[= ]([^-\s]\S*)", " ".join(options))
        change = f"{unknown[2].replace('-', '_')}={typed[1] if typed else 'VALUE'}"
        raise CrosstrainError(
            f"{unknown[1]} is no option of crosstrain or of Snakemake. To change a key of the "
            f"study, use --set, as in: --set {change}"
        ) from None


def _split_change(change: str) -> tuple[str, str]:
    key, equals, value = change.partition("=")
    if not (key and equals):
        raise CrosstrainError(f"--set {change}: expected KEY=VALUE, such as epochs=1")
    return key, value


def _find_profile(name: str) -> str:
    bundled = {path.name: str(path) for path in (ROOT / "profiles").iterdir() if path.is_dir()}
    if finds_profile(name):
        return name
    if name.removeprefix("profiles/") not in bundled:
        raise CrosstrainError(f'--profile: no profile "{name}"; {suggest(name, bundled)}')
    return bundled[name.removeprefix("profiles/")]
