"""Add a study's `packages` to a lock. They are resolved once, and its results keep the pins."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from crosstrain import events, workspace
from crosstrain.environments.requirements import Requirements, lock_lines, package_of
from crosstrain.environments.virtual import Environment, run_uv
from crosstrain.errors import CrosstrainError
from crosstrain.files import key_of, write_atomically
from crosstrain.results.layout import Results
from crosstrain.scratch import scratch_folder

_CLAUSE = r"(===?|[~!<>]=|[<>])\s*[\w.*+!-]+\s*"
_REQUIREMENT = re.compile(
    rf"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?\s*(\[[\w.,\s-]+\])?\s*({_CLAUSE}(,\s*{_CLAUSE})*)?(;[^\n#]+)?",
    re.ASCII,
)
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".txt", ".py")
_COMPILE = "--quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate"
_HEADER = "# crosstrain pins, format 1. Delete this file to resolve them again.\n# base: {}\n"


class Packages:
    """The pins of one study. New ones wait in the workspace, so a dry run changes no result."""

    def __init__(self, results: Results, folder: Path = workspace.PACKAGES) -> None:
        self._results, self._folder = results, folder
        self._drafts: dict[Path, Path] = {}

    def lock_with(self, base: Environment, packages: Iterable[str]) -> Path:
        """Write a lock of all that `base` has, and of these requirements."""
        wanted = sorted(set(map(_checked, packages)))
        kept = self._results.pins(key_of(base.name, wanted))
        draft = self._folder / f"{self._results.folder.name}-{kept.name}"
        header = _HEADER.format(base.digest)
        if not (pins := next((e for e in (kept, draft) if _text_of(e).startswith(header)), None)):
            events.status(f"resolving {', '.join(wanted)}, once")
            lines = _resolved(base.requirements, wanted, earlier=_text_of(kept))
            write_atomically(pins := draft, header + "".join(f"{line}\n" for line in lines))
        if pins == draft:
            self._drafts[kept] = draft
        lines = [*base.requirements.hashed, *lock_lines(pins), *base.requirements.unhashed]
        if not (lock := self._folder / f"{base.name}-{key_of(lines)}.txt").exists():
            write_atomically(lock, "".join(f"{line}\n" for line in lines))
        return lock

    def save(self) -> None:
        while self._drafts:
            kept, draft = self._drafts.popitem()
            write_atomically(kept, draft.read_bytes())
            draft.unlink()


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace") if file.exists() else ""


def _checked(requirement: str) -> str:
    requirement = requirement.strip()
    if not _REQUIREMENT.fullmatch(requirement) or requirement.endswith(_ARCHIVES):
        raise CrosstrainError(
            f'"{requirement}" is not a package\'s name with optional versions, such as einops or '
            '"einops>=0.8"; for a file, an address or another index, give a `lock` or a `python`'
        )
    return requirement


def _resolved(base: Requirements, wanted: list[str], earlier: str) -> list[str]:
    """Pin what `base` lacks. After an upgrade of it, the `earlier` pins that still fit are kept."""
    pinned = [pin for pin, _ in _entries((*base.hashed, *base.unhashed)) if "==" in pin]
    with scratch_folder() as scratch:
        files = {"wanted.in": wanted, "base.txt": pinned, "pins.txt": [earlier]}
        for name, lines in files.items():
            (scratch / name).write_text("\n".join(lines), encoding="utf-8")
        asked, limits, found = (scratch / name for name in files)
        done = run_uv("pip", "compile", *_COMPILE.split(), asked, "-c", limits, "-o", found)
        if done.returncode:
            raise CrosstrainError(
                f"{', '.join(wanted)} cannot be resolved:\n{done.stderr.rstrip()}\nCheck the "
                "names, and that the package index can be reached. To change a version that the "
                "environment already pins, give a `lock` or a `python`."
            )
        entries = list(_entries(lock_lines(found)))
    # The base may have a package only on another platform.
    everywhere = {package_of(pin) for pin in pinned if "platform" not in pin}
    new = (each for pin, each in entries if package_of(pin) not in everywhere and pin not in pinned)
    return [line for each in new for line in each]


def _entries(lines: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each requirement without its hashes, and its lines. Options, such as indexes, go."""
    for entry in re.split(r"(?<!\\)\n", "\n".join(lines)):
        if package_of(entry):
            yield entry.replace("\\\n", " ").partition("--hash")[0].strip(), entry.split("\n")
