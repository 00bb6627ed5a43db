"""PyTorch models that must import. Each takes 6×4 numbers, and 6 ids that are padded with 0."""

import sys

import numpy as np
import torch
from padded_rows import examples
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence

WIDTH = 5


class Model(nn.Module):
    def __init__(self, compute, *layers, **buffers):
        super().__init__()
        self.first, self.layers, self.compute = nn.Linear(4, 4), nn.ModuleList(layers), compute
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x, ids):
        return self.compute(self, self.first(x), ids).flatten(1)


def through(*layers, shape=(6, 4)):
    return Model(lambda m, x, _: nn.Sequential(*m.layers)(x.reshape(-1, *shape)), *layers)


def recurrent(kind, **options):
    def compute(m, x, _):
        is_first = options.get("batch_first")
        y, last = m.layers[0](x if is_first else x.transpose(0, 1))
        states = (e.transpose(0, 1) for e in (last if kind is nn.LSTM else [last]))
        return torch.cat([e.flatten(1) for e in (y if is_first else y.transpose(0, 1), *states)], 1)

    return Model(compute, kind(4, 3, **options))


def packed(kind, **options):
    def compute(m, x, ids):
        y, last = m.layers[0](pack(x, (ids > 0).sum(1).cpu(), True, enforce_sorted=False))
        y, _ = pad_packed_sequence(y, True, -1.0, total_length=6)
        return torch.cat(
            [y, (last[1] if kind is nn.LSTM else last)[-1:].transpose(0, 1).repeat(1, 1, 2)], 1
        )

    return Model(compute, kind(4, 3, 2, bidirectional=True, **options))


def cells(m, x, _):
    state = None
    for step in x.unbind(1):
        state = m.layers[0](step, state)
    return m.layers[1](state[0], state[1])


def unpooled(m, x, _):
    y, places = functional.max_pool2d(x[:, None], 2, return_indices=True)
    return functional.max_unpool2d(y.tanh(), places, 2)


def angles(m, x, _):
    """A masked value is a zero with a sign, which decides between π and -π."""
    y = -x.relu()
    return torch.atan2(y, x - 1) + torch.atan2(y, y.flip(1)) + (x * 1e-6).asinh() * 1e6


def warped(m, x, _):
    grid = functional.affine_grid(x[:, :2, :3], [len(x), 1, 3, 5], align_corners=False)
    return functional.grid_sample(x[:, None], grid, align_corners=False)


def modulated(m, x, _):
    count, images = len(x), x.reshape(1, -1, 4, 3)
    kernels = (x[:, :4, :, None] * x[:, None, None, 5, :2]).reshape(2 * count, 2, 4, 2)
    y = functional.conv_transpose2d(images, kernels, stride=2, groups=count)
    return functional.conv2d(y, kernels, padding=1, groups=count).view(count, -1)


def written(m, x, ids):
    y = x.new_empty(len(x), 8, 4)
    y[:, :2] = 0
    rest = y[:, 1:]
    y[:, 2:] = x
    y[:, 0, ::2] += x[:, 1, :2]
    y.transpose(1, 2)[:, 3].mul_(3)
    y[:, torch.tensor([7, 1])] = x[:, :2] * 2
    y[torch.arange(len(x)), ids[:, 0]] = x[:, 5]
    y[y > 1] = 0.5
    return rest * 2


def messages(m, x, ids):
    index = ids[..., None].expand_as(x)
    sent = x.gather(1, index)
    sums = torch.zeros_like(x).scatter_add_(1, index, sent * x)
    return sums + x.scatter_reduce(1, index, x * 2, "amax", include_self=False)


def counted(m, x, _):
    if m.training:
        m.steps += 1
    return x * (m.steps / 5).clamp(max=1)


def rebound(m, x, _):
    if m.training:
        m.centre = 0.9 * m.centre + 0.1 * x.detach().mean((0, 1))
    return x - m.centre


def quantised(m, x, _):
    flat = x.flatten(0, 1)
    chosen = functional.one_hot(torch.cdist(flat, m.codes).argmin(1), 5).to(x.dtype)
    codes = (chosen @ m.codes).view_as(x)
    if m.training:
        m.sizes.data.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
        m.codes.data = m.codes * 0.9 + 0.1 * (chosen.T @ flat) / m.sizes[:, None]
    return x + (codes - x).detach()


def masked(m, x, _):
    m.layers[0].weight.data *= m.mask
    return m.layers[0](x)


def logged(m, x, _):
    m.seen += len(x)
    return x


def transcribed(m, x, ids):
    labels, steps = ids[:, :2] % 3 + 1, (ids > 0).sum(1)
    logs = x.log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(logs, labels, steps, ids[:, 0] % 2 + 1, 0, "none", True)[:, None]


