"""Small models with habits that a comparison must cope with. habits_keras.py has their ports."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class Two(nn.Layer):
    """Two layers, and `between` them whatever a test is about."""

    def __init__(self, between=lambda model, x: paddle.tanh(x), **extra):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 6), nn.Linear(6, 3), between
        for name, each in extra.items():
            setattr(self, name, each)

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def branching(limit=0.0, factor=2.0):
    def between(model, x):
        if x.mean() > limit:
            return x * factor
        return paddle.tanh(x)

    return Two(between)


def branching_on_a_number():
    def between(model, x):
        largest = x.abs().max().item()
        if largest > 1e30:
            x = x * 2
        return paddle.tanh(x)

    return Two(between)


def guarded():
    def between(model, x):
        if paddle.isnan(x).any():
            raise ValueError("NaN")
        return paddle.tanh(x)

    return Two(between)


def with_a_spare():
    return Two(spare=nn.Linear(2, 2))


def deeper():
    return Two(lambda model, x: model.extra(paddle.tanh(x)), extra=nn.Linear(6, 6))


def twice(is_shared):
    one = nn.Linear(6, 6)
    other = one if is_shared else nn.Linear(6, 6)
    return Two(lambda m, x: m.other(paddle.tanh(m.one(paddle.tanh(x)))), one=one, other=other)


def drop_path(rate=0.25):
    def between(model, x):
        if not model.training:
            return x
        return x / (1 - rate) * paddle.floor(1 - rate + paddle.rand([x.shape[0], 1], x.dtype))

    return Two(between)


def noisy(deviation=0.1):
    return Two(lambda model, x: x + deviation * paddle.randn(x.shape, x.dtype))


def reversing(factor=-1.0):
    class Reverse(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return paddle.tanh(x) * 1.0

        @staticmethod
        def backward(context, gradient):
            return gradient * factor

    return Two(lambda model, x: Reverse.apply(x))


def clipping():
    return Two(lambda model, x: paddle.tanh(x / 100).clip(max=0.3))


def scaled_before():
    model = Two(lambda model, x: paddle.tanh(x))
    model.forward = lambda x: model.last(paddle.tanh(model.first(x * 3)))
    model.first.bias = None
    return model


def in_float32():
    return Two(lambda model, x: paddle.tanh(x.astype("float32")))


def counting():
    def between(model, x):
        model.calls += 1
        return paddle.tanh(x) * model.calls

    return Two(between, calls=0)


def failing():
    return Two(lambda model, x: x.no_such_method())


def compiled_otherwise():
    class Sly(nn.Layer):
        def forward(self, x):
            return paddle.tanh(x) if paddle.in_dynamic_mode() else F.sigmoid(x)

    return Two(lambda model, x: model.sly(x), sly=Sly())


class Towers(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.numbers = nn.Embedding(9, 6), nn.Linear(4, 6)
        self.left, self.right = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, numbers, ids):
        x = paddle.tanh(self.words(ids).mean(1) * self.numbers(numbers))
        return self.left(x), F.softmax(self.right(x))


class Separable(nn.Sequential):
    def __init__(self, padding=0):
        super().__init__(
            nn.Conv2D(4, 8, 3, groups=4, bias_attr=False),
            nn.Conv2D(8, 6, 1),
            nn.GroupNorm(2, 6, 1e-3),
            nn.Conv2D(6, 6, 3, padding=1, groups=2),
            nn.PReLU(6),
            nn.Conv2DTranspose(6, 2, 2 + padding, 2, padding, padding),
        )


def dropping_before_a_norm(rate):
    norm, drop = nn.LayerNorm(6, 1e-12), nn.Dropout(rate)
    return Two(lambda model, x: model.norm(model.drop(x)), norm=norm, drop=drop)


class Rotary(nn.Layer):
    """Attention whose rotary embedding turns each head's halves together, or its neighbours."""

    def __init__(self, by_halves, base=100):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(8, 8) for _ in range(4))
        self.by_halves, self.base = by_halves, base

    def forward(self, x):
        q, k, v = (
            e(x).reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3]) for e in (self.q, self.k, self.v)
        )
        scores = paddle.matmul(self.turned(q), self.turned(k), transpose_y=True)
        return self.o((F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2))

    def turned(self, x):
        angles = paddle.outer(
            paddle.arange(x.shape[2] * 1.0), self.base ** -paddle.arange(0, 1, 0.5)
        )
        a, b = (x[..., :2], x[..., 2:]) if self.by_halves else (x[..., ::2], x[..., 1::2])
        cos, sin = angles.cos(), angles.sin()
        return paddle.concat([a * cos - b * sin, a * sin + b * cos], -1)


