"""Models, losses and metrics as people write them in PyTorch."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 3), nn.Linear(5, 3)

    def forward(self, numbers, ids):
        return self.linear(numbers), self.table(ids).mean(1)


def weighted(outputs, label, weights, share):
    each = F.cross_entropy(outputs[0] + outputs[1], label, reduction="none")
    return (each * weights).sum() / weights.sum() + share * outputs[1].pow(2).mean()


def right(outputs, label):
    return (outputs[0].argmax(1) == label).sum().item() / len(label)


def dice(outputs, label):
    chances, wanted = (outputs[0] + outputs[1]).softmax(1), F.one_hot(label, 3)
    return 1 - ((2 * (chances * wanted).sum(0) + 1) / ((chances + wanted).sum(0) + 1)).mean()


class Paired(Two):
    def forward(self, numbers, ids):
        a, b = super().forward(numbers, ids)
        return F.cross_entropy(a @ b.T, torch.arange(len(a)))


@dataclass
class Tagged:
    loss: torch.Tensor
    logits: torch.Tensor


class Tagger(Two):
    def forward(self, tags=None, *, ids, seen):
        logits = self.table(ids) * seen[..., None]
        return Tagged(F.cross_entropy(logits.view(-1, 3), tags.view(-1)), logits)


class Warming:
    def __init__(self):
        self.steps = 0

    def __call__(self, outputs, label):
        self.steps += 1
        return dice(outputs, label) * min(1, self.steps / 1000)


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


def unreduced(outputs, label):
    return F.cross_entropy(outputs[0], label, reduction="none")


def too_few(outputs, label):
    return F.cross_entropy(outputs[0][:, :2], label)


def in_numpy(outputs, label):
    return float((outputs[0].detach().numpy().argmax(1) == label.numpy()).mean())


def bert():
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(vocab_size=9, num_hidden_layers=1, num_labels=3, **sizes, **rates)
    return BertForTokenClassification(config)


def entropy(logits, label):
    return F.cross_entropy(logits, label)


def both(model, x):
    return model(x["numbers"], x["ids"])


JOBS = {
    "weighted": (
        Two,
        lambda model, x: weighted(both(model, x), x["label"], x["weights"], 0.5),
        lambda model, x: right(both(model, x), x["label"]),
    ),
    "dice": (Two, lambda model, x: dice(both(model, x), x["label"]), None),
    "paired": (Paired, both, None),
    "tagger": (Tagger, lambda model, x: model(x["tags"], ids=x["ids"], seen=x["seen"]).loss, None),
    "bert": (bert, lambda model, x: model(x["ids"], x["seen"], labels=x["tags"]).loss, None),
    "second": (
        Two,
        lambda model, x: F.cross_entropy(both(model, x)[1], x["label"]),
        lambda model, x: right(both(model, x), x["label"]),
    ),
}


def trainer(make, loss):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := make()).parameters(), 0.2)

    def score(function, batch):
        return function(model, {name: torch.tensor(x) for name, x in batch.items()})

    def step(batch):
        optimizer.zero_grad()
        (value := score(loss, batch)).backward()
        optimizer.step()
        return value.item()

    return step, lambda *given: float(torch.as_tensor(score(*given)).detach())
