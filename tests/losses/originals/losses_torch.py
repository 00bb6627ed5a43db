"""PyTorch's losses, and some that people write. `smooth_` marks one that zeros make singular."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

WEIGHT = torch.tensor([0.5, 1.0, 2.0, 3.0])


def model():
    return nn.Linear(6, 4)


def focal(y, labels):
    logs = y.log_softmax(1).gather(1, labels.unsqueeze(1)).squeeze(1)
    return -((1 - logs.exp()) ** 2 * logs).mean()


def dice(y, labels):
    chances, wanted = y.softmax(1), F.one_hot(labels, 4).float()
    return 1 - ((2 * (chances * wanted).sum(0) + 1) / ((chances + wanted).sum(0) + 1)).mean()


def clip(y, values):
    logits = F.normalize(y, dim=-1) @ F.normalize(values, dim=-1).T / 0.07
    pairs = torch.arange(len(y), device=y.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def simclr(y, values):
    count, views = y.shape[0], F.normalize(torch.cat([y, values]), dim=1)
    alike = (views @ views.t()).masked_fill(torch.eye(2 * count, dtype=torch.bool), -1e9)
    partners = torch.cat([torch.arange(count) + count, torch.arange(count)])
    return F.cross_entropy(alike / 0.5, partners)


def supervised_contrast(y, labels):
    others = 1 - torch.eye(len(y))
    same = torch.eq(labels[:, None], labels[None]).float() * others
    alike = y @ y.T - (y @ y.T).max(1, keepdim=True).values.detach()
    logs = alike - torch.log((alike.exp() * others).sum(1, keepdim=True))
    return -((same * logs).sum(1) / same.sum(1).clamp(min=1)).mean()


def barlow(y, values):
    a, b = ((x - x.mean(0)) / x.std(0) for x in (y, values))
    product = a.T @ b / y.size(0)
    return (torch.diagonal(product) - 1).pow(2).sum() + 0.1 * product.triu(1).pow(2).sum()


def smoothed(y, labels):
    wanted = torch.full_like(y, 0.1 / 3).scatter_(1, labels[:, None], 0.9)
    return F.kl_div(y.log_softmax(1), wanted, reduction="batchmean")


def hiding(y, labels):
    labels = labels.clone()
    labels[labels == 0] = -100
    return F.cross_entropy(y, labels, reduction="sum") / y.numel()


def selected(y, values):
    kept = values > 0
    return (y - values)[kept].abs().mean() + F.mse_loss(y[kept], values[kept])


def selected_rows(y, padded):
    kept = padded >= 0
    squares = y[kept].softmax(1).pow(2)
    return F.cross_entropy(y[kept], padded[kept]) + squares.sum() / squares.shape[0]


def halves(y, values):
    first, second = torch.cat([y, values * y]).tanh().chunk(2)
    return (first * second).mean()


def complete_iou(y, values):
    (low, size), (true_low, true_size) = ((e[:, :2], e[:, 2:].exp()) for e in (y, values))
    sides = torch.min(low + size, true_low + true_size) - torch.max(low, true_low)
    shared = sides.clamp(min=0).prod(1)
    aspects = torch.atan(size[:, 0] / size[:, 1]) - torch.arctan(true_size[:, 0] / true_size[:, 1])
    return (aspects**2 - shared / (size.prod(1) + true_size.prod(-1) - shared)).mean()


def angular_margin(y, labels):
    angles = torch.acos(F.normalize(y).clamp(-1 + 1e-7, 1 - 1e-7))
    return F.cross_entropy(8 * torch.cos(angles + 0.3 * F.one_hot(labels, 4)), labels)


def with_gaps(y, values, bits):
    gaps = values.masked_fill(bits > 0, torch.nan)
    errors = (y - gaps.nan_to_num()).abs() + gaps * 0
    return errors.nanmean() + (y * (1 / bits).nan_to_num(posinf=2) * ~(1 / bits).isinf()).mean()


def curves(y, values):
    return (y.sinh() + y.cosh() + (y / 9).tan() + (y.tanh() / 2).asin() + y * values.ceil()).mean()


def lovasz(y, bits):
    """For each example."""
    errors, order = (1 - y * (2 * bits - 1)).sort(1, descending=True)
    hits, total = bits.gather(1, order), bits.sum(1, True)
    jaccard = 1 - (total - hits.cumsum(1)) / (total + (1 - hits).cumsum(1))
    jaccard[:, 1:] = jaccard[:, 1:] - jaccard[:, :-1]
    return (errors.relu() * jaccard).sum(1).mean()


LOSSES = SimpleNamespace(
    boxes=complete_iou,
    smooth_angular=angular_margin,
    curves=curves,
    smooth_lovasz=lovasz,
    smooth_mixes_hardest=lambda y: y[:, 0].topk(2).values.mean(),
    negative_binomial=lambda y, counts: (
        -torch.distributions.NegativeBinomial(y.exp(), logits=y).log_prob(counts).mean()
    ),
    variation=lambda y: y.diff(2, prepend=y[:, -1:]).abs().mean(),
    products=lambda y: y[:, :3].prod(1, True).mean() + torch.cat([y, y], 1)[:, 1:].prod(1).mean(),
    reduces_gaps=with_gaps,
    skipping=lambda y, bits: torch.where(bits > 0, torch.nan, y).nansum(),
    reduces_distance=lambda y, values: torch.dist(y, values),
    mixes_pairs=lambda y, signs: torch.outer(y[:, 0], signs).sigmoid().mean(),
    cross_entropy=lambda y, padded: F.cross_entropy(y, padded),
    weighted=lambda y, padded: nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1)(y, padded),
    soft=lambda y, chances: F.cross_entropy(y, chances, WEIGHT, label_smoothing=0.2),
    places=lambda y, pairs: F.cross_entropy(y.view(-1, 2, 2), pairs, reduction="none").mean(),
    likelihood=lambda y, padded: F.nll_loss(y.log_softmax(1), padded, WEIGHT),
    squared=lambda y, values: F.mse_loss(y, values) + F.l1_loss(y, values, reduction="sum"),
    huber=lambda y, values: F.huber_loss(y, values, delta=1.5) + F.smooth_l1_loss(y, values),
    binary=lambda y, bits: F.binary_cross_entropy(y.sigmoid(), bits, WEIGHT),
    logits=lambda y, bits: F.binary_cross_entropy_with_logits(y, bits, WEIGHT, pos_weight=WEIGHT),
    divergence=lambda y, chances, values: (
        F.kl_div(y.log_softmax(1), chances, reduction="batchmean")
        + F.kl_div(y, values, reduction="sum", log_target=True)
    ),
    poisson=lambda y, counts: (
        F.poisson_nll_loss(y, counts, full=True) + F.poisson_nll_loss(y.exp(), counts, False)
    ),
    gaussian=lambda y, values: F.gaussian_nll_loss(y, values, (y - 1).exp(), full=True, eps=0.3),
    soft_margin=lambda y, bits: (
        F.soft_margin_loss(y, 2 * bits - 1) + F.multilabel_soft_margin_loss(y, bits)
    ),
    ranking=lambda y, signs: F.margin_ranking_loss(y[:, 0], y[:, 1], signs),
    hinge=lambda y, signs: F.hinge_embedding_loss(y[:, 0], signs),
    cosine=lambda y, values, signs: F.cosine_embedding_loss(y, values, signs, 0.1),
    similarity=lambda y, values: -F.cosine_similarity(y, values).mean(),
    triplet=lambda y, values, bits: (
        F.triplet_margin_loss(y, values, bits, swap=True)
        + F.triplet_margin_with_distance_loss(y, values, bits)
    ),
    multi_margin=lambda y, labels: F.multi_margin_loss(y, labels, 2, weight=WEIGHT),
    multilabel_margin=lambda y, listed: F.multilabel_margin_loss(y, listed),
    selected=selected,
    selected_rows=selected_rows,
    distribution=lambda y, labels: (
        -torch.distributions.Categorical(logits=y).log_prob(labels).mean()
    ),
    focal=focal,
    smoothed=smoothed,
    hiding=hiding,
    by_size=lambda y, values: ((y - values) ** 2).sum() * (0.3 / len(y)) + y.logsumexp(1).mean(),
    with_accuracy=lambda y, labels: y.mean() + (y.argmax(1) == labels).sum().item() / len(labels),
    reduces_dice=dice,
    reduces_root=lambda y, values: F.mse_loss(y, values).sqrt(),
    reduces_variance=lambda y, values: 1 - (y - values).var() / values.var(),
    mixes_halves=halves,
    mixes_distances=lambda y, values: torch.cdist(y, values).min(1).values.mean(),
    smooth_mixes_clip=clip,
    smooth_mixes_simclr=simclr,
    smooth_mixes_supervised=supervised_contrast,
    smooth_mixes_barlow=barlow,
)
