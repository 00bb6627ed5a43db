"""`paddle.Model.fit`, as its tutorials write it, with nothing set."""

from typing import Any

import paddle
from paddle import nn
from turns import Request, Turns, noise


class Residual(nn.Layer):
    def __init__(self, layer: Request) -> None:
        super().__init__()
        self.main, self.shortcut = build(layer["layers"]), build(layer["shortcut"])

    def forward(self, x: Any) -> Any:
        return self.main(x) + self.shortcut(x)


def build(described: list[Request]) -> Any:
    return nn.Sequential(*map(build_layer, described))


def build_layer(layer: Request) -> Any:
    ends = layer["in_shape"][-1], layer["out_shape"][-1]
    if "pads" in layer:
        window = layer["size"], layer["stride"], "SAME" if layer["same"] else layer["pads"][0]
    if "l2" in layer:
        penalty = paddle.regularizer.L2Decay(2 * layer["l2"]) if layer["l2"] else None
        weighted = {"weight_attr": paddle.ParamAttr(regularizer=penalty)}
        weighted["bias_attr"] = None if layer["bias"] else False
    return {
        "conv": lambda: nn.Conv2D(*ends, *window, groups=layer["groups"], **weighted),
        "dense": lambda: nn.Linear(*ends, **weighted),
        "max_pool": lambda: nn.MaxPool2D(*window),
        "dropout": lambda: nn.Dropout(layer["rate"]),
        "residual": lambda: Residual(layer),
        "relu": nn.ReLU,
        "batch_norm": lambda: nn.BatchNorm2D(ends[0]),
        "global_avg_pool": lambda: nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten()),
        "flatten": nn.Flatten,
    }[layer["kind"]]()


def train(request: Request, turns: Turns) -> None:
    images, labels = noise(request, channels_first=True)

    class Images(paddle.io.Dataset):
        def __len__(self) -> int:
            return request["steps"] * request["batch_size"]

        def __getitem__(self, index: int) -> Any:
            index %= len(images)
            return images[index], labels[index : index + 1]

    class Timing(paddle.callbacks.Callback):
        on_train_batch_end = turns.step_ended

    model = paddle.Model(build(request["layers"]))
    optimizer = paddle.optimizer.Adam(request["lr"], parameters=model.parameters())
    model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    model.fit(Images(), batch_size=request["batch_size"], verbose=0, callbacks=[Timing()])
