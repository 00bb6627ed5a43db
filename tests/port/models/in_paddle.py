"""Three unlike models in Paddle."""

import paddle
import paddle.nn.functional as F
from paddle import nn


class Excitation(nn.Layer):
    def __init__(self, channels):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2D(1)
        self.reduce = nn.Conv2D(channels, channels // 4, 1)
        self.expand = nn.Conv2D(channels // 4, channels, 1)

    def forward(self, x):
        return x * F.hardsigmoid(self.expand(F.relu(self.reduce(self.pool(x)))), 0.2, 0.5)


class InvertedResidual(nn.Layer):
    def __init__(self, inputs, outputs, stride, excites):
        super().__init__()
        hidden, self.is_residual = 2 * inputs, stride == 1 and inputs == outputs
        self.expand = nn.Conv2D(inputs, hidden, 1, bias_attr=False)
        self.norm1 = nn.BatchNorm2D(hidden)
        self.depthwise = nn.Conv2D(hidden, hidden, 3, stride, 1, groups=hidden, bias_attr=False)
        self.norm2 = nn.BatchNorm2D(hidden)
        self.excitation = Excitation(hidden) if excites else nn.Identity()
        self.project = nn.Conv2D(hidden, outputs, 1)

    def forward(self, x):
        y = F.hardswish(self.norm1(self.expand(x)))
        y = self.project(self.excitation(F.hardswish(self.norm2(self.depthwise(y)))))
        return x + y if self.is_residual else y


class MobileNet(nn.Layer):
    def __init__(self, classes=4):
        super().__init__()
        self.stem = nn.Conv2D(3, 4, 3, 2, 1)
        settings = [(4, 4, 1, False), (4, 8, 2, True), (8, 8, 1, True), (8, 12, 2, False)]
        self.blocks = nn.Sequential(*(InvertedResidual(*each) for each in settings))
        decay = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(1e-3))
        self.head = nn.Linear(12, classes, weight_attr=decay)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Listener(nn.Layer):
    """Convolutions over time, with channels first, and then a recurrent layer."""

    def __init__(self, classes=6):
        super().__init__()
        self.conv1 = nn.Conv1D(5, 8, 5, stride=2, padding=2)
        self.norm = nn.BatchNorm1D(8)
        self.conv2 = nn.Conv1D(8, 8, 3, padding=2, dilation=2)
        self.lstm = nn.LSTM(8, 6)
        self.head = nn.Linear(6, classes)

    def forward(self, x):
        x = F.relu(self.norm(self.conv1(x)))
        x = x + F.tanh(self.conv2(x))
        return F.log_softmax(self.head(self.lstm(x.transpose([0, 2, 1]))[0]))


class Recommender(nn.Layer):
    """Two inputs, a factorisation machine, and a tower that is called twice."""

    def __init__(self, items=30):
        super().__init__()
        self.items = nn.Embedding(items, 8)
        self.dense = nn.Linear(6, 8)
        self.tower = nn.Sequential(nn.Linear(8, 12), nn.PReLU(), nn.Dropout(0.1), nn.Linear(12, 4))
        self.scale = self.create_parameter([1], default_initializer=nn.initializer.Constant(2.0))

    def forward(self, ids, features):
        vectors = self.items(ids)
        pairs = 0.5 * (vectors.sum(1) ** 2 - (vectors**2).sum(1))
        user, item = self.tower(self.dense(features)), self.tower(pairs)
        return F.sigmoid((user * item).sum(-1, keepdim=True) * self.scale)
