"""Datasets as PyTorch's users write them. Example n holds n in every value of its input."""

import itertools

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)


class Numbers(Dataset):
    classes = ["ant", "bee", "cow"]

    def __init__(self, first, count, transform=None):
        self.first, self.count, self.transform = first, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, idx):
        sample = torch.full((2, 4), float(self.first + idx))
        if self.transform:
            sample = self.transform(sample)
        return sample, (self.first + idx) % 3


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (Numbers(0, 30)[n] for n in range(first, 30, step))


def jitter(sample):
    return sample + torch.rand(()) / 2


def loaded(dataset, **options):
    options = {"batch_size": 8, "drop_last": True} | options
    return {"train": DataLoader(dataset, **options), "test": DataLoader(Numbers(30, 6), 4)}


def plain():
    return {"train": Numbers(0, 30), "test": Numbers(30, 6)}


def shuffled():
    return loaded(Numbers(0, 30), shuffle=True, num_workers=2)


def collated():
    return loaded(Numbers(0, 30), shuffle=True, collate_fn=lambda batch: default_collate(batch))


def zipped():
    return loaded(Numbers(0, 30), collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


def sampled():
    return loaded(Numbers(0, 50), sampler=SubsetRandomSampler(range(30)))


def streamed():
    return loaded(Stream(), num_workers=2)


def wrapped():
    class OnDevice:
        def __init__(self, loader):
            self.loader = loader

        def __len__(self):
            return len(self.loader)

        def __iter__(self):
            return ((x.to("cpu"), y.to("cpu")) for x, y in self.loader)

    return {k: OnDevice(v) for k, v in loaded(Numbers(0, 30), batch_size=2, shuffle=True).items()}


def passed_on():
    def batches(loader):
        for x, y in loader:
            yield x * 1, y

    return {k: batches(v) for k, v in loaded(Numbers(0, 30), batch_size=6).items()}


def augmented():
    return DataLoader(Numbers(0, 36, jitter), batch_size=8, shuffle=True)


def halved():
    train, test = random_split(Numbers(0, 36, jitter), [30, 6])
    return {"train": train, "test": test}


def mixed():
    def mix(batch):
        x, y = default_collate(batch)
        return torch.lerp(x, x.roll(1, 0), torch.rand(())), y

    return loaded(Numbers(0, 30), collate_fn=mix)


def weighted():
    return loaded(Numbers(0, 30), sampler=WeightedRandomSampler([1.0] * 30, 30))


def sequences(batch_first=True):
    def collate(batch):
        ids, labels = zip(*batch, strict=True)
        return pad_sequence(ids, batch_first=batch_first), torch.tensor(labels)

    def loader(lengths):
        rows = [(torch.arange(n).flip(0), n % 2) for n in lengths]
        return DataLoader(rows, batch_size=2, shuffle=True, collate_fn=collate)

    return {"train": loader([2, 5, 3, 4]), "test": loader([6])}


def endless():
    return itertools.cycle(DataLoader(TensorDataset(torch.zeros(4, 2)), batch_size=2))