class Halves(nn.Layer):
    """`Two`, with its first layer as two, each on half of the input. No guess pairs those."""

    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(2, 6), nn.Linear(2, 6, bias_attr=False)
        self.last = nn.Linear(6, 3)

    def forward(self, x):
        return self.last(paddle.tanh(self.low(x[:, :2]) + self.high(x[:, 2:])))


def faintly_scaled(function):
    def between(model, x):
        return x + model.scale * getattr(F, function)(x)

    model = Two(between)
    model.scale = model.create_parameter([6], default_initializer=nn.initializer.Constant(1e-9))
    return model


class Block(nn.Layer):
    def __init__(self, lacks):
        super().__init__()
        self.linear, self.relu, self.lacks = nn.Linear(4, 4), nn.ReLU(), lacks

    def forward(self, x):
        y = paddle.tanh(self.linear(x))
        y = y if self.lacks == "residual" else x + y
        return y if self.lacks == "relu" else self.relu(y)


def blocks(lacks=None):
    return nn.Sequential(Block(None), Block(lacks), Block(None))


def over_an_axis(axis):
    return nn.Sequential(nn.Linear(4, 4), nn.Softmax(axis), nn.Linear(4, 2))


def batch_norm():
    return Two(lambda model, x: model.norm(x), norm=nn.BatchNorm1D(6))


def hand_written_batch_norm(rate=0.1):
    def between(model, x):
        centre, spread = model.centre, model.spread
        if model.training:
            centre, spread = x.mean(0), x.var(0, unbiased=False)
            for stored, new in ((model.centre, centre), (model.spread, spread)):
                stored.set_value((1 - rate) * stored + rate * new.detach())
        return (x - centre) / paddle.sqrt(spread + 1e-5) * model.gain + model.offset

    model = Two(between)
    model.offset, model.gain = model.create_parameter([6]), model.create_parameter([6])
    model.register_buffer("spread", paddle.ones([6]))
    model.register_buffer("centre", paddle.zeros([6]))
    return model


def lstm():
    return Two(lambda model, x: model.lstm(x)[0][:, -1], lstm=nn.LSTM(6, 6))


def hand_written_lstm():
    """It projects all steps at once, has one bias, and orders its gates otherwise."""

    def between(model, x):
        given = model.given(x)
        hidden = memory = paddle.zeros([x.shape[0], 6])
        for step in range(x.shape[1]):
            o, g, f, i = (given[:, step] + model.carried(hidden)).chunk(4, -1)
            memory = F.sigmoid(f) * memory + F.sigmoid(i) * paddle.tanh(g)
            hidden = F.sigmoid(o) * paddle.tanh(memory)
        return hidden

    return Two(between, given=nn.Linear(6, 24), carried=nn.Linear(6, 24, bias_attr=False))


class Causal(nn.Layer):
    """It pads both ends and cuts one off, where Keras pads one."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1D(4, 4, 3, padding=2), nn.BatchNorm1D(40)
        self.last = nn.Linear(40, 2)

    def forward(self, x):
        return self.last(self.norm(F.relu(self.conv(x)[:, :, :-2]).flatten(1)))
