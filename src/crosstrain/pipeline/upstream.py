"""Starting files that another run of the same study writes. Each is an edge of the DAG."""

from collections.abc import Callable
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.results.layout import Results, RunFiles, checkpoint_name, checkpoint_step
from crosstrain.results.records import Record, RunId, RunRecord
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import starting_files


class Upstream(Record):
    place: str
    """The study names the file at this place."""
    named: Path
    run: RunId
    step: int | None = None
    """The checkpoint's step, or None for the run's final weights."""

    def locate(self, results: Results) -> Path:
        """Find the file once its run is done. A checkpoint's folder follows the run's settings."""
        run = (self.run.experiment, self.run.framework, self.run.seed)
        files = results.run(*run)
        record = RunRecord.read(files.record)
        if self.step is not None:
            return results.checkpoints(*run) / record.keys.trajectory / checkpoint_name(self.step)
        if record.status == "diverged":
            raise CrosstrainError(f"{self.place}: {self.run} diverged, and left no model")
        return self.named

    def digest(self, results: Results, of_file: Callable[[Path], str]) -> str:
        try:
            return of_file(self.locate(results))
        except FileNotFoundError:
            raise CrosstrainError(
                f"{self.place}: {self.run} has no checkpoint of step {self.step} under its present "
                "settings. Name a step that it kept, or train it again with --fresh; to use a file "
                "as it is, copy it out of the results."
            ) from None


class RunFinder:
    """Tells which of a study's runs a path lies in."""

    def __init__(self, results: Results, runs: tuple[RunId, ...]) -> None:
        self._results, self._runs = results, runs
        self._folders: dict[Path, RunId] = {}

    def upstream_of(self, config: ExperimentConfig) -> tuple[Upstream, ...]:
        found = (self._find(place, file, config) for place, file in starting_files(config))
        return tuple(filter(None, found))

    def _find(self, place: str, file: Path, config: ExperimentConfig) -> Upstream | None:
        # The file itself may be a link: the user's to a run, or DVC's into its cache.
        for path in (file.parent.resolve() / file.name, file.resolve()):
            step = checkpoint_step(path)
            if step is None and path != RunFiles(path.parent).model:
                continue
            run = self._run_in(path.parent if step is None else path.parent.parent)
            # An experiment's own checkpoint can only be one of its earlier settings.
            if run and (step is None or run.experiment != config.name):
                return Upstream(place=place, named=file, run=run, step=step)
        return None

    def _run_in(self, folder: Path) -> RunId | None:
        if not self._folders:
            for run in self._runs:
                names = (run.experiment, run.framework, run.seed)
                own = (self._results.run(*names).folder, self._results.checkpoints(*names))
                self._folders |= {each.resolve(): run for each in own}
        return self._folders.get(folder)
