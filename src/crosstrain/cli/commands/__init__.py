"""The commands, grouped by subject. Each is a function, declared with `@command`."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Handler = Callable[[argparse.Namespace], int | None]
Option = Callable[[argparse._ActionsContainer], object]
"""Adds an argument to a parser, or to a group of its arguments."""


@dataclass(frozen=True)
class Command:
    run: Handler
    options: tuple[Option, ...]
    settings: dict[str, Any]
    """Keywords for `add_parser`."""


def command(
    summary: str, example: str, *options: Option, is_listed: bool = True, **overrides: Any
) -> Callable[[Handler], Command]:
    """Make a function the command of its name. `overrides` are keywords for `add_parser`."""
    settings = {
        "description": summary[0].upper() + summary[1:] + ".",
        "epilog": "example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    # A command with no `help` at all is left out of the list.
    if is_listed:
        settings["help"] = summary
    return lambda run: Command(run, options, settings | overrides)


def option(*names: str, **settings: Any) -> Option:
    return lambda parser: parser.add_argument(*names, **settings)


def one_of(*options: Option) -> Option:
    def add(parser: argparse._ActionsContainer) -> None:
        group = parser.add_mutually_exclusive_group()
        for add_option in options:
            add_option(group)

    return add
