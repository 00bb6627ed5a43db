"""The faults that ports are known to have, with the place and the cause that each must be given."""

from typing import NamedTuple

FRAMEWORKS = ("torch", "paddle", "keras")
INPUTS = {"ConvNet": "3x16x20", "Transformer": "7:ids=30", "Recurrent": "6x4", "Converted": "3x5x7"}
KERAS_INPUTS = INPUTS | {"ConvNet": "16x20x3", "Converted": "5x7x3"}


class Fault(NamedTuple):
    model: str
    name: str
    stage: str
    cause: str
    """A pattern."""
    places: str
    """Its layer in PyTorch, in Paddle and in Keras. A dot is the model itself, and * is any."""
    planted_in: str = "torch paddle keras"

    def place(self, framework):
        return self.places.split()[FRAMEWORKS.index(framework)]


ATTENTION, NORM = "layers.1.attn second.mixer own", "block.norm res.bn bn"
FAULTS = [
    Fault(
        "ConvNet",
        "same",
        "forward",
        'padding is 1 on each side in A and "same" .0 before and 1 after',
        "stem conv0 entry",
        "paddle keras",
    ),
    Fault(
        "ConvNet",
        "counted",
        "forward",
        "padding is counted in the average in B",
        "mean pool1 average",
    ),
    Fault(
        "ConvNet",
        "zeros_win",
        "forward",
        "B pads with zeros, which win the max-pool",
        "peak pool0 max_a",
        "keras",
    ),
    Fault(
        "ConvNet",
        "ceil_mode",
        "forward",
        "ceil_mode is False in A and True in B",
        "down pool2 max_b",
        "torch paddle",
    ),
    Fault("ConvNet", "epsilon", "forward", "epsilon is 1e-5 in A and 1e-3 in B", NORM),
    Fault("ConvNet", "momentum", "statistics", "momentum is 0.1 in A and 0.9 in B", NORM),
    Fault(
        "ConvNet",
        "stored_statistics",
        "forward",
        "in training, .* those stored in B .*use_global_stats",
        NORM,
    ),
    Fault(
        "ConvNet",
        "gelu",
        "forward",
        "the exact GELU in A and GELU's tanh approximation in B",
        "act gelu wide",
    ),
    Fault(
        "ConvNet",
        "align_corners",
        "forward",
        "align_corners is False in A and True in B",
        "up resize double",
        "torch paddle",
    ),
    Fault(
        "ConvNet",
        "downscale",
        "dropout",
        "B's dropout .*downscale_in_infer",
        "drop dropout thin",
        "paddle",
    ),
    Fault(
        "ConvNet",
        "keep_rate",
        "dropout",
        "0.2 in A and 0.8 in B: one is the keep rate",
        "drop dropout thin",
    ),
    Fault(
        "ConvNet",
        "no_dropout",
        "dropout",
        "only A has a dropout here, at a rate of 0.2",
        "drop|. dropout|. thin|wide",
    ),
    Fault("ConvNet", "detach", "gradient", "only B stops the gradient", "block res skip|sum|max_a"),
    Fault("ConvNet", "frozen", "gradient", "frozen in B, and trains in A", "square fc1 mix"),
    Fault(
        "ConvNet",
        "maximum",
        "gradient",
        "gradient at 0 is 0 in A and (1|0.5) in B",
        "block res relu",
    ),
    Fault("ConvNet", "no_bias", "structure", "only A has a bias", "block.conv res.c inner"),
    Fault(
        "Transformer",
        "scale",
        "forward",
        "scale of the attention scores is 0.35355 in A and 0.25 in B",
        ATTENTION,
    ),
    Fault("Transformer", "mask", "forward", "mask has the opposite sense", ATTENTION),
    Fault("Transformer", "heads", "forward", "attention heads is 2 in A and 4 in B", ATTENTION),
    Fault("Transformer", "merge", "forward", "same values lie in another order", ATTENTION),
    Fault(
        "Transformer",
        "epsilon",
        "forward",
        "epsilon is 1e-5 in A and 1e-6 in B",
        "layers.1.ln_2 second.norm2 n3",
    ),
    Fault(
        "Transformer",
        "unbiased",
        "forward",
        "variance is biased .* in A and unbiased",
        "layers.1.ln_2 second.norm2 n3",
        "paddle",
    ),
    Fault("Transformer", "untied", "structure", "is tied in A", "head logits|. out|transformer"),
    Fault(
        "Transformer",
        "padding_idx",
        "forward|gradient",
        "`padding_idx` is none in A and 0 in B",
        "tokens table words",
        "torch paddle",
    ),
    Fault(
        "Recurrent",
        "reset_after",
        "forward",
        "`reset_after` is True in A and False in B",
        "gru gated gru",
        "keras",
    ),
    Fault(
        "Recurrent",
        "hard_gates",
        "forward",
        "sigmoid in A and hard sigmoid",
        "lstm both bi",
        "keras",
    ),
    Fault("Converted", "flatten", "weights", "the flatten order", "flat flat flat"),
    Fault("Converted", "square", "weights", "is transposed", "square square square"),
    Fault("Converted", "kernel", "weights", "height and width transposed", "conv conv conv"),
    Fault("Converted", "gates", "weights", "the gates of an LSTM", "lstm lstm lstm"),
    Fault("Converted", "biases", "weights", "two biases", "lstm lstm lstm"),
    Fault(
        "Converted", "fused", "weights", "fused queries, keys and values|belong in", "qkv qkv qkv|k"
    ),
]
