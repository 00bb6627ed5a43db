"""`crosstrain run`: Snakemake on the bundled workflow, from any folder."""

import argparse
from pathlib import Path

from crosstrain.bundle import ROOT
from crosstrain.cli.commands import Commands, add_command
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.pipeline.snakemake import finds_profile, parse_arguments, run_snakemake


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        run,
        summary="run a study; options after the study that are not listed here go to Snakemake",
        example="crosstrain run study.yaml --cores 4 --set epochs=1\n"
        "crosstrain run study.yaml --dry-run\n"
        "crosstrain run study.yaml --profile slurm",
    )
    parser.add_argument("study", type=Path)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key, such as seeds=[0] or experiments.base.optimizer.lr=1e-4; an "
        "experiment's key on its own, such as epochs, changes every experiment",
    )
    parser.add_argument("--fresh", action="store_true", help="train and measure every run again")
    parser.add_argument("--profile", help="apptainer, slurm, kubernetes, or a profile of your own")
    parser.add_argument("--cores", "-c", help="default: all")
    parser.add_argument("--config", "-C", nargs="+", default=[], help=argparse.SUPPRESS)
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace) -> None:
    options = list(arguments.passed_on)
    options += ["--profile", _find_profile(arguments.profile)] if arguments.profile else []
    options += ["--cores", arguments.cores] if arguments.cores else []
    config = [*arguments.config, *(["fresh=true"] if arguments.fresh else [])]
    run_study(arguments.study, dict(map(_split_change, arguments.set)), options, config)


def run_study(study: Path, changes: dict[str, str], options: list[str], config: list[str]) -> None:
    """`options` and `config` are Snakemake's, which ends this process."""
    from crosstrain.pipeline.invocation import parse_changes, save_options
    from crosstrain.study.loading import load_study

    load_study(study, parse_changes(changes))
    options = [*options, "--snakefile", str(ROOT / "Snakefile")]
    if not any(option.startswith("--workflow-profile") for option in options):
        options += ["--workflow-profile", str(ROOT / "profiles" / "default")]
    parsed = parse_arguments(options)
    if parsed.executor in (None, "local") and parsed.cores is None and parsed.jobs is None:
        options = ["--cores", "all", *options]
    # Not --configfile: Snakemake would parse the study itself, as another version of YAML.
    saved = save_options(study, changes, Path(parsed.directory or "."))
    run_snakemake([*options, "--config", f"study={saved}", *config])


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
