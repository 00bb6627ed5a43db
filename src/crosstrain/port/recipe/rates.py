"""A learning-rate schedule as the body of a function of the step."""

from crosstrain.study.optimizers import Cosine, Decaying, Exponential, Optimizer, Step
from crosstrain.training.schedule import Schedule


def rate_statements(optimizer: Optimizer, run: Schedule, *, is_traced: bool) -> list[str]:
    """With `is_traced` the step is a JAX array, which `min` and `math` cannot take."""
    least, module = ("jnp.minimum", "jnp") if is_traced else ("min", "math")
    lines, schedule = [], optimizer.schedule
    assert schedule
    match schedule:
        case Exponential():
            divide = "//" if schedule.staircase else "/"
            factor = f"{schedule.rate} ** (step {divide} {run.in_steps(schedule.steps)})"
        case Step():
            milestones = [run.in_steps(each) for each in schedule.at]
            factor = f"{schedule.rate} ** sum(step >= milestone for milestone in {milestones})"
        case Decaying():
            whole = "STEPS" if run.total_steps else 1
            length = run.in_steps(schedule.steps) if schedule.steps else whole
            lines.append(f"progress = {least}(step / {length}, 1)")
            cosine = f"(1 + {module}.cos({module}.pi * progress)) / 2"
            factor = cosine if isinstance(schedule, Cosine) else "(1 - progress)"
            if schedule.floor:
                factor = f"({schedule.floor} + (1 - {schedule.floor}) * {factor})"
    if warmup := run.in_steps(schedule.warmup):
        lines.append(f"warmup = {least}((step + 1) / {warmup}, 1)")
        factor = f"warmup * {factor}"
    return [*lines, f"return {optimizer.lr} * {factor}"]
