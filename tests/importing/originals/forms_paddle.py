"""Paddle's layers and functions, each with the shape of an example and a maker of a model.

`smooth` marks a form that ties make singular, and `mixes` one that works across the batch.
"""

import paddle
from paddle import geometric, nn
from paddle.nn import functional as F

ROW, LINE, MAP, VOLUME = (6,), (4, 7), (4, 5, 6), (2, 4, 5, 3)


class Form(nn.Layer):
    """Joins all that a function of the input and of some layers gives."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.LayerList(layers)

    def forward(self, x):
        results = paddle.utils.flatten(self.function(x, *self.layers))
        return paddle.concat([y.astype(x.dtype).reshape([x.shape[0], -1]) for y in results], 1)


def model(name):
    return FORMS[name][1]()


def of(shape, function, make=tuple):
    return shape, lambda: Form(function, *make())


def each(shape, make):
    return of(shape, lambda x, *layers: [layer(x) for layer in layers], make)


def ids(x, count):
    """Make whole numbers below `count` from the data."""
    return (x.detach().abs() * 7.3).astype("int64") % count


def order(x):
    return x.detach().argsort(-1, stable=True)


def lengths(x, most):
    return ids(x.flatten(1)[:, 0], most) + 1


def fixed(*values):
    return paddle.to_tensor(values)


def by_example(results):
    y, *states = paddle.utils.flatten(results)
    return y, [e.transpose([1, 0, 2]) if e.ndim == 3 else e for e in states]


def recurrent(kind, has_lengths=False, **options):
    def function(x, layer):
        return by_example(layer(x, sequence_length=lengths(x, 4) if has_lengths else None))

    return of(LINE, function, lambda: [kind(7, 3, **options)])


def started(x, lstm, gru):
    h, c = x[:, :2, :3].transpose([1, 0, 2]), x[:, 2:, 3:6].transpose([1, 0, 2])
    y, state = lstm(x.transpose([1, 0, 2]), (h, c), lengths(x, 4))
    return by_example((y.transpose([1, 0, 2]), state)), by_example(gru(x, h))


class OwnCell(nn.RNNCellBase):
    state_shape = (3,)

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(10, 3)

    def forward(self, x, h):
        h = F.dropout(self.mix(paddle.concat([x, h], 1)).sin(), 0.25, training=self.training)
        return h * 2, h


def stepped(x, cell):
    state = None
    for step in range(x.shape[1]):
        y, state = cell(x[:, step], state)
    return y


def attended(x, attention):
    seen = (paddle.arange(4) < lengths(x, 4).unsqueeze(1)).unsqueeze([1, 2])
    return attention(x, attn_mask=seen), attention(x[:, :2], x, x)


def scaled(x):
    q = x.reshape([0, 4, 2, 15])
    return (
        F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=True),
        F.scaled_dot_product_attention(q, q.sin(), q.cos(), x[:, :2, :4, :4]),
    )


def unpooled(x, pool, unpool):
    y, mask = pool(x)
    return mask, unpool(y, mask)


def sampled(x, mode, paddings=("zeros", "border"), rank=2):
    grid = x.flatten(1)[:, : 6 * rank].reshape([0, *[1] * (rank - 2), 2, 3, rank])
    return [F.grid_sample(x, grid, mode, p, aligned) for p in paddings for aligned in (True, False)]


def transformed(x, layer):
    """A spatial transformer starts as an identity, which reads each pixel on a kink."""
    theta = layer(x.flatten(1)).reshape([-1, 2, 3]) + paddle.eye(2, 3)
    return [
        F.grid_sample(x, F.affine_grid(theta, x.shape, e), align_corners=e) for e in (True, False)
    ]


def sliced_into(x):
    y = x * 1
    y[:, 1] = 0.5
    y[:, ::2, 1:4] = x[:, :2, 4:] * 3
    y[..., -1] += x[:, :, 0]
    y[:, None, 0, ::-3] = x[:, None, 1, :3]
    return y


def indexed_into(x):
    y = x * 1
    y[:, [0, 2]] = x[:, 2:] * 2
    y[paddle.arange(x.shape[0]), ids(x[:, 0, 0], 4)] = x[:, 1] * 3
    return y


def masked_into(x):
    y = x * 1
    y[x > 0.7] = 0.25
    return y


def filled(x):
    y, waves = paddle.zeros(x.shape, x.dtype), paddle.zeros([7], x.dtype)
    waves[::2] = paddle.arange(4, dtype=x.dtype).sin()
    for row in range(3):
        y[:, row] = x[:, row + 1] * waves
    return y


def in_place(x):
    y = x * 1
    y.add_(x.sin())
    y.scale_(2.0)
    return y, F.relu_(x * 2), (x * 3).unsqueeze_(1)


def messages(x):
    nodes, source, target = x.transpose([1, 0, 2]), fixed(0, 1, 2, 0, 3), fixed(1, 2, 1, 0, 1)
    found = [geometric.send_u_recv(nodes, source, target, e) for e in ("sum", "mean", "max", "min")]
    found.append(edges := geometric.send_uv(nodes, nodes.sin(), source, target, "mul"))
    found.append(geometric.send_ue_recv(nodes, edges, source, target, "add", "sum", 3))
    return [e.transpose([1, 0, 2]) for e in found]


def segments(x):
    pools = (geometric.segment_sum, geometric.segment_mean)
    pools += (geometric.segment_max, geometric.segment_min)
    rows = x.transpose([1, 0, 2])
    return [pool(rows, fixed(0, 0, 2, 2)).transpose([1, 0, 2]) for pool in pools]


def joined_graphs(x):
    """The batch's graphs become one, as a graph library makes them."""
    first = paddle.arange(x.shape[0]).unsqueeze(1) * 4
    source, target = ((ids(x[:, n], 4) + first).flatten() for n in range(2))
    nodes = geometric.send_u_recv(x.reshape([-1, 7]), source, target)
    return geometric.segment_mean(nodes, first.tile([1, 4]).flatten() // 4)


def transcribed(x, **options):
    labels, steps = (ids(x[:, :3, 0], 3) + 1).astype("int32"), ids(x[:, 0, 1], 3) + 5
    logits = x.transpose([1, 0, 2])
    return F.ctc_loss(logits, labels, steps, lengths(x, 3), reduction="none", **options)


def stepless(x):
    """On the zeros that a model is first tried on, no sequence has a step."""
    steps, labels = (
        (x[:, :, 0].abs().sum(1) > 0).astype("int64") * 7,
        paddle.ones([x.shape[0], 2], "int32"),
    )
    return F.ctc_loss(x.transpose([1, 0, 2]), labels, steps, steps // 7, reduction="none")


def clusters(is_registered):
    """Paddle's layer keeps its clusters' weights in a list, where no optimizer finds them."""
    layer = nn.AdaptiveLogSoftmaxWithLoss(6, 8, [3, 5], div_value=2.0)
    for number, weight in enumerate(
        paddle.utils.flatten(layer.tail_weights) if is_registered else ()
    ):
        layer.add_parameter(f"tail{number}", weight)
    return layer


def clustered(x, layer):
    return layer(x, ids(x[:, 0], 8))[0]


class Codebook(nn.Layer):
    """A vector quantiser whose codes are moving averages."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", paddle.randn([3, 6]))
        self.register_buffer("counts", paddle.ones([3]))

    def forward(self, x):
        nearest = ((x.unsqueeze(1) - self.codes) ** 2).sum(-1).argmin(1)
        chosen = self.codes[nearest]
        if self.training:
            with paddle.no_grad():
                hits = F.one_hot(nearest, 3).astype(x.dtype)
                self.counts.scale_(0.9).add_(hits.sum(0) * 0.1)
                means = paddle.matmul(hits, x, transpose_x=True) / (self.counts.unsqueeze(1) + 1)
                paddle.assign(self.codes * 0.9 + means * 0.1, self.codes)
        return x + (chosen - x).detach() + self.counts.sum() * x


class Average(nn.Layer):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("average", paddle.zeros([6]))

    def forward(self, x):
        if self.training:
            new = self.average * 0.5 + x.detach().mean(0) * 0.5
            if self.how == "attribute":
                self.average = new
            elif self.how == "slice":
                self.average[:] = new
            elif self.how == "copy":
                self.average.copy_(new, False)
            else:
                self.average.set_value(new)
        return x.sin() - self.average


class WarmUp(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", paddle.zeros([1], "int64"))
        self.register_buffer("order", fixed(2, 0, 1))

    def forward(self, x):
        if self.training:
            self.steps += 1
        return x.index_select(self.order, 1) * (self.steps.astype(x.dtype) / 4).clip(max=1)


def bounded(x, layer):
    with paddle.no_grad():
        layer.weight.clip_(-0.3, 0.3)
    return layer(x)


def taught(x, student, teacher):
    with paddle.no_grad():
        wanted = teacher(x).tanh() + student(x)
    return student(x) * wanted


def branching(x):
    return x * 2 if x.sum() > 0 else x


FORMS = {
    "conv1d": each(
        LINE,
        lambda: [
            nn.Conv1D(4, 6, 3, 2, 1, groups=2),
            nn.Conv1D(4, 2, 2, padding="same"),
            nn.Conv1D(7, 2, 2, padding=[1, 0], dilation=2, data_format="NLC"),
            nn.Conv1D(4, 4, 3, padding=1, padding_mode="circular", groups=4),
        ],
    ),
    "conv3d": each(
        VOLUME,
        lambda: [
            nn.Conv3D(2, 4, 2, (1, 2, 1), (1, 0, 1), groups=2),
            nn.Conv3D(2, 2, 2, 2, "same"),
            nn.Conv3D(3, 2, 2, 1, [1, 0, 0, 1, 2, 0], (1, 2, 1), data_format="NDHWC"),
            nn.Conv3D(2, 2, 3, padding=1, padding_mode="reflect", groups=2),
        ],
    ),
    "transposed 1d": each(
        LINE, lambda: [nn.Conv1DTranspose(4, 2, 3, 2, 1, 1), nn.Conv1DTranspose(4, 4, 2, groups=2)]
    ),
    "transposed 2d": each(
        MAP,
        lambda: [
            nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2),
            nn.Conv2DTranspose(4, 4, 2, 2, groups=4),
            nn.Conv2DTranspose(4, 2, 3, 2, "same"),
            nn.Conv2DTranspose(6, 2, 2, 1, [1, 0, 0, 1], dilation=2, data_format="NHWC"),
        ],
    ),
    "transposed 3d": each(
        VOLUME,
        lambda: [
            nn.Conv3DTranspose(2, 3, 2, 2),
            nn.Conv3DTranspose(2, 4, 3, (1, 2, 1), 1, groups=2),
        ],
    ),
    "pool 1d": each(
        LINE,
        lambda: [
            *(nn.MaxPool1D(2, ceil_mode=True), nn.AvgPool1D(3, 2, 1, exclusive=False)),
            *(nn.AdaptiveAvgPool1D(3), nn.AdaptiveMaxPool1D(3)),
        ],
    ),
    "pool 3d": each(
        VOLUME,
        lambda: [
            *(nn.MaxPool3D(2, ceil_mode=True), nn.MaxPool3D(3, 2, 1), nn.AvgPool3D(2, 2, "same")),
            *(nn.AvgPool3D(3, 2, 1, exclusive=False), nn.AvgPool3D(2, data_format="NDHWC")),
            *(nn.AdaptiveAvgPool3D((3, 2, 1)), nn.AdaptiveAvgPool3D(1)),
        ],
    ),
    "adaptive max 3d": each(VOLUME, lambda: [nn.AdaptiveMaxPool3D((3, 2, 2))]),
    "masks": each(
        MAP,
        lambda: [
            nn.MaxPool2D(3, 2, 1, return_mask=True),
            nn.MaxPool2D(2, return_mask=True, ceil_mode=True),
            nn.AdaptiveMaxPool2D((3, 4), return_mask=True),
        ],
    ),
    "unpool 1d": of(LINE, unpooled, lambda: [nn.MaxPool1D(2, return_mask=True), nn.MaxUnPool1D(2)]),
    "unpool 2d": of(
        MAP, unpooled, lambda: [nn.MaxPool2D(3, 1, return_mask=True), nn.MaxUnPool2D(3, 1)]
    ),
    "unpool 3d": of(
        VOLUME,
        unpooled,
        lambda: [nn.MaxPool3D(2, return_mask=True), nn.MaxUnPool3D(2, output_size=VOLUME[1:])],
    ),
    "smooth power pool": each(MAP, lambda: [nn.LPPool2D(2, 2), nn.LPPool2D(4, 3, 2, 1)]),
    "refused pool": each(MAP, lambda: [nn.FractionalMaxPool2D(3, random_u=0.3)]),
    "lstm": recurrent(nn.LSTM),
    "lstm, stacked": recurrent(nn.LSTM, True, num_layers=2, direction="bidirect"),
    "lstm, dropout": recurrent(nn.LSTM, True, num_layers=3, direction="bidirect", dropout=0.25),
    "lstm, projected": recurrent(nn.LSTM, True, proj_size=2),
    "gru": recurrent(nn.GRU, True, num_layers=2, direction="bidirect"),
    "gru, dropout": recurrent(nn.GRU, num_layers=2, dropout=0.5),
    "rnn": recurrent(nn.SimpleRNN, True, direction="bidirect"),
    "rnn, relu": recurrent(nn.SimpleRNN, num_layers=2, activation="relu"),
    "initial states": of(
        LINE, started, lambda: [nn.LSTM(7, 3, 2, time_major=True), nn.GRU(7, 3, 1, "bidirect")]
    ),
    "cells": of(
        LINE,
        lambda x, *layers: [e(x, sequence_length=lengths(x, 4)) for e in layers],
        lambda: [
            nn.BiRNN(nn.LSTMCell(7, 3), nn.LSTMCell(7, 3)),
            nn.RNN(nn.GRUCell(7, 3)),
            nn.RNN(nn.SimpleRNNCell(7, 2)),
        ],
    ),
    "stock cells": each(
        LINE,
        lambda: [
            nn.BiRNN(nn.LSTMCell(7, 3), nn.LSTMCell(7, 3)),
            nn.RNN(nn.GRUCell(7, 3), True),
            nn.RNN(nn.SimpleRNNCell(7, 2, "relu")),
        ],
    ),
    "own cell": each(LINE, lambda: [nn.RNN(OwnCell(), is_reverse=True)]),
    "own loop": of(LINE, stepped, lambda: [nn.LSTMCell(7, 3)]),
    "norms 1d": each(
        LINE,
        lambda: [
            nn.InstanceNorm1D(4),
            nn.GroupNorm(2, 4),
            nn.BatchNorm1D(4),
        ],
    ),
    "norms 3d": each(
        VOLUME,
        lambda: [
            *(nn.InstanceNorm3D(2, weight_attr=False, bias_attr=False), nn.GroupNorm(1, 2)),
            *(nn.BatchNorm3D(2), nn.BatchNorm3D(3, data_format="NDHWC"), nn.LayerNorm([5, 3])),
        ],
    ),
    "old batch norm": each(MAP, lambda: [nn.BatchNorm(4, act="relu")]),
    "local response": each(MAP, lambda: [nn.LocalResponseNorm(3, 0.1), nn.LocalResponseNorm(2)]),
    "weight norm": each(
        LINE,
        lambda: [
            nn.utils.weight_norm(nn.Conv1D(4, 3, 2)),
            *(nn.utils.weight_norm(nn.Linear(7, 3), dim=dim) for dim in (1, None)),
        ],
    ),
    "spectral layer": of(
        ROW,
        lambda x, e, norm: x @ norm(e.weight),
        lambda: [nn.Linear(6, 3), nn.SpectralNorm([6, 3], 1, 2)],
    ),
    "spectral hook": each(
        LINE, lambda: [nn.utils.spectral_norm(e) for e in (nn.Linear(7, 3), nn.Conv1D(4, 3, 2))]
    ),
    "mixes codebook": (ROW, Codebook),
    **{
        f"average by {how}": (ROW, lambda how=how: Average(how))
        for how in ("attribute", "slice", "copy", "value")
    },
    "bounded weight": of(ROW, bounded, lambda: [nn.Linear(6, 3)]),
    "no gradient": of(ROW, taught, lambda: [nn.Linear(6, 3), nn.Linear(6, 3)]),
    "counter": (ROW, WarmUp),
    "attention": of((4, 6), attended, lambda: [nn.MultiHeadAttention(6, 2, 0.25)]),
    "transformer": of(
        (4, 6),
        lambda x, e: e(x, x.sin(), tgt_mask=e.generate_square_subsequent_mask(4)),
        lambda: [nn.Transformer(6, 2, 1, 1, 8, activation="gelu")],
    ),
    "scaled attention": of(MAP, scaled),
    "resize 1d": of(
        LINE,
        lambda x: [
            F.interpolate(x, [10], None, "linear", e, data_format="NCW") for e in (True, False)
        ],
    ),
    "resize 2d": of(
        MAP,
        lambda x: [
            F.interpolate(x, scale_factor=1.5, mode=e) for e in ("nearest", "bilinear", "bicubic")
        ],
    ),
    "resize 3d": of(
        VOLUME,
        lambda x: [
            F.interpolate(x, [3, 7, 4], mode="trilinear", align_mode=1),
            F.interpolate(x, scale_factor=2, mode="nearest", data_format="NDHWC"),
        ],
    ),
    "unfold": each(MAP, lambda: [nn.Unfold([2, 3], [2, 1], [1, 0, 2, 1], [1, 2])]),
    "fold": each((8, 12), lambda: [nn.Fold([4, 5], 2), nn.Fold([5, 6], 2, 1, 1, 2)]),
    "grid sample": of(MAP, lambda x: sampled(x, "bilinear")),
    "nearest sample": of(MAP, lambda x: sampled(x, "nearest")),
    "smooth reflected sample": of(MAP, lambda x: sampled(x, "bilinear", ["reflection"])),
    "grid sample 3d": of(VOLUME, lambda x: sampled(x, "bilinear", ["zeros"], 3)),
    "spatial transformer": of(
        MAP, transformed, lambda: [nn.Linear(120, 6, nn.initializer.Constant(0))]
    ),
    "affine grid": of(
        MAP,
        lambda x: [
            F.affine_grid(x[:, 0, :2, :3], x.shape),
            F.affine_grid(x[:, 0, :3, :4], [x.shape[0], 1, 2, 3, 2], align_corners=False),
        ],
    ),
    "shuffles": each(
        (4, 2, 4),
        lambda: [
            *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.Maxout(2)),
            *(
                nn.PixelShuffle(2, "NHWC"),
                nn.PixelUnshuffle(2, "NHWC"),
                nn.ChannelShuffle(2, "NHWC"),
            ),
        ],
    ),
    "pads": each(
        LINE, lambda: [nn.Pad1D([1, 2], "reflect"), nn.ZeroPad1D(1), nn.ReplicationPad1D([2, 0])]
    ),
    "activations": each(
        ROW,
        lambda: [
            *(nn.CELU(0.5), nn.Hardshrink(), nn.Hardtanh(), nn.Softshrink(), nn.Softsign()),
            *(nn.Tanhshrink(), nn.ThresholdedReLU(), nn.GLU(), nn.LogSigmoid(), nn.Mish()),
            nn.Unflatten(1, [2, 3]),
        ],
    ),
    "swiglu": of(ROW, lambda x: [F.swiglu(x), F.swiglu(x, x.cos()), paddle.stanh(x)]),
    "pairs": of(
        ROW,
        lambda x, *layers: [e(x, x.cos()) for e in layers],
        lambda: [nn.Bilinear(6, 6, 2), nn.CosineSimilarity(), nn.PairwiseDistance()],
    ),
    "mixes dropouts": each(
        MAP,
        lambda: [nn.Dropout2D(), nn.AlphaDropout(), nn.FeatureAlphaDropout(), nn.Dropout(axis=1)],
    ),
    "rrelu": each(ROW, lambda: [nn.RReLU()]),
    "normal": of(
        ROW,
        lambda x: [x * paddle.randn(x.shape), x + paddle.randn_like(x), paddle.normal(x, x.exp())],
    ),
    "mixes shared draw": of(ROW, lambda x: x * paddle.normal(1.0, 2.0, [6]) + paddle.rand([1])),
    "mixes other draws": of(
        ROW,
        lambda x: [
            x * paddle.bernoulli(F.sigmoid(x).detach()),
            x * paddle.randint(2, 9, x.shape).astype(x.dtype),
            x[paddle.randperm(x.shape[0])],
            paddle.multinomial(x.exp(), 3, True),
        ],
    ),
    "filled draws": of(
        ROW, lambda x: [x * paddle.empty_like(x).uniform_(), x * paddle.zeros_like(x).normal_()]
    ),
    "gumbel": of(ROW, lambda x: [F.gumbel_softmax(x, 0.5), F.gumbel_softmax(x, hard=True)]),
    "gathers": of(
        LINE,
        lambda x: [
            x.gather(fixed(3, 0, 3), 2),
            x.index_select(fixed(1, 1), 1),
            x.take_along_axis(ids(x[:, :, :2], 7), 2),
            x[:, 0].index_sample(ids(x[:, 1], 7)),
            x.gather_nd(paddle.stack([paddle.arange(x.shape[0]), ids(x[:, 0, 0], 4)], 1)),
        ],
    ),
    "indexing": of(
        LINE,
        lambda x: [
            *(x[:, [0, -1]], x[:, [0, 2], [1, 3]], x[:, ::-1, None, 1::2]),
            x[paddle.arange(x.shape[0]), lengths(x, 4) - 1],
        ],
    ),
    "put along": of(
        LINE,
        lambda x: [
            x.put_along_axis(order(x)[:, :, :2], x[:, :, 3:5].cos(), 2),
            x.put_along_axis(ids(x[:, :, :3], 7), x[:, :, 3:6].cos(), 2, "add"),
            x.put_along_axis(ids(x[:, :, :1], 7), 1.0, 2),
        ],
    ),
    "put along, repeated": of(ROW, lambda x: x.put_along_axis(ids(x, 3), x.cos(), 1)),
    **{
        f"smooth put along, {how} {own}": of(
            ROW, lambda x, how=how, own=own: x.put_along_axis(ids(x, 3), x.cos(), 1, how, own)
        )
        for how in ("add", "mul", "mean", "amax", "amin")
        for own in (True, False)
    },
    "scatters": of(
        ROW,
        lambda x: [
            paddle.scatter(x.T, fixed(4, 1), x.T[:2].cos()).T,
            paddle.scatter(x.T, fixed(4, 1, 4), x.T[:3].cos()).T,
            paddle.scatter(x.T, fixed(4, 1, 4), x.T[:3].cos(), overwrite=False).T,
            paddle.scatter_nd_add(x.T, fixed([1], [3], [1]), x.T[:3].cos()).T,
        ],
    ),
    "index writes": of(
        LINE,
        lambda x: [
            paddle.index_add(x, fixed(1, 3, 1), 2, x[:, :, :3].cos()),
            paddle.index_fill(x, fixed(0, 2), 1, 2.0),
            x.index_put((paddle.arange(x.shape[0]), ids(x[:, 0, 0], 4)), x[:, 0].cos(), True),
        ],
    ),
    "slice assignment": of(LINE, sliced_into),
    "index assignment": of(LINE, indexed_into),
    "mask assignment": of(LINE, masked_into),
    "in place": of(ROW, in_place),
    "messages": of(LINE, messages),
    "segments": of(LINE, segments),
    "mixes joined graphs": of(LINE, joined_graphs),
    "running": of(
        LINE, lambda x: [x.cumsum(1), x.cumprod(2), x.logcumsumexp(-1), ids(x, 3).cumsum(2)]
    ),
    "running extremes": of(LINE, lambda x: [paddle.cummax(x, 2), paddle.cummin(x, 1)]),
    "sorting": of(
        LINE, lambda x: [x.sort(1), x.sort(2, True, True), x.argsort(2), x.argsort(1, True)]
    ),
    "smooth top": of(LINE, lambda x: [x.topk(3), x.topk(2, 1, False)]),
    "smooth ranks": of(
        LINE, lambda x: [x.kthvalue(2), x.median(1), x.median(2, mode="min"), x.quantile(0.3, 2)]
    ),
    "extremes": of(LINE, lambda x: [*paddle.compat.max(x, 1), *paddle.compat.min(x, 2, True)]),
    "mixes sorted batch": of(ROW, lambda x: [x.sort(0), x.cumsum(0), x[x[:, 0].argsort()]]),
    "ctc": of((7, 4), transcribed),
    "ctc, no steps": of((7, 4), stepless),
    "ctc, by times": of((7, 4), lambda x: transcribed(x, norm_by_times=True)),
    "ctc, unaligned": of(
        (7, 4),
        lambda x: F.ctc_loss(
            x.transpose([1, 0, 2]),
            (ids(x[:, :3, 0], 3) + 1).astype("int32"),
            lengths(x, 4),
            lengths(x[:, 1:], 3),
            reduction="none",
        ),
    ),
    "hierarchical sigmoid": of(
        ROW, lambda x, e: e(x, ids(x[:, :1], 5)), lambda: [nn.HSigmoidLoss(6, 6)]
    ),
    "adaptive softmax": of(ROW, clustered, lambda: [clusters(is_registered=True)]),
    "refused clusters": of(ROW, clustered, lambda: [clusters(is_registered=False)]),
    "multi-label margin": of(
        ROW,
        lambda x: F.multi_label_margin_loss(
            x, paddle.concat([ids(x[:, :1], 6), ids(x[:, 1:], 7) - 1], 1), "none"
        ),
    ),
    "transducer": of(
        MAP,
        lambda x: F.rnnt_loss(
            x,
            (ids(x[:, :, 0, 0], 5) + 1).astype("int32"),
            lengths(x, 4).astype("int32"),
            lengths(x[:, 1:], 4).astype("int32"),
            reduction="none",
        ),
    ),
    "smooth moments": of(
        LINE, lambda x: [x.var(1), x.std([1, 2], False), x.nansum(1), x.nanmean(2)]
    ),
    "smooth norms": of(
        LINE,
        lambda x: [
            *(paddle.linalg.norm(x, p, 2) for p in (1, 3, float("inf"), -float("inf"))),
            *(paddle.linalg.norm(x, "fro", [1, 2]), paddle.cdist(x, x.cos())),
        ],
    ),
    "products": of(
        ROW,
        lambda x, e: [
            *(paddle.addmm(e.bias, x, e.weight, 0.5, 2.0), x.mv(e.weight[:, 0])),
            *(paddle.cross(x[:, :3], x[:, 3:], 1), paddle.tensordot(x, e.weight, 1)),
            paddle.baddbmm(x[:, None], x[:, None], x[:, None] * x[..., None]),
            paddle.outer(x[:, 0], e.bias),
        ],
        lambda: [nn.Linear(6, 2)],
    ),
    "diagonals": of(
        LINE,
        lambda x: [
            x.diagonal(1, 1, 2),
            x.trace(-1, 1, 2),
            paddle.diag_embed(x[:, 0]),
            x[:, 0, :4] @ paddle.diag(paddle.ones([4])),
        ],
    ),
    "arithmetic": of(
        ROW,
        lambda x: [
            *(x % 0.75, ids(x, 9) // 2, (ids(x, 9) - 4) // 2, x.trunc(), x.frac(), x.asinh()),
            *(paddle.lerp(x, x.cos(), 0.25), paddle.atan2(x, x.cos()), (x.tanh() / 2).atanh()),
            *((x.exp() + 1).acosh(), paddle.logit(F.sigmoid(x), 0.3), paddle.fmax(x, x.flip(1))),
            *(paddle.fmin(x, x.flip(1)), paddle.logaddexp(x, -x), paddle.nan_to_num(x)),
            *(paddle.logical_xor(x > 0, x < 1), (x > 0) ^ (x < 1)),
        ],
    ),
    "shapes": of(
        LINE,
        lambda x: [
            *(x.unstack(1), x.chunk(2, 1), x.repeat_interleave(2, 1), x.moveaxis(1, 2)),
            *(x.repeat_interleave(fixed(1, 0, 2, 1), 1), paddle.broadcast_tensors([x, x[:, :1]])),
            *(x.rot90(1, [1, 2]), x.diff(), paddle.crop(x, [-1, 2, 3], [0, 1, 2])),
        ],
    ),
    "temporal shift": of(MAP, lambda x: F.temporal_shift(x.reshape([-1, 5, 2, 3]), 4)),
    "triangles": of(
        LINE,
        lambda x: [
            *(x[:, e[0], e[1]] for e in (paddle.triu_indices(4, 7, 1), paddle.tril_indices(4, 7))),
            x * paddle.ones([4, 7], x.dtype).fill_diagonal_(0),
        ],
    ),
    "gamma": of(ROW, lambda x: [x.exp().lgamma(), x.exp().digamma(), paddle.gammaln(x * x + 1)]),
    "closeness": of(
        ROW, lambda x: [paddle.isclose(x, x.round(), atol=0.1), x * paddle.dist(x, x.cos())]
    ),
    "from the end": of(
        ROW,
        lambda x: [x.take_along_axis(ids(x, 6) - 3, 1), paddle.arange(6.0)[ids(x, 6) - 3] * x],
    ),
    "filled zeros": of(LINE, filled),
    "views": of(LINE, lambda x: [x.view([x.shape[0], 28]), x.contiguous()]),
    "tables": of(
        LINE,
        lambda x: [
            *(x * paddle.linspace(0, 1, 7, x.dtype), F.sequence_mask(lengths(x, 4), 5)),
            x * paddle.meshgrid(paddle.arange(4.0), paddle.arange(7.0))[1].astype(x.dtype),
            paddle.bucketize(x, fixed(-1.0, 0.0, 0.5).astype(x.dtype)),
            x * paddle.arange(7).astype(x.dtype).exp().cumsum(0),
        ],
    ),
    "refused branch": of(ROW, branching),
    "refused selection": of(ROW, lambda x: x + x.masked_select(x >= 0).max()),
    "refused mask": of(ROW, lambda x: x.index_put((paddle.arange(6).expand_as(x) < 1,), x[:, 1])),
    "refused seed": of(ROW, lambda x: x * paddle.uniform(x.shape, x.dtype, seed=3)),
    "refused segments": of(
        ROW, lambda x: x + geometric.segment_sum(x, ids(x[:, 0], 2).sort()).sum(0)
    ),
    "refused inverse": of((3, 3), lambda x: paddle.linalg.inv(x + 9 * paddle.eye(3))),
}
