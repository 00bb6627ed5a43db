"""Which experiment each one is set against. The planner and the report must agree on this."""

from collections.abc import Iterator, Mapping, Sequence

from crosstrain.study.schema import ExperimentConfig

WORKERS = "distribute.workers"


def learned_settings(config: ExperimentConfig) -> dict[str, object]:
    """Pick the swept values that change what is learned, rather than only how fast."""
    return {
        key: value
        for key, value in config.swept.items()
        if key.partition(".")[0] not in ("execution", "distribute")
    }


def baselines(
    configs: Sequence[ExperimentConfig], parents: Mapping[str, str], data: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Pair one framework's experiments with their bases. `data` has each one's data key.

    Rankings and scaling cover the sweeps that this leaves out.
    """
    first_of_sweep: dict[tuple[str, str], str] = {}
    for config in configs:
        name = config.name
        if config.swept:
            setting = repr((learned_settings(config), config.swept.get(WORKERS)))
            base = first_of_sweep.setdefault((config.declared_as, setting), name)
        else:
            alike = [e.name for e in configs if not e.swept and data[e.name] == data[name]]
            base = parents[name] if parents.get(name) in alike else alike[0]
        # The first experiment may extend a later one, and their pair must not appear twice.
        if name not in (base, parents.get(base)):
            yield name, base


def fewest_workers(configs: Sequence[ExperimentConfig]) -> Iterator[tuple[str, str]]:
    """Pair each setting of a sweep of workers with the one that has the fewest."""
    first: dict[tuple[str, str], str] = {}
    counted = [each for each in configs if isinstance(each.swept.get(WORKERS), int)]
    for config in sorted(counted, key=lambda each: each.swept[WORKERS]):
        others = repr({key: value for key, value in config.swept.items() if key != WORKERS})
        if (base := first.setdefault((config.declared_as, others), config.name)) != config.name:
            yield config.name, base
