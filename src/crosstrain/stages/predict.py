"""The worker behind `crosstrain predict`."""

from functools import partial
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.backends.api import share_of
from crosstrain.data.prepared import Examples, field_file
from crosstrain.graph.graph import INPUTS, OUTPUTS, Fields
from crosstrain.graph.lookups import Lookups
from crosstrain.launch.job import WorkerSpec
from crosstrain.objectives.language_model import LanguageModel
from crosstrain.stages.restored import InferenceJob
from crosstrain.training.batches import ahead
from crosstrain.training.transforms import Preprocessing


class PredictJob(InferenceJob):
    """`data` holds only a manifest and, unless there are prompts, the test split's inputs.

    Each worker has a file in the folder `output`, since machines cannot share one.
    """

    stage = "predict"
    is_sharded = True
    prompts: tuple[tuple[int, ...], ...] = ()
    tokens: int = 0
    temperature: float = 0.0

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        spec, _, network = self.restore(worker, rank)
        file, workers = outputs_file(self.output, rank), worker.process_group(rank).world_size
        lookups = Lookups(spec.graph, lambda: network.read_state().weights)

        def predict_checked(fields: Fields) -> Fields:
            lookups.check(
                fields, partial(Examples(fields).rows, transform=np.asarray), "the text so far"
            )
            return network.predict(fields)

        if isinstance(spec.objective, LanguageModel):
            prompts, rows = self.prompts[share_of(len(self.prompts), rank, workers)], []
            for prompt in prompts:
                how = prompt, self.tokens, self.temperature, self.seed
                rows.append(spec.objective.continuation(predict_checked, *how))
                events.progress(len(rows), len(prompts), "predicting")
            np.save(file, np.array(rows, np.int32))
            return
        images = np.load(field_file(self.data, "test"), mmap_mode="r")
        preprocess = Preprocessing.of(self.config, spec.graph.normalisation)
        lookups.check(
            {INPUTS: images},
            partial(Examples({INPUTS: images}).rows, transform=preprocess),
            "the input",
        )
        images = images[share_of(len(images), rank, workers)]
        outputs = np.lib.format.open_memmap(
            file, "w+", np.float32, (len(images), spec.objective.outputs)
        )
        size = self.config.experiment.scoring_batch_size
        batches = [slice(at, min(at + size, len(images))) for at in range(0, len(images), size)]
        inputs = ahead(lambda rows: preprocess(np.asarray(images[rows])), batches)
        for span, batch in zip(batches, inputs, strict=True):
            outputs[span] = network.predict({INPUTS: batch})[OUTPUTS].reshape(len(batch), -1)
            events.progress(span.stop, len(images), "predicting")
        outputs.flush()


def outputs_file(folder: Path, rank: int) -> Path:
    return folder / f"outputs-{rank}.npy"
