"""crosstrain's command line, in which a contender called `slowed` takes 10% longer a step."""

import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))

from crosstrain.cli import main
from crosstrain.timing import contender

SLOWDOWN = 0.1


def network(job: contender.ContenderJob, *arguments: Any, build: Any = contender._network) -> Any:
    built = build(job, *arguments)
    train, ended = built.train, [0.0]

    def slowed(*given: Any) -> Any:
        start = time.process_time()
        result = train(*given)
        # The processor time since the last step, which takes in the input's too.
        used = time.process_time() - (ended[0] or start)
        until = time.process_time() + SLOWDOWN * min(used, 2 * (time.process_time() - start))
        while time.process_time() < until:
            pass
        ended[0] = time.process_time()
        return result

    if job.framework.name == "slowed":
        built.train = slowed
    return built


contender._network = network
sys.exit(main(sys.argv[2:]))
