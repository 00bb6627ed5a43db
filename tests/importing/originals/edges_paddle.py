"""Paddle's operators at zeros, ties, negative numbers and extremes."""

import paddle
from edges import LARGE, POINTS, write
from paddle import nn
from paddle.nn import functional


def whole(x):
    """Paddle would pass a gradient back through the integers."""
    return x.detach().astype("int64")


def square(x):
    """These points have their largest values on the other diagonal."""
    return paddle.concat([x[:, :1], x[:, 5:7], x[:, 1:2]], 1).reshape([-1, 1, 2, 2])


FORMS = {
    "einsum": lambda x: paddle.einsum("bi,bj->bij", x, x),
    "tensor exponent": lambda x: x[:, :4] ** whole(x[:, 4:] + 0.5).astype(x.dtype),
    "learnt exponent": lambda x: x[:, 2:5].abs() ** x[:, 5:],
    "abs": paddle.abs,
    "softplus": lambda x: functional.softplus(x * 30),
    "elu": lambda x: functional.elu(x, 0.5),
    "selu": functional.selu,
    "kinks": lambda x: functional.leaky_relu(x, 0.25) + functional.relu6(x * 2) + x.clip(0, 2),
    "hard": lambda x: functional.hardswish(x) + 2 * functional.hardsigmoid(x * 2),
    "max": lambda x: x.max(1),
    "amax": lambda x: x.amax(1),
    "adaptive max": lambda x: functional.adaptive_max_pool2d(square(x), 1),
    "floor": lambda x: (x * 0.7).floor() + whole(x * 0.7).astype(x.dtype),
    "narrow integers": lambda x: whole(x).astype("uint8"),
    "summed integers": lambda x: (whole(x) * 4097 * 4097).sum(1) - whole(x).sum(1) * 4096 * 4098,
    "shifted integers": lambda x: whole(x) + (LARGE - 1) - (LARGE - 1),
    "index from the end": lambda x: paddle.arange(4, dtype=x.dtype).index_select(whole(x[:, 0])),
}


class Edges(nn.Layer):
    def __init__(self):
        super().__init__()
        self.shifts = self.create_parameter([len(FORMS), len(POINTS)], is_bias=True)

    def each(self, x):
        shifted = zip(FORMS.values(), self.shifts.unbind())  # noqa: B905
        return [
            form(x + shift).astype(x.dtype).reshape([x.shape[0], -1]) for form, shift in shifted
        ]

    def forward(self, x):
        return paddle.concat(self.each(x), 1)


if __name__ == "__main__":
    model, points = Edges(), paddle.to_tensor(POINTS[None])
    model(points).sum().backward()
    results = {name: y.numpy()[0] for name, y in zip(FORMS, model.each(points), strict=True)}
    write(results, dict(zip(FORMS, model.shifts.grad.numpy(), strict=True)))
