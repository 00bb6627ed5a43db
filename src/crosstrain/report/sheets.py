"""runs.csv and curves.csv."""

from collections.abc import Sequence

from crosstrain.objectives.metrics import MAE, PERPLEXITY, RMSE, SHARES
from crosstrain.report.measures import MEASURES, measures_of, stem_of
from crosstrain.report.runs import Run, Source
from crosstrain.report.settings import ALWAYS_SHOWN, differing, settings_of
from crosstrain.results.records import RunRecord
from crosstrain.tables import Value, to_csv

_CONTRACT_COLUMNS = (
    *("experiment", "framework", "seed", "status", "hardware", "preset"),
    *(name for name in measures_of(SHARES) if name not in MEASURES),
    *("samples_per_s", "train_s", "peak_memory_mb", "parameters", "trainable_parameters"),
)
_OTHER_SCORES = (PERPLEXITY.name, RMSE.name, MAE.name)
_CURVE_COLUMNS = ("run", "experiment", "framework", "seed", "epoch", "step", "train_loss")


def runs_csv(source: Source) -> str:
    runs = source.runs
    rows = [_run_row(run) | source.figures(run) | _ending(run.record) for run in runs]
    fixed = [*_CONTRACT_COLUMNS, *(column for row in rows for column in row), *_OTHER_SCORES]
    configs = {run.id.experiment: run.record.config for run in runs}
    settings = {name: settings_of(config) for name, config in configs.items()}
    columns = list(dict.fromkeys([*fixed, *differing(list(configs.values())), *ALWAYS_SHOWN]))
    filled = (settings[run.id.experiment] | row for run, row in zip(runs, rows, strict=True))
    return to_csv([columns, *([row.get(column) for column in columns] for row in filled)])


def _run_row(run: Run) -> dict[str, Value]:
    record, experiment = run.record, run.record.config.experiment
    return {
        "experiment": run.id.experiment,
        "framework": run.id.framework,
        "seed": run.id.seed,
        "status": run.status,
        "hardware": record.machine.hardware,
        "preset": experiment.execution.preset,
        "parameters": record.parameters,
        "trainable_parameters": record.trainable_parameters,
        "marks": " ".join(record.marks),
        "precision": experiment.precision,
        "device": record.placement.device,
        "threads": record.placement.threads,
        "workers": record.placement.workers,
        "steps": record.steps,
        "diverged_at": record.diverged_at,
        "skipped_images": len(record.dataset.skipped),
    }


def _ending(record: RunRecord) -> dict[str, Value]:
    return {"kept_epoch": record.kept_epoch, "stopped_early": int(record.stopped_early)}


def curves_csv(runs: Sequence[Run]) -> str:
    leads = dict.fromkeys(["loss", SHARES[0].name, *(stem_of(run.metrics[0]) for run in runs)])
    rows: list[Sequence[Value]] = [[*_CURVE_COLUMNS, *(f"val_{x}" for x in leads)]]
    for run in (each for each in runs if not each.audit_failure):
        names = (str(run.id), run.id.experiment, run.id.framework, run.id.seed)
        scored, lead = run.held_out, stem_of(run.metrics[0])
        for epoch, step, train_loss, loss, score in zip(
            run.epochs, scored.step, run.epoch_train_loss, scored.loss, scored.score, strict=True
        ):
            scores = leads | {"loss": loss, lead: score}
            rows.append([*names, int(epoch), int(step), train_loss, *scores.values()])
    return to_csv(rows)
