"""`crosstrain doctor`: what this machine can run."""

import argparse

from crosstrain.cli.commands import Commands, add_command


def register(commands: Commands) -> None:
    add_command(
        commands,
        "doctor",
        run,
        summary="show what this machine can run, and how to get what it lacks",
        example="crosstrain doctor",
    )


def run(arguments: argparse.Namespace) -> int:
    from crosstrain.cli.checkup import examine

    blocked = False
    for finding in examine():
        mark = "ERROR" if finding.blocks else "no" if finding.remedy else "ok"
        print(f"{mark:6}{finding.subject:16}{finding.state}")
        if finding.remedy:
            print(f"{'':22}fix: {finding.remedy}")
        blocked |= finding.blocks
    print("\nNo study can run until each ERROR is put right." if blocked else "\nStudies can run.")
    return int(blocked)
