"""The commands, grouped by subject. Each has a function that adds its parser."""

import argparse
from collections.abc import Callable
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands,
    name: str,
    run: Callable[[argparse.Namespace], int | None],
    *,
    summary: str,
    example: str,
    is_listed: bool = True,
) -> argparse.ArgumentParser:
    # A command with no `help` at all is left out of the list.
    listing: dict[str, Any] = {"help": summary} if is_listed else {}
    parser = commands.add_parser(
        name,
        **listing,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    return parser