def of(compute, *layers, **buffers):
    return lambda: Model(
        compute, *(each() for each in layers), **{n: x.clone() for n, x in buffers.items()}
    )


# ruff: noqa: E731
class MODELS:
    lstm = lambda: recurrent(nn.LSTM, num_layers=2, dropout=0.3, bidirectional=True)
    projected = lambda: recurrent(nn.LSTM, proj_size=2, bias=False, batch_first=True)
    gru = lambda: recurrent(nn.GRU, num_layers=2, batch_first=True)
    rnn = lambda: recurrent(nn.RNN, nonlinearity="relu", bidirectional=True)
    packed_lstm = lambda: packed(nn.LSTM, dropout=0.3)
    packed_gru = lambda: packed(nn.GRU, batch_first=True)
    cells = of(cells, lambda: nn.LSTMCell(4, 3), lambda: nn.GRUCell(3, 3))
    volume = lambda: through(
        *(nn.ConvTranspose3d(1, 4, 3, 2), nn.InstanceNorm3d(4, track_running_stats=True)),
        *(nn.MaxPool3d(2, ceil_mode=True), nn.Conv3d(4, 2, 2, padding="same", groups=2)),
        *(nn.BatchNorm3d(2), nn.Upsample((5, 4, 3), mode="trilinear"), nn.AvgPool3d(2, 1, 1)),
        shape=(1, 2, 3, 4),
    )
    signal = lambda: through(
        *(nn.ConvTranspose1d(6, 4, 4, 2, 1, groups=2), nn.MaxPool1d(2, 1, dilation=2)),
        *(nn.Upsample(scale_factor=1.5, mode="linear"), nn.LocalResponseNorm(3), nn.RMSNorm(9)),
    )
    patches = lambda: through(
        nn.Unfold(2, padding=1), nn.Tanh(), nn.Fold((6, 4), 2, padding=1), shape=(1, 6, 4)
    )
    attention = of(
        lambda m, x, ids: m.layers[0](x, x, x, key_padding_mask=ids == 0)[0],
        lambda: nn.MultiheadAttention(4, 2, 0.2, add_bias_kv=True, batch_first=True),
    )
    bag = of(
        lambda m, x, ids: x[:, 0] * m.layers[0](ids), lambda: nn.EmbeddingBag(6, 4, padding_idx=0)
    )
    unpooled, warped, written, messages = map(of, (unpooled, warped, written, messages))
    modulated, angles = of(modulated), of(angles)
    ordered = of(
        lambda m, x, _: x.sort(1).values.cumsum(2) * x.topk(2, 1).values.median(1, True)[0]
    )
    transcribed = of(transcribed)
    noisy = of(lambda m, x, _: functional.gumbel_softmax(x + torch.randn_like(x) * torch.rand(4)))
    alpha_dropout = lambda: through(nn.AlphaDropout(0.3))
    across = lambda: through(nn.BatchNorm1d(6, track_running_stats=False), nn.Softmax(0))
    too_narrow = lambda: through(nn.Linear(4, 0), nn.ReLU(), nn.Linear(0, 4))
    moved_mean = of(
        lambda m, x, _: m.layers[0](x) + m.layers[0].running_mean[:, None],
        lambda: nn.BatchNorm1d(6),
    )
    spectral = lambda: through(
        nn.utils.spectral_norm(nn.Linear(4, 5)), parametrizations.spectral_norm(nn.Linear(5, 3))
    )
    counter = of(counted, steps=torch.tensor(0))
    log = of(logged, seen=torch.tensor(0))
    rebound = of(rebound, centre=torch.zeros(4))
    codebook = of(quantised, codes=torch.arange(20.0).view(5, 4).sin(), sizes=torch.ones(5))
    masked_weight = of(masked, lambda: nn.Linear(4, 4), mask=torch.ones(4, 4).tril())


class Classifier(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body = getattr(MODELS, name)()
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, ids):
        y = self.body(x, ids)
        return self.head(
            y @ torch.arange(y.shape[1] * WIDTH * 1.0).view(-1, WIDTH).sin() / y.shape[1] ** 0.5
        )


class Medley(nn.Module):
    PARTS = "packed_lstm gru volume patches warped written messages ordered transcribed spectral"

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(map(Classifier, self.PARTS.split()))

    def forward(self, x, ids):
        return sum(part(x, ids) for part in self.parts) / 3


if __name__ == "__main__":
    # A plain loop, on the whole training split at once.
    batch, found = torch.utils.data.default_collate(examples()["train"]), {}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := Classifier(name)).parameters(), 0.1)
        for _ in range(6):
            optimizer.zero_grad()
            functional.cross_entropy(model(batch["x"], batch["ids"]), batch["label"]).backward()
            optimizer.step()
        found |= {f"{name} backbone.{own}": x.numpy() for own, x in model.state_dict().items()}
    np.savez("plain.npz", **found)
