"""Run the health job: each framework on every GPU at once, or on all cores."""

from contextlib import ExitStack
from dataclasses import replace

from crosstrain import events
from crosstrain.launch.local import Allocation
from crosstrain.launch.members import Member
from crosstrain.launch.processes import Processes
from crosstrain.machine.cores import divide_cores
from crosstrain.machine.gpus import Gpu, choose_device, claim_gpus, visible_gpus
from crosstrain.results.timing import HealthRecord
from crosstrain.scratch import scratch_folder
from crosstrain.timing import health
from crosstrain.timing.stress import Readings, StressJob


def check_health(job: health.HealthJob, allocation: Allocation) -> HealthRecord:
    device = choose_device(job.members[0].config)
    gpus = claim_gpus(len(visible_gpus())) if device == "gpu" else ()
    first: dict[str, Readings] = {}
    second: dict[str, Readings] = {}
    for position, member in enumerate(job.members):
        events.status(f"checking {member.framework.name}")
        load_s = 0 if position else health.LOAD_S[device]
        first |= _read(member.model_copy(update={"load_s": load_s}), position, allocation, gpus)
        second |= _read(member.model_copy(update={"workloads": ()}), position, allocation, gpus)
    loaded = {who: each for who, each in first.items() if each.speeds}
    checks = [
        health.check_arithmetic(first, job.answers),
        health.check_rerun(first, second),
        health.check_load(loaded, health.LOAD_S[device]),
    ]
    if len(gpus) > 1:
        checks.append(health.check_alike(loaded))
    # The rounds ran on the first GPU.
    rates = [each.product_gflop_per_s for each in first.values()][:: len(gpus) or 1]
    return HealthRecord(checks=tuple(checks), product_gflop_per_s=max(rates))


def _read(
    job: StressJob, position: int, allocation: Allocation, gpus: tuple[Gpu, ...]
) -> dict[str, Readings]:
    count, started = len(gpus) or 1, {}
    with ExitStack() as stack:
        for number, cores in enumerate(divide_cores(allocation.cores, count)):
            scratch = stack.enter_context(scratch_folder())
            own = job.model_copy(update={"output": scratch / "readings.json"})
            share = replace(allocation, threads=max(1, allocation.threads // count), cores=cores)
            processes = stack.enter_context(Processes())
            _, supervisor = Member(own, position, share, gpus[number:]).start(processes, scratch)
            where = f" on GPU {gpus[number].index}" if gpus else ""
            started[job.framework.name + where] = own.output, processes, supervisor
        for _, processes, supervisor in started.values():
            supervisor.follow(processes)
        return {who: Readings.read(output) for who, (output, *_) in started.items()}
