"""Train each job in a plain loop of its own framework, with nothing of crosstrain's."""

import importlib
import json
import sys
from pathlib import Path

from examples import batches

jobs, found = importlib.import_module(f"jobs_{sys.argv[1]}"), {}
for name in sys.argv[2:]:
    make, loss, metric = jobs.JOBS[name]
    step, score = jobs.trainer(make, loss)
    losses = [step(batch) for _ in range(2) for batch in batches("train", 7)]
    means = [
        sum(score(each, batch) * len(batch["ids"]) for batch in batches("test", 4)) / 10
        for each in (loss, metric)
        if each
    ]
    found[name] = {"losses": losses, "scores": means}
Path(f"plain_{sys.argv[1]}.json").write_text(json.dumps(found))
