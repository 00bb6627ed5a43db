"""The worker behind `crosstrain predict`."""

import numpy as np

from crosstrain import events
from crosstrain.backends.protocol import share_of
from crosstrain.data.prepared import images_file
from crosstrain.training.batches import ahead
from crosstrain.training.inputs import Preprocessing
from crosstrain.training.restoring import restore
from crosstrain.training.work import Assignment, Predicting


def predict(work: Predicting, assignment: Assignment, rank: int) -> None:
    _, network = restore(work, assignment, rank)
    images = np.load(images_file(work.data, "test"), mmap_mode="r")
    logits = np.load(work.output, mmap_mode="r+")
    size = work.setup.experiment.eval_batch_size or work.setup.experiment.batch_size
    share = share_of(len(images), rank, assignment.team(rank).size)
    batches = [slice(at, min(at + size, share.stop)) for at in range(share.start, share.stop, size)]
    preprocess = Preprocessing.of(work.setup)
    inputs = ahead(lambda rows: preprocess(np.asarray(images[rows])), batches)
    for rows, batch in zip(batches, inputs, strict=True):
        logits[rows] = network.predict(batch)
        events.progress(rows.stop, share.stop, "predicting")
    logits.flush()
