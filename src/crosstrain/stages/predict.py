"""The worker behind `crosstrain predict`."""

from typing import Literal

import numpy as np

from crosstrain import events
from crosstrain.backends.api import share_of
from crosstrain.data.prepared import images_file
from crosstrain.objectives.language_model import LanguageModel
from crosstrain.stages.job import InferenceJob, WorkerSpec
from crosstrain.training.batches import ahead
from crosstrain.training.transforms import Preprocessing


class PredictJob(InferenceJob):
    """Its `data` holds only a manifest and, unless it has prompts, the test split's inputs.

    Its `output` is an `.npy` file, made beforehand, in which each worker fills its own rows.
    """

    stage: Literal["predict"] = "predict"
    prompts: tuple[tuple[int, ...], ...] = ()
    temperature: float = 0.0


def run(job: PredictJob, worker: WorkerSpec, rank: int) -> None:
    spec, _, network = job.restore(worker, rank)
    outputs = np.load(job.output, mmap_mode="r+")
    share = share_of(len(outputs), rank, worker.process_group(rank).world_size)
    if isinstance(spec.objective, LanguageModel):
        for row in range(share.start, share.stop):
            how = job.prompts[row], outputs.shape[1], job.temperature, job.seed
            outputs[row] = spec.objective.continuation(network.predict, *how)
            events.progress(row + 1, share.stop, "predicting")
        outputs.flush()
        return
    images = np.load(images_file(job.data, "test"), mmap_mode="r")
    size = job.setup.experiment.scoring_batch_size
    batches = [slice(at, min(at + size, share.stop)) for at in range(share.start, share.stop, size)]
    preprocess = Preprocessing.of(job.setup, spec.graph.normalisation)
    inputs = ahead(lambda rows: preprocess(np.asarray(images[rows])), batches)
    for rows, batch in zip(batches, inputs, strict=True):
        outputs[rows] = network.predict(batch).reshape(len(batch), -1)
        events.progress(rows.stop, share.stop, "predicting")
    outputs.flush()
