"""crosstrain's own training worker, with a stopwatch round the framework's part of each step."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turns import Request, Turns

from crosstrain.training.batches import Batches


def train(request: Request, turns: Turns) -> None:
    def counted(function: Callable[..., Any], clock: Callable[[], float], weight: float) -> Any:
        def wrapper(*arguments: Any) -> Any:
            start = clock()
            result = function(*arguments)
            turns.inside_s += (clock() - start) * weight
            return result

        return wrapper

    def build_timed(*arguments: Any) -> Any:
        network = build(*arguments)
        launch = network.train
        step = counted(lambda *given: launch(*given)(), time.perf_counter, 1)

        def train(*given: Any) -> Any:
            while request["predicts"]:
                network.predict({name: x[:1] for name, x in given[0].fields.items()})
                turns.step_ended()
            result = step(*given)
            turns.step_ended()
            return lambda: result

        network.train = train
        return network

    # The input thread works while a step runs, on one of the same cores.
    Batches.at = counted(Batches.at, time.thread_time, -1 / request["threads"])
    if request["is_release"]:
        from crosstrain.runtime.membership import take_part as run_worker

        from crosstrain.backends import load_backend

        session = load_backend(request["backend"]).Session
        build, session.build = session.build, build_timed
    else:
        from crosstrain.launch.worker import run_worker
        from crosstrain.stages import trainer as stage

        build, stage.build_network = stage.build_network, build_timed
    if request["without"]:
        from rewrites import undo

        undo(request["without"], request["backend"])
    run_worker(Path(request["assignment"]), 0, None)
