"""A run as the source of a port: what the command does for it outside the frameworks' processes."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from crosstrain.data.roles import graph_input
from crosstrain.diff.command import environment_for
from crosstrain.diff.sides import Side
from crosstrain.environments.interpreter import Interpreter, environment_of
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Graph
from crosstrain.inference.exporting import source_of, trial_examples
from crosstrain.inference.trained import open_model
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.keys import model_key
from crosstrain.port.recipe import check_recipe, train_script
from crosstrain.port.source.run_files import RunSide, RunSpec
from crosstrain.port.summary import START, TRAIN, Summary
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord

_MODULE = Side(source="crosstrain.port.source.run_module:Run", framework="torch")
_EXAMPLES = 24


class PortedRun:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, open_model(path)
        self._imports = list(imported_layers(self.model.config.model).values())

    def environment(self, scratch: Path) -> Environment | Interpreter:
        """Typed layers run on any backend, so they take the one that `diff` needs anyway."""
        if not self._imports:
            return environment_for(_MODULE)
        return environment_of(source_of(self.model, None, scratch), "cpu")

    def spec(self, scratch: Path) -> RunSpec:
        model, manifest = self.model, self.model.manifest
        examples = {}
        for role in {INPUTS, *model.graph.fields, *manifest.roles}:
            own = graph_input(manifest, role)
            is_noise = role == INPUTS and own.dtype == "float" and not manifest.fields
            if not (is_noise or own.kind == "image"):
                examples[role] = np.ascontiguousarray(trial_examples(model, role, _EXAMPLES))
        save_file(examples, file := scratch / "examples.safetensors")
        return RunSpec(
            name=f"The run {model.config.name} (seed {model.seed})",
            config=model.config,
            manifest=manifest,
            seed=model.seed,
            graph=model.graph.to_json(),
            weights=model.weights,
            backend=self._imports[0].backend if self._imports else "torch",
            working_directory=model.working_directory.absolute(),
            pins=model.pins,
            imported_at=self._imported_at(),
            examples=file,
            has_passed_audit=not model.audit_failure,
            side=scratch / "side",
        )

    def _imported_at(self) -> Path | None:
        """The study may have been changed and imported again, or its data deleted."""
        model = self.model
        if not (self._imports and model.results and model.data_key):
            return None
        files = ModelFiles(model.results.graph(model_key(model.config, model.data_key)).parent)
        with suppress(CrosstrainError, OSError, KeyError):
            start = files.weights(ImportRecord.read(files.record).weights[model.seed])
            if start.exists() and Graph.read(files.graph).digest == model.graph.digest:
                return files.graph
        return None

    def side(self, own: RunSide, scratch: Path) -> Side:
        files = {"folder": str(scratch / "side"), "weights": str(self.model.weights)}
        return _MODULE.model_copy(update={"args": files | {"side": own.model_dump(mode="json")}})

    def with_recipe(self, summary: Summary, made: Path, folder: Path) -> Summary:
        """Add train.py to the files in `made`, which are to go into `folder`."""
        obstacle, notes = summary.no_recipe_because, list[str]()
        try:
            check_recipe(self.model)
        except CrosstrainError:
            obstacle = "the model has no trainable tensor"
        if obstacle:
            (made / START).unlink(missing_ok=True)
            notes.append(f"there is no {TRAIN}, since {obstacle}")
        else:
            text, notes = train_script(self.model, summary, folder)
            (made / TRAIN).write_text(text, encoding="utf-8")
        if failure := self.model.audit_failure:
            notes.append(f"the run failed its audit, so no port of it is proven: {failure}")
        if not summary.side:
            notes.append(
                "`diff` was not run, since the model draws at random other than by dropout, so the "
                "proof is the test alone"
            )
        return summary.model_copy(update={"notes": (*summary.notes, *notes)})
