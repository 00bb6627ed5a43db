"""Models as users write them in Paddle, for 3×8×8 images."""

import paddle
from paddle import nn
from paddle.nn import functional


class Branches(nn.Layer):
    def __init__(self, classes, dropout=0.3):
        super().__init__()
        self.stem = nn.Conv2D(3, 8, 3, padding=1)
        self.stem.weight.stop_gradient = self.stem.bias.stop_gradient = True
        self.norm = nn.BatchNorm2D(8, momentum=0.75)
        self.left = nn.Conv2D(8, 8, 3, stride=2, padding=1, groups=8)
        self.gate = nn.Conv2D(8, 8, 1)
        self.scaled = nn.Conv2D(8, 8, 1, weight_attr=nn.initializer.Constant(0))
        self.layer_norm = nn.LayerNorm(8)
        decayed = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.02))
        self.tied = nn.Linear(8, 8, weight_attr=decayed)
        self.dropout, self.channels = nn.Dropout(dropout), nn.Dropout2D(dropout)
        self.head = nn.Linear(128, classes)

    def forward(self, images):
        x = self.norm(self.stem(images))
        left = functional.gelu(self.left(x))
        gate = functional.sigmoid(self.gate(left.mean((2, 3), keepdim=True)))
        a, b = paddle.split(left * gate + self.scaled(functional.max_pool2d(x, 2)), 2, 1)
        x = self.layer_norm(self.channels(paddle.concat([b, a], 1)).transpose((0, 2, 3, 1)))
        top, middle, low, _ = x.unbind(1)
        x = paddle.stack([low, top, top, middle], 1)
        x = self.tied(functional.silu(self.tied(x)))
        return functional.softmax(self.head(self.dropout(x.flatten(1))))


class Unsupported(nn.Layer):
    def forward(self, images):
        x = paddle.erfinv(images.mean((2, 3)))  # first
        return paddle.i0(x)  # second


class Branching(nn.Layer):
    def forward(self, images):
        if images.mean() > 0.5:  # decides
            images = images * 2
        return images.mean((2, 3))
