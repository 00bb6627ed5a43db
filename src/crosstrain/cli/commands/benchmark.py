"""`crosstrain benchmark`: score this machine on the shipped workloads, and check its health."""

import argparse
import json
import os
from pathlib import Path

from crosstrain.bundle import BACKENDS, MACHINE_STUDIES
from crosstrain.cli.commands import command, option
from crosstrain.cli.commands.run import run_study

UNHEALTHY = 3


@command(
    "score this machine on fixed workloads, and check its health",
    'crosstrain benchmark rack-7 --hardware "Rack 7"\ncrosstrain compare rack-7 rack-8',
    option("folder", nargs="?", type=Path, default=Path(), metavar="DIR"),
    option("--hardware", metavar="LABEL", help="default: the device's own name"),
    option("--frameworks", nargs="+", choices=BACKENDS, help="default: all"),
    option("--device", choices=("cpu", "gpu"), help="default: a GPU, if there is one"),
    option("--cores", "-c", default="all", help="default: all"),
)
def benchmark(arguments: argparse.Namespace) -> int:
    from crosstrain.machine.gpus import visible_gpus
    from crosstrain.results.layout import Results
    from crosstrain.results.timing import HealthRecord

    device = arguments.device or ("gpu" if visible_gpus() else "cpu")
    given = {"hardware": arguments.hardware, "frameworks": arguments.frameworks}
    changes = {key: json.dumps(value, ensure_ascii=False) for key, value in given.items() if value}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    options = ["--cores", arguments.cores, "--directory", os.fspath(arguments.folder)]
    results = Results(arguments.folder.absolute() / Results.of("machine").folder)
    try:
        # A benchmark is of the machine as it is now, so nothing earlier stands in for it.
        run_study(MACHINE_STUDIES / f"{device}.yaml", changes, options, ["fresh=true"])
    except SystemExit as ended:
        if ended.code:
            raise
    return 0 if all(each.ok for each in HealthRecord.read(results.health).checks) else UNHEALTHY
