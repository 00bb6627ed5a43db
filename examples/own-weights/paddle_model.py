"""Stands in for your own Paddle model. Running it saves model.pdparams, untrained."""

import paddle
from paddle import nn

model = nn.Sequential(
    ("stem", nn.Conv2D(1, 4, 3)),
    ("norm", nn.BatchNorm2D(4, momentum=0.99, epsilon=1e-3)),
    ("relu1", nn.ReLU()),
    ("mix", nn.Conv2D(4, 8, 3, stride=2, groups=4)),
    ("pool", nn.MaxPool2D(2)),
    ("flatten", nn.Flatten()),
    ("dropout", nn.Dropout(0.2)),
    ("hidden", nn.Linear(8 * 6 * 6, 16)),
    ("relu2", nn.ReLU()),
    ("head", nn.Linear(16, 10)),
)

if __name__ == "__main__":
    paddle.save(model.state_dict(), "model.pdparams")
