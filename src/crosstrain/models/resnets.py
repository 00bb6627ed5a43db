"""timm's ResNet-18 and ResNet-50, up to the last feature map, written in the study's layers."""

from typing import Any

BLOCKS_PER_STAGE = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def resnet_layers(kind: str, name: str) -> list[dict[str, Any]]:
    layers = [
        *_conv_and_norm(f"{name}.conv1", f"{name}.bn1", 64, kernel=7, stride=2),
        {"relu": {"name": f"{name}.act1"}},
        {"max_pool": {"name": f"{name}.maxpool", "size": 3, "stride": 2, "padding": 1}},
    ]
    channels = 64
    for stage, blocks in enumerate(BLOCKS_PER_STAGE[kind]):
        width = 64 * 2**stage
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            if kind == "resnet18":
                convs = [(width, 3, stride), (width, 3, 1)]
            else:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            layers += _block(f"{name}.layer{stage + 1}.{block}", convs, channels, stride)
            channels = convs[-1][0]
    return layers


def _block(
    name: str, convs: list[tuple[int, int, int]], channels: int, stride: int
) -> list[dict[str, Any]]:
    """`convs` holds each convolution's filters, kernel and stride."""
    layers = []
    for number, conv in enumerate(convs, start=1):
        layers += _conv_and_norm(f"{name}.conv{number}", f"{name}.bn{number}", *conv)
        layers.append({"relu": {"name": f"{name}.act{number}"}})
    filters = convs[-1][0]
    shortcut = []
    if stride != 1 or channels != filters:
        shortcut = _conv_and_norm(
            f"{name}.downsample.0", f"{name}.downsample.1", filters, 1, stride
        )
    return [{"residual": {"name": name, "layers": layers[:-1], "shortcut": shortcut}}, layers[-1]]


def _conv_and_norm(
    conv: str, norm: str, filters: int, kernel: int, stride: int
) -> list[dict[str, Any]]:
    shape = {"filters": filters, "kernel": kernel, "stride": stride, "padding": kernel // 2}
    return [
        {"conv": {"name": conv, **shape, "bias": False, "init": "he_normal"}},
        {"batch_norm": {"name": norm}},
    ]
