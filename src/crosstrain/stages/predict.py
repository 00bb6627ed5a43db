"""The worker behind `crosstrain predict`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.backends.api import share_of
from crosstrain.data.prepared import Examples
from crosstrain.data.writing import appending
from crosstrain.graph.graph import INPUTS, Fields
from crosstrain.graph.lookups import Lookups
from crosstrain.launch.job import WorkerSpec
from crosstrain.objectives.language_model import LanguageModel
from crosstrain.stages.restored import InferenceJob, as_examples, for_prediction
from crosstrain.training.batches import ahead
from crosstrain.training.transforms import Preprocessing


class PredictJob(InferenceJob):
    """`data` holds only a manifest and, unless there are prompts, a file for each of `inputs`.

    Each worker has its own files in the folder `output`, since machines cannot share one.
    """

    stage = "predict"
    is_sharded = True
    inputs: tuple[str, ...] = ()
    prompts: tuple[tuple[int, ...], ...] = ()
    tokens: int = 0
    temperature: float = 0.0

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        spec, _, network = self.restore(worker, rank)
        graph, workers = for_prediction(spec.graph), worker.process_group(rank).world_size
        lookups = Lookups(graph, lambda: network.read_state().weights)

        def predict_checked(fields: Fields) -> Fields:
            lookups.check(
                fields, partial(Examples(fields).rows, transform=np.asarray), "the text so far"
            )
            return network.predict(fields)

        if self.prompts:
            vocabulary = self.manifest.vocabulary
            assert vocabulary
            writer = LanguageModel(vocabulary.size, graph.in_shape[0])
            prompts, rows = self.prompts[share_of(len(self.prompts), rank, workers)], []
            for prompt in prompts:
                how = prompt, self.tokens, self.temperature, self.seed
                rows.append(writer.continuation(predict_checked, *how))
                events.progress(len(rows), len(prompts), "predicting")
            np.save(outputs_file(self.output, rank, 0), np.array(rows, np.int32))
            return
        files = {role: inputs_file(self.data, n) for n, role in enumerate(self.inputs)}
        stored = {role: np.load(file, mmap_mode="r") for role, file in files.items()}
        preprocess = Preprocessing.of(self.config, spec.graph.normalisation)
        read = partial(as_examples(stored, self.manifest).rows, transform=preprocess)
        lookups.check(stored, read, "the input")
        share = share_of(len(stored[INPUTS]), rank, workers)
        size = self.config.experiment.scoring_batch_size
        starts = range(share.start, share.stop, size)
        batches = [slice(at, min(at + size, share.stop)) for at in starts]
        with ExitStack() as stack:
            appends = {
                label: stack.enter_context(appending(outputs_file(self.output, rank, number)))
                for number, label in enumerate(graph.outputs if batches else ())
            }
            for span, fields in zip(batches, ahead(read, batches), strict=True):
                for label, values in network.predict(fields).items():
                    appends[label](values)
                events.progress(span.stop - share.start, share.stop - share.start, "predicting")


def inputs_file(folder: Path, number: int) -> Path:
    return folder / f"inputs{number}.npy"


def outputs_file(folder: Path, rank: int, number: int) -> Path:
    """A worker with no examples leaves none."""
    return folder / f"outputs{number}-{rank}.npy"
