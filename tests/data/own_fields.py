"""A prepared dataset of named fields, in a form that is easy to compare."""

from dataclasses import dataclass

import numpy as np

from crosstrain.data.prepared import numbered_file, read_manifest
from crosstrain.results.records import Manifest


@dataclass(frozen=True)
class Stored:
    manifest: Manifest
    fields: dict
    """For each split, the arrays by name."""

    @property
    def train(self):
        return self.fields["train"]

    @property
    def count(self):
        return self.manifest.count("train")

    @property
    def warnings(self):
        return "\n".join(self.manifest.warnings)


def stored(folder):
    manifest, fields = read_manifest(folder), {}
    for split in manifest.class_counts:
        rows = manifest.count(split) * (manifest.draws if split == "train" else 1)
        fields[split] = {}
        for number, (name, spec) in enumerate(manifest.fields.items()):
            fields[split][name] = values = np.load(numbered_file(folder, split, number))
            assert (values.shape, values.dtype) == ((rows, *spec.shape), spec.dtype)
    return Stored(manifest, fields)
