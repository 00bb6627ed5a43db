"""Add a study's `packages` to a lock. They are resolved once, and its results keep the pins."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from textwrap import indent

from crosstrain import workspace
from crosstrain.bundle import lock_file
from crosstrain.environments.requirements import lock_lines, package_of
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
_FRAMEWORK = re.compile(r"(tensorflow(-cpu)?|paddlepaddle|torch|jax(lib)?)==")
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
            print(f"Resolving {', '.join(wanted)}, once", file=sys.stderr)
            lines = _resolved(base, wanted, earlier=_text_of(kept))
            write_atomically(pins := draft, header + "".join(f"{line}\n" for line in lines))
        if pins == draft:
            self._drafts[kept] = draft
        added = lock_lines(pins)
        names = set(map(package_of, added)) - {None}
        rest = (
            own for pin, own in _entries(base.requirements.hashed) if package_of(pin) not in names
        )
        lines = [*chain(*rest), *added, *base.requirements.unhashed]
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


def _resolved(base: Environment, wanted: list[str], earlier: str) -> list[str]:
    """Pin what `base` lacks or must change. The `earlier` pins are kept where they still fit.

    A bundled lock's versions give way where they must, but for the framework's. A user's never do.
    """
    lines = (*base.requirements.hashed, *base.requirements.unhashed)
    pinned = [pin for pin, _ in _entries(lines) if "==" in pin and package_of(pin)]
    is_bundled = base.lock == lock_file(base.name)
    fixed = [pin for pin in pinned if not is_bundled or _FRAMEWORK.match(pin)]
    unpinned = [re.sub(r"==\S+", "", pin) for pin in pinned] if is_bundled else []
    had = set(map(package_of, earlier.splitlines()))
    preferred = [earlier, *(pin for pin in pinned if package_of(pin) not in had)]
    with scratch_folder() as scratch:
        files = {"wanted.in": wanted + unpinned, "fixed.txt": fixed, "pins.txt": preferred}
        for name, content in files.items():
            (scratch / name).write_text("\n".join(content), encoding="utf-8")
        asked, limits, found = (scratch / name for name in files)
        done = run_uv("pip", "compile", *_COMPILE.split(), asked, "-c", limits, "-o", found)
        if done.returncode:
            # uv's hints are about a project's settings, which a study does not have.
            cause = re.sub(r"(?m)^hint: .*| for split \(markers: .*", "", done.stderr).strip()
            raise CrosstrainError(
                f"{', '.join(wanted)} cannot be resolved:\n{indent(cause, '  ')}\n  Check the "
                "names, and that the package index can be reached. For another version of the "
                "framework, or of what your lock pins, give a `lock` that has it."
            )
        entries = list(_entries(lock_lines(found)))
    changed = {package_of(pin) for pin, _ in entries if pin not in pinned}
    changed -= {None, *map(package_of, fixed)}
    return [line for pin, own in entries if package_of(pin) in changed for line in own]


def _entries(lines: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each requirement without its hashes, and its lines. An option is an entry too."""
    for entry in re.split(r"(?<!\\)\n", "\n".join(lines)):
        yield entry.replace("\\\n", " ").partition("--hash")[0].strip(), entry.split("\n")
