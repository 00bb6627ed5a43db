"""Paddle's losses, and some that people write. `smooth_` marks one that zeros make singular."""

from types import SimpleNamespace

import paddle
from paddle import nn
from paddle.nn import functional as F

WEIGHT = paddle.to_tensor([0.5, 1.0, 2.0, 3.0])


def model():
    return nn.Linear(6, 4)


def dice(y, labels):
    chances, wanted = F.softmax(y), F.one_hot(labels, 4)
    return 1 - ((2 * (chances * wanted).sum(0) + 1) / ((chances + wanted).sum(0) + 1)).mean()


def contrast(y, values):
    alike = paddle.matmul(F.normalize(y), F.normalize(values), transpose_y=True) / 0.1
    return F.cross_entropy(alike, paddle.arange(y.shape[0]))


def cross_entropy(y, padded):
    return F.cross_entropy(y, padded)


def weighted(y, padded):
    return nn.CrossEntropyLoss(WEIGHT)(y, padded)


def smoothed(y, labels, chances):
    return F.cross_entropy(y, labels, label_smoothing=0.1) + F.cross_entropy(
        y, chances, soft_label=True
    )


def places(y, pairs):
    return F.cross_entropy(y.reshape([-1, 2, 2]), pairs, axis=1)


def likelihood(y, padded):
    return F.nll_loss(F.log_softmax(y), padded, WEIGHT)


def errors(y, values):
    squares = F.square_error_cost(y, values).mean()
    return F.mse_loss(y, values) + F.l1_loss(y, values) + F.smooth_l1_loss(y, values) + squares


def binary(y, bits):
    others = (
        F.binary_cross_entropy_with_logits(y, bits)
        + F.log_loss(F.sigmoid(y[:, :1]), bits[:, :1]).mean()
    )
    return F.binary_cross_entropy(F.sigmoid(y), bits, WEIGHT) + others


def logits(y, bits):
    return F.binary_cross_entropy_with_logits(y, bits, WEIGHT, pos_weight=WEIGHT)


def focal(y, bits):
    return F.sigmoid_focal_loss(y, bits)


def divergence(y, chances):
    return F.kl_div(F.log_softmax(y), chances, "batchmean")


def poisson(y, counts):
    return F.poisson_nll_loss(y, counts, full=True)


def gaussian(y, values):
    return F.gaussian_nll_loss(y, values, (y - 1).exp(), full=True)


def soft_margin(y, bits):
    return F.soft_margin_loss(y, 2 * bits - 1) + F.multi_label_soft_margin_loss(y, bits)


def margins(y, signs):
    return F.margin_ranking_loss(y[:, 0], y[:, 1], signs) + F.hinge_embedding_loss(y[:, 0], signs)


def smooth_cosine(y, values, signs):
    return F.cosine_embedding_loss(y, values, signs) - F.cosine_similarity(y, values).mean()


def triplet(y, values, bits):
    apart = F.triplet_margin_with_distance_loss(y, values, bits)
    return F.triplet_margin_loss(y, values, bits, swap=True) + apart


def multi_margin(y, labels):
    return F.multi_margin_loss(y, labels, 2, weight=WEIGHT)


def own_dice(y, labels):
    return F.dice_loss(F.softmax(y), labels.unsqueeze(1))


def smooth_accuracy(y, labels):
    top = paddle.metric.accuracy(y, labels.unsqueeze(1), k=2)
    return y.mean() + (y.argmax(1) == labels).astype("float32").mean() + top


def npair(y, values, labels):
    return F.npair_loss(y, values, labels.astype(y.dtype))


def curves(y, values):
    angles = y.atan() + (y.tanh() / 2).asin() + 2 * (y.tanh() / 3).acos()
    logs = (y.exp() + 1).log2() + (y.exp() + 2).log10() + y.expm1()
    return paddle.add_n([angles, logs, y.sinh(), y.cosh(), (y / 9).tan() * values.ceil()]).mean()


def products(y, values):
    return ((y + values).prod(1) + paddle.dot(y, values) + (y + values).amin(1)).mean()


def gaps(y, bits):
    return paddle.where((1 / bits).isinf(), y, y * 2 * (1 / bits).isfinite().astype(y.dtype)).mean()


def overlap(y, values):
    return (y + values).clip(min=0).prod(1).mean()


def transcription(y, pairs, labels):
    steps, symbols = paddle.stack([y, y.sin(), y * 2, y.cos()]), (pairs + 1).astype("int32")
    return F.ctc_loss(steps, symbols, labels.clip(min=3) + 1, labels % 2 + 1)


def transducer(y, pairs, labels):
    logs = F.log_softmax(paddle.stack([y, y.sin(), y * 2, y.cos(), -y, y / 2], 1))
    symbols, counts = (pairs + 1).astype("int32"), (labels % 3).astype("int32")
    return F.rnnt_loss(logs.reshape([-1, 2, 3, 4]), symbols, counts % 2 + 1, counts)


def listed_margin(y, listed):
    return nn.MultiLabelMarginLoss()(y, listed)


def selected(y, values):
    return (y * values)[values > 0].mean() + y.masked_select(values < 1).sum()


_EACH = (
    *(transcription, transducer, listed_margin, selected),
    *(curves, products, gaps, overlap),
    *(cross_entropy, weighted, smoothed, places, likelihood, errors, binary, logits, focal),
    *(divergence, poisson, gaussian, soft_margin, margins, smooth_cosine, triplet, multi_margin),
    *(own_dice, smooth_accuracy),
)
LOSSES = SimpleNamespace(
    **{each.__name__: each for each in _EACH},
    reduces_dice=dice,
    smooth_mixes_contrast=contrast,
    smooth_mixes_npair=npair,
)
