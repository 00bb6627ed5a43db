"""Datasets as Hugging Face's users write them. Example n holds n in every value of its input."""

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, Value
from PIL import Image as Pillow


def numbers(first, count):
    values = range(first, first + count)
    columns = {
        "input": [[[float(n)] * 4] * 2 for n in values],
        "label": [n % 3 for n in values],
        "text": [f"number {n}" for n in values],
    }
    return Dataset.from_dict(columns).cast_column("label", ClassLabel(names=["ant", "bee", "cow"]))


def plain():
    return DatasetDict(train=numbers(0, 30), test=numbers(30, 6))


def shuffled():
    return plain().shuffle().with_format("numpy")


def streamed():
    return {k: v.to_iterable_dataset(3).shuffle(buffer_size=9) for k, v in plain().items()}


def pictures():
    features = Features(input=Image(), label=Value("int64"))

    def split(values):
        images = [Pillow.new("L", (4, 2), n) for n in values]
        return Dataset.from_dict({"input": images, "label": [n % 3 for n in values]}, features)

    return DatasetDict(train=split(range(30)), test=split(range(30, 36)))


def augmented():
    def jitter(batch):
        batch["input"] = [np.array(each) + np.random.rand() / 2 for each in batch["input"]]
        return batch

    return numbers(0, 36).with_transform(jitter)


def endless():
    return numbers(0, 30).to_iterable_dataset().repeat(None)
