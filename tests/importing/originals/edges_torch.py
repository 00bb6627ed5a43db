"""PyTorch's operators at zeros, ties, negative numbers and extremes."""

import torch
from edges import EXPONENTS, LARGE, LEAST, POINTS, write
from torch import nn
from torch.nn import functional

HIDDEN = torch.tensor([[True, False], [False, False]])
TIES = [0, 5, 6, 1]
"""As a square, these points have their largest values on the other diagonal."""


def attention(x, mask):
    heads = x.reshape(-1, 1, 2, 4) / 3
    return functional.scaled_dot_product_attention(heads, heads, heads, mask)


FORMS = {
    "tensor exponent": lambda x: x[:, [0, 1, 2, 3, 5, 6]] ** torch.tensor([2.0, 3, 0, 2, -1, 0.5]),
    "learnt exponent": lambda x: x[:, [2, 4, 5]].abs() ** (x[:, [5, 0, 3]] * 1.0),
    "exponent of the data": lambda x: x[:, :2] ** x[:, 5:7].long(),
    "constant base": lambda x: 2**x + torch.tensor(EXPONENTS).abs() ** (x * x + 1),
    "zeroth power": lambda x: x**0,
    "std": lambda x: x.reshape(-1, 4, 2).std(-1),
    "norm": lambda x: x.reshape(-1, 4, 2).norm(dim=-1) + x.reshape(-1, 4, 2).norm(1, dim=-1),
    "abs": torch.abs,
    "hidden row": lambda x: attention(x, HIDDEN),
    "log1p": lambda x: torch.log1p(x * 1e-9) * 1e9,
    "softplus": lambda x: torch.log(functional.softplus(x * 10)),
    "elu": lambda x: functional.elu(x * 1e-9) * 1e9 + functional.selu(x),
    "kinks": lambda x: functional.hardsigmoid(x) + functional.hardtanh(x, -2, 3) + x.clamp(0, 2),
    "clamp by a tensor": lambda x: x.clamp(x[:, 2:3], torch.tensor(3.0)),
    "hard swish": functional.hardswish,
    "maximum": lambda x: torch.maximum(x, x.flip(1) * 0) + torch.minimum(x, torch.tensor(3.0)),
    "maximum of masks": lambda x: torch.maximum(x + LEAST, torch.tensor(LEAST)).softmax(-1),
    "largest": lambda x: x.amax(1) + 2 * x.max(1).values,
    "adaptive max": lambda x: functional.adaptive_max_pool2d(x[:, TIES].reshape(-1, 1, 2, 2), 1),
    "floor": lambda x: (x * 0.7).floor() + (x * 0.7).long(),
    "bitwise": lambda x: (x.long() & 6) + 10 * (x.long() | x.long().flip(1)) + 100 * ~x.long(),
    "logical": lambda x: torch.logical_or(x, -x) * 2 + torch.logical_and(x * 1e-30, x * 1e-30),
    "sum of booleans": lambda x: (x > 0) + (x > 2),
    "narrow integers": lambda x: x.long().to(torch.uint8) * 3 + (x.long() * 70).to(torch.int8),
    "broadcast integers": lambda x: (x.long() + LARGE)[:, None].expand(-1, 2, -1) - LARGE,
    "summed integers": lambda x: (x.long() + LARGE).sum(1) - 8 * LARGE,
    "largest integers": lambda x: torch.maximum(x.long() + LARGE, torch.tensor(LARGE)) - LARGE,
    "negated integers": lambda x: (-(x.long() + LARGE)).abs() == LARGE,
    "index from the end": lambda x: torch.arange(4.0)[x.long()],
    "own index from the end": lambda x: x[torch.arange(len(x)), x[:, 0].long()],
    "ignored term": lambda x: torch.baddbmm(
        torch.full((1, 1, 1), torch.nan), x[:, None], x[:, :, None], beta=0
    ),
}


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifts = nn.Parameter(torch.zeros(len(FORMS), len(POINTS)))

    def each(self, x):
        for (name, form), shift in zip(FORMS.items(), self.shifts.unbind(), strict=True):
            yield name, form(x + shift).reshape(len(x), -1).to(x.dtype)

    def forward(self, x):
        return torch.cat([y for _, y in self.each(x)], 1)


if __name__ == "__main__":
    model, points = Edges(), torch.tensor(POINTS)[None]
    model(points).sum().backward()
    results = {name: y.detach()[0] for name, y in model.each(points)}
    write(results, dict(zip(FORMS, model.shifts.grad.numpy(), strict=True)))
