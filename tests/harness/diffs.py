"""Compare many pairs of models, with one process for each framework and stage.

Run as a script, in a framework's environment, it is that process.
"""

import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from crosstrain import events
from crosstrain.bundle import import_lock
from crosstrain.diff.findings import Findings
from crosstrain.diff.job import FINDINGS, SideJob
from crosstrain.diff.sides import LAYERS, Input, Side
from crosstrain.errors import CrosstrainError

MODELS = Path(__file__).parents[1] / "diff" / "models"


def model(framework, name, dtype=None, compile=False, weights=None, file=None, **args):
    source = f"{file or MODELS / f'in_{framework}.py'}:{name}"
    return Side(
        source=source, framework=framework, args=args, dtype=dtype, compile=compile, weights=weights
    )


@dataclass
class Pair:
    a: Side
    b: Side
    inputs: str
    options: dict = field(default_factory=dict)


@dataclass
class Outcome:
    folder: Path

    @property
    def error(self):
        return (self.folder / "error").read_text()

    @property
    def findings(self):
        assert (self.folder / FINDINGS).exists(), self.error
        return Findings.read(self.folder / FINDINGS)


def compare_all(pairs, folder, lock=None):
    """Give an outcome for each name in `pairs`. Each A is recorded once."""
    from harness.backends import Target, run_script

    records, comparisons, outcomes = {}, [], {}
    for number, (name, pair) in enumerate(pairs.items()):
        key, own = (pair.a.model_dump_json(), pair.inputs), folder / str(number)
        own.mkdir(parents=True)
        inputs = tuple(map(Input.parse, pair.inputs.split()))
        records.setdefault(
            key, SideJob(side=pair.a, record=own / "a.record", inputs=inputs, folder=own)
        )
        comparisons.append(
            SideJob(side=pair.b, record=records[key].record, folder=own, **pair.options)
        )
        outcomes[name] = Outcome(own)
    for jobs in (records.values(), comparisons):
        for framework in {job.side.framework for job in jobs}:
            listing = folder / "jobs.jsonl"
            own = (job.model_dump_json() for job in jobs if job.side.framework == framework)
            listing.write_text("\n".join(own))
            target, settings = Target(LAYERS[framework].backend), {"TF_CPP_MIN_LOG_LEVEL": "2"}
            own_lock = {"torch": lock, "flax": import_lock("jax")}.get(framework)
            run_script(target, __file__, listing, cwd=MODELS, settings=settings, lock=own_lock)
    return outcomes


if __name__ == "__main__":
    for line in Path(sys.argv[1]).read_text().splitlines():
        job = SideJob.model_validate_json(line)
        try:
            with events.sent_to(lambda _: None):
                job.run()
        except BaseException as error:
            text = str(error) if isinstance(error, CrosstrainError) else traceback.format_exc()
            with (job.folder / "error").open("a") as file:
                print(text, file=file)
