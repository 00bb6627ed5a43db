"""Datasets as Paddle's users write them. Example n holds n in every value of its input."""

import numpy as np
import paddle
from paddle.io import DataLoader, Dataset, IterableDataset


class Numbers(Dataset):
    def __init__(self, first, count, transform=None):
        super().__init__()
        self.first, self.count, self.transform = first, count, transform

    def __getitem__(self, index):
        image = paddle.full([2, 4], self.first + index, "float32")
        if self.transform is not None:
            image = self.transform(image)
        return image, np.array([(self.first + index) % 3]).astype("int64")

    def __len__(self):
        return self.count


class Stream(IterableDataset):
    def __iter__(self):
        for n in range(30):
            yield Numbers(0, 30)[n]


def plain():
    return {"train": Numbers(0, 30), "test": Numbers(30, 6)}


def shuffled():
    train = DataLoader(Numbers(0, 30), batch_size=8, shuffle=True, drop_last=True, num_workers=1)
    return {"train": train, "test": DataLoader(Numbers(30, 6), batch_size=4)}


def streamed():
    return plain() | {"train": DataLoader(Stream(), batch_size=8)}


def augmented():
    data = Numbers(0, 36, lambda image: image + paddle.rand([1]) / 2)
    return DataLoader(data, batch_size=8, shuffle=True)
