"""timing.csv. It imports little, since it is also written when no job runs."""

from crosstrain.files import remove, write_atomically
from crosstrain.results.layout import Results
from crosstrain.results.records import StudyIndex
from crosstrain.results.timing import read_timing, stock_name
from crosstrain.tables import to_csv

COLUMNS = ("experiment", "framework", "launch", "round", "samples", "seconds")


def write_timing_table(results: Results) -> None:
    """A contender that experiments share stands under the first one's name."""
    index, names = StudyIndex.read(results.index).timing, dict[str, tuple[str, str]]()
    for experiment, keys in index.contenders.items() if index else ():
        for framework, key in keys.items():
            names.setdefault(key, (experiment, framework))
    for experiment, keys in index.stock.items() if index else ():
        for framework, key in keys.items():
            names.setdefault(key, (experiment, stock_name(framework)))
    rows = [
        (*names[timed.key], turn.launch, turn.round, turn.samples, turn.seconds)
        for record in (read_timing(results) if names else ())
        for timed in record.contenders
        if timed.key in names
        for turn in timed.turns
        if turn.work == "training"
    ]
    if rows:
        write_atomically(results.timing_table, to_csv([COLUMNS, *rows]))
    else:
        remove(results.timing_table)
