"""The health stage: each framework runs on every GPU at once, or on all cores."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from crosstrain import events
from crosstrain.launch.group import start_group
from crosstrain.launch.job import Placement, SharedJob
from crosstrain.launch.ranks import threads_wanted
from crosstrain.machine.cores import divide_cores
from crosstrain.machine.gpus import choose_device, claim_gpus, visible_gpus
from crosstrain.results.timing import HealthRecord
from crosstrain.scratch import scratch_folder
from crosstrain.timing import health_checks
from crosstrain.timing.stress import Readings, StressJob

LOAD_S = {"cpu": 40.0, "gpu": 120.0}


class HealthJob(SharedJob):
    stage = "health"
    members: tuple[StressJob, ...]
    answers: dict[str, tuple[float, ...]]
    record: Path

    def run(self, placement: Placement) -> list[Path]:
        device = choose_device(self.members[0].config)
        gpus = claim_gpus(len(visible_gpus())) if device == "gpu" else ()
        placement = replace(placement, gpus=gpus)
        first: dict[str, Readings] = {}
        second: dict[str, Readings] = {}
        for position, member in enumerate(self.members):
            events.status(f"checking {member.framework.name}")
            load_s = 0 if position else LOAD_S[device]
            first |= _read(member.model_copy(update={"load_s": load_s}), placement)
            second |= _read(member.model_copy(update={"workloads": ()}), placement)
        loaded = {who: each for who, each in first.items() if each.speeds}
        checks = [
            health_checks.check_arithmetic(first, self.answers),
            health_checks.check_rerun(first, second),
            health_checks.check_load(loaded, LOAD_S[device]),
        ]
        if len(gpus) > 1:
            checks.append(health_checks.check_alike(loaded))
        # The rounds ran on the first GPU.
        rates = [each.product_gflop_per_s for each in first.values()][:: len(gpus) or 1]
        HealthRecord(checks=tuple(checks), product_gflop_per_s=max(rates)).write(self.record)
        return [self.record]


def _read(job: StressJob, placement: Placement) -> dict[str, Readings]:
    gpus, started = placement.gpus, {}
    count = len(gpus) or 1
    with ExitStack() as stack:
        for number, cores in enumerate(divide_cores(placement.cores, count)):
            output = stack.enter_context(scratch_folder()) / "readings.json"
            threads = max(1, placement.threads // count)
            share = replace(placement, threads=threads, cores=cores, gpus=gpus[number:])
            own = job.model_copy(update={"output": output})
            group = stack.enter_context(start_group(own, share.limited_to(threads_wanted(job))))
            where = f" on GPU {gpus[number].index}" if gpus else ""
            started[job.framework.name + where] = output, group
        for _, group in started.values():
            group.wait()
        return {who: Readings.read(output) for who, (output, _) in started.items()}
