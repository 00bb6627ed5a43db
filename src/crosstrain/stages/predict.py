"""The worker behind `crosstrain predict`."""

from typing import Literal

import numpy as np

from crosstrain import events
from crosstrain.backends.api import share_of
from crosstrain.data.prepared import images_file
from crosstrain.stages.job import InferenceJob, WorkerSpec
from crosstrain.training.batches import ahead
from crosstrain.training.transforms import Preprocessing


class PredictJob(InferenceJob):
    """Its `data` holds only a manifest and test images.

    Its `output` is an `.npy` file, made beforehand, in which each worker fills its own rows.
    """

    stage: Literal["predict"] = "predict"


def run(job: PredictJob, worker: WorkerSpec, rank: int) -> None:
    spec, _, network = job.restore(worker, rank)
    images = np.load(images_file(job.data, "test"), mmap_mode="r")
    logits = np.load(job.output, mmap_mode="r+")
    size = job.setup.experiment.scoring_batch_size
    share = share_of(len(images), rank, worker.process_group(rank).world_size)
    batches = [slice(at, min(at + size, share.stop)) for at in range(share.start, share.stop, size)]
    preprocess = Preprocessing.of(job.setup, spec.graph.normalisation)
    inputs = ahead(lambda rows: preprocess(np.asarray(images[rows])), batches)
    for rows, batch in zip(batches, inputs, strict=True):
        logits[rows] = network.predict(batch)
        events.progress(rows.stop, share.stop, "predicting")
    logits.flush()
