"""`.crosstrain/` in the working directory: the pipeline's own notes, none of them a result."""

from pathlib import Path

WORKSPACE = Path(".crosstrain")
JOBS = WORKSPACE / "jobs"
STUDIES = WORKSPACE / "studies"
LOCKS = WORKSPACE / "locks"
INVOCATION_LOCK = LOCKS / "invocation"
OPTIONS = WORKSPACE / "options"
RENDEZVOUS = WORKSPACE / "rendezvous"
FAILURES = WORKSPACE / "failures"
FEEDS = WORKSPACE / "feeds"
DATA_DIGESTS = WORKSPACE / "data-digests.json"
DATA_READS = WORKSPACE / "data-reads"
PACKAGES = WORKSPACE / "packages"
REREADINGS = WORKSPACE / "rereadings"
CODE_DIGESTS = WORKSPACE / "code-digests.json"
INVOCATION_VARIABLE = "CROSSTRAIN_INVOCATION"
"""Names the scratch folder by which a local job knows that its invocation is alive."""


def create_workspace() -> None:
    WORKSPACE.mkdir(exist_ok=True)
    if not (WORKSPACE / ".gitignore").exists():
        (WORKSPACE / ".gitignore").write_text("*\n")
