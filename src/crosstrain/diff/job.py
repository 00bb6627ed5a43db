"""One side's work, in its framework's process: record A, or compare B with the record."""

import pkgutil
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from crosstrain import events
from crosstrain.backends.info import hand_back_freed_memory
from crosstrain.diff.comparison import Comparison
from crosstrain.diff.examples import Examples
from crosstrain.diff.findings import Findings
from crosstrain.diff.input_layouts import in_best_layout
from crosstrain.diff.matching.map_file import MapFile, map_text
from crosstrain.diff.model import model_class
from crosstrain.diff.record import RecordFile
from crosstrain.diff.recording import record_model
from crosstrain.diff.sides import Input, Side
from crosstrain.diff.tracing.tape import Axes
from crosstrain.errors import CrosstrainError, explained
from crosstrain.files import write_atomically
from crosstrain.importers.user_code import ModelFailed
from crosstrain.results.records import Record

FINDINGS, MAP, WEIGHTS = "findings.json", "map.yaml", "weights"
_Result = TypeVar("_Result")


class SideJob(Record):
    side: Side
    record: Path
    inputs: tuple[Input, ...] = ()
    """With inputs, the job writes the record. Otherwise it compares its side with it."""
    folder: Path = Path()
    """Where a comparison's files go."""
    map: MapFile = MapFile()
    own_weights: bool = False
    strict: bool = False
    writes_map: bool = False
    weights_name: str | None = None
    """The name of a file for A's weights in B's form."""

    def run(self) -> None:
        if self.inputs:
            self._in_best_dtype(self._record)
            return
        comparison, findings = self._in_best_dtype(self._compare)
        weights = comparison.matcher.weights
        if self.writes_map or (findings.unmatched_a and findings.unmatched_b):
            write_atomically(
                self.folder / MAP, map_text(weights, findings.unmatched_a, self.map.ignore)
            )
        if self.weights_name and not _lacks_a_matrix(findings, comparison):
            converted, model = comparison.converted(), comparison.model
            model.remake("float32", seed=0)
            model.moved_statistics()
            model.load(converted)
            (self.folder / WEIGHTS).mkdir()
            model.write_weights(self.folder / WEIGHTS / self.weights_name)
        findings.write(self.folder / FINDINGS)

    def _in_best_dtype(self, work: Callable[[str], _Result]) -> _Result:
        if self.side.dtype is None:
            with suppress(ModelFailed):
                return work("float64")
        return work(self.side.dtype or "float32")

    def _record(self, dtype: str) -> None:
        events.status("making A")
        model = model_class(self.side)(self.side, dtype, Examples(self.inputs).batch(0))
        record_model(model, self.inputs, self.record)

    def _compare(self, dtype: str) -> tuple[Comparison, Findings]:
        events.status("making B")
        kind = model_class(self.side)
        record = RecordFile(self.record)

        def start(xs: Sequence[np.ndarray], layout: Sequence[Axes]) -> Comparison:
            return Comparison(
                kind(self.side, dtype, xs, record.has_frozen),
                record,
                layout,
                self.map,
                self.own_weights,
            )

        comparison = in_best_layout(start, record, kind.conventions.channels_last)
        return comparison, comparison.run(self.strict)


def _lacks_a_matrix(findings: Findings, comparison: Comparison) -> bool:
    """An unmatched bias or scale has a neutral value, and a matrix has none."""
    uses = map(comparison.matcher.weights.pairing.b.of_tensor, findings.unmatched_b)
    return any(use and use.role == "matrix" and use.name in findings.unmatched_b for use in uses)


def run_side(kind: str, file: Path) -> int:
    """Run a job of this class, such as `SideJob`, and return the process's exit status."""
    events.connect()
    hand_back_freed_memory()
    try:
        pkgutil.resolve_name(kind).model_validate_json(file.read_bytes()).run()
    except (CrosstrainError, OSError) as error:
        events.error(explained(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
