"""Models, losses and metrics as people write them in Paddle."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class Two(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 3), nn.Linear(5, 3)

    def forward(self, numbers, ids):
        return self.linear(numbers) + self.table(ids).mean(1)


class Tagger(Two):
    def forward(self, ids, tags):
        logits = self.table(ids)
        return logits, F.cross_entropy(logits, tags)


def right(logits, label):
    return (logits.argmax(1) == label).astype("float32").mean()


def rebuilt(outputs, numbers):
    return F.mse_loss(outputs, numbers)


def both(model, x):
    return model(x["numbers"], x["ids"])


JOBS = {
    "entropy": (
        Two,
        lambda model, x: nn.CrossEntropyLoss()(both(model, x), x["label"]),
        lambda model, x: right(both(model, x), x["label"]),
    ),
    "tagger": (Tagger, lambda model, x: model(x["ids"], x["tags"])[1], None),
}


def trainer(make, loss):
    paddle.seed(0)
    optimizer = paddle.optimizer.SGD(0.2, (model := make()).parameters())

    def score(function, batch):
        return function(model, {name: paddle.to_tensor(x) for name, x in batch.items()})

    def step(batch):
        optimizer.clear_grad()
        (value := score(loss, batch)).backward()
        optimizer.step()
        return float(value)

    return step, lambda *given: float(score(*given))
