"""Stop where another Snakefile hands the workflow a study, which it would not read."""

import re
from pathlib import Path
from typing import Any

from crosstrain.errors import CrosstrainError

_WAY_OUT = (
    "Run it with `crosstrain run study.yaml`, which a rule of yours can call, or with "
    "`snakemake --snakefile CHECKOUT/Snakefile --configfile study.yaml`."
)


def refuse_embedding(workflow: Any) -> None:
    """Only the command line names the study, so anything else would run the bundled one."""
    if workflow.modifier.parent_modifier is not None:
        raise CrosstrainError(
            "crosstrain's workflow cannot be used as a Snakemake `module`, since it does not take "
            f"its study from `config`. {_WAY_OUT}"
        )
    *outer, own = (Path(each.get_path_or_uri(secret_free=True)) for each in workflow.included_stack)
    given = workflow.config_settings.overwrite_config
    # A `configfile:` below the `include:` has not been read yet.
    if workflow.config != given or any(map(_has_configfile, filter(Path.is_file, outer))):
        raise CrosstrainError(
            f"{[*outer, own][0]}: crosstrain's workflow does not take its study from the "
            f"`configfile:` or `config` of a Snakefile that includes it. {_WAY_OUT}"
        )
    root = (own.absolute().parents[1] / "Snakefile").resolve()
    is_named = workflow.overwrite_configfiles or "study" in given
    if not is_named and any(each.resolve() != root for each in outer):
        raise CrosstrainError(
            f"{outer[0]}: includes crosstrain's workflow, but --configfile names no study. "
            + _WAY_OUT
        )


def _has_configfile(snakefile: Path) -> bool:
    return bool(re.search(rb"(?m)^\s*configfile\s*:", snakefile.read_bytes()))
