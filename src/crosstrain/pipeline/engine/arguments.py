"""Snakemake's command line, and the executor that it names."""

import io
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import Any

from crosstrain.errors import CrosstrainError


def parse_arguments(options: list[str]) -> Any:
    return _parse(options)[1]


def run_snakemake(options: list[str]) -> None:
    from snakemake.cli import args_to_api

    parser, arguments = _parse(options)
    sys.exit(0 if args_to_api(arguments, parser) else 1)


def _parse(options: list[str]) -> Any:
    """Snakemake would name its profiles, and answer a mistake with a hundred lines of usage."""
    from snakemake.cli import parse_args

    try:
        with redirect_stderr(said := io.StringIO()):
            return parse_args(options)
    except SystemExit as ended:
        if not ended.code:
            raise
        raise CrosstrainError(said.getvalue().rpartition("error: ")[2].strip()) from None
    except Exception as error:  # A profile may be wrong in many ways, with no common base class.
        raise CrosstrainError(str(error)) from None


def finds_profile(name: str) -> bool:
    from snakemake.cli import get_profile_dir

    return bool(get_profile_dir(name))


def running_arguments() -> Any:
    """Return the arguments, profiles included, of the Snakemake that is parsing the Snakefile."""
    from snakemake import __version__, cli

    # Snakemake tells neither a Snakefile nor a plugin the executor until the rules are fixed. Nor
    # can the command line be parsed again: after --directory, a profile's path no longer holds.
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(cli) and hasattr(frame.f_locals.get("args"), "executor"):
            return frame.f_locals["args"]
    raise CrosstrainError(
        f"cannot tell which executor Snakemake {__version__} will use. Start the workflow with "
        "`crosstrain run` or the `snakemake` command that was installed with crosstrain."
    )


def use_pod_executor() -> list[Path]:
    """Have crosstrain's plugin run the pods, and return the paths of the volumes they mount."""
    from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

    plugins, arguments = ExecutorPluginRegistry(), running_arguments()
    if not plugins.is_installed("kubernetes"):
        raise CrosstrainError("to run on Kubernetes, install crosstrain's `kubernetes` extra")
    # Profiles say `executor: kubernetes`, and only a plugin of that name is given the
    # `kubernetes-*` keys. Snakemake finds one plugin a name, so ours is registered over it.
    ours = import_module("snakemake_executor_plugin_crosstrain_kubernetes")
    plugins.register_plugin("snakemake_executor_plugin_kubernetes", ours)
    settings = plugins.get_plugin(arguments.executor).get_settings(arguments)
    return [volume.path for volume in settings.persistent_volumes]


def standardised(resources: Mapping[str, int | str]) -> dict[str, int | str | None]:
    """Give resources in the names and units that Snakemake keeps them in."""
    from snakemake.resources import Resources

    return {name: each.value for name, each in Resources.from_mapping(resources).items()}
