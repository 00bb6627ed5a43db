"""The same models as in_keras.py and in_torch.py. `fault` plants one difference."""

import paddle
from arrays import W, blocks
from paddle import nn
from paddle.nn import functional as F


class Residual(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.c = nn.Conv2D(6, 6, 3, padding=1, bias_attr=False if fault == "no_bias" else None)
        self.bn = nn.BatchNorm2D(
            6,
            epsilon=1e-3 if "epsilon" in fault else 1e-5,
            momentum=0.1 if "momentum" in fault else 0.9,
            use_global_stats=fault == "stored_statistics" or None,
        )
        self.fault = fault

    def forward(self, x):
        y = self.bn(self.c(x))
        y = paddle.maximum(y, paddle.zeros_like(y)) if self.fault == "maximum" else F.relu(y)
        return y + (x.detach() if self.fault == "detach" else x)


class ConvNet(nn.Layer):
    def __init__(self, fault="", l2=0.0):
        super().__init__()
        self.conv0 = nn.Conv2D(3, 6, 3, 2, "SAME" if fault == "same" else 1)
        self.pool0 = nn.MaxPool2D(3, 2, 1)
        self.res = Residual(fault)
        self.pool1 = nn.AvgPool2D(3, 1, 1, exclusive="counted" not in fault)
        self.resize = nn.Upsample(None, 2, "bilinear", align_corners=fault == "align_corners")
        self.pool2 = nn.MaxPool2D(3, 2, ceil_mode=fault == "ceil_mode")
        penalty = paddle.regularizer.L2Decay(l2) if l2 else None
        self.fc0 = nn.Linear(
            120 if fault == "ceil_mode" else 72, 12, paddle.ParamAttr(regularizer=penalty)
        )
        self.gelu = nn.GELU("gelu" in fault)
        mode = "downscale_in_infer" if fault == "downscale" else "upscale_in_train"
        self.dropout = nn.Dropout(0.8 if "keep_rate" in fault else 0.2, mode=mode)
        self.fc1, self.fc2 = nn.Linear(12, 12), nn.Linear(12, 5)
        self.fc1.weight.stop_gradient = self.fc1.bias.stop_gradient = fault == "frozen"
        self.fault = fault

    def forward(self, x):
        x = self.pool2(self.resize(self.pool1(self.res(self.pool0(self.conv0(x))))))
        x = self.gelu(self.fc0(x.flatten(1)))
        return self.fc2(paddle.tanh(self.fc1(x if self.fault == "no_dropout" else self.dropout(x))))


class SelfAttention(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.fused, self.proj, self.fault = nn.Linear(16, 48), nn.Linear(16, 16), fault

    def forward(self, x):
        heads, length = 4 if self.fault == "heads" else 2, x.shape[1]
        parts = paddle.split(self.fused(x), 3, -1)
        v, q, k = (each.reshape([0, 0, heads, -1]).transpose([0, 2, 1, 3]) for each in parts)
        scores = paddle.matmul(q, k, transpose_y=True) / (4 if self.fault == "scale" else 8**0.5)
        allowed = paddle.tril(paddle.ones([length, length]))
        y = F.softmax(scores - 1e9 * (allowed if self.fault == "mask" else 1 - allowed)) @ v
        return self.proj(
            (y if self.fault == "merge" else y.transpose([0, 2, 1, 3])).reshape(x.shape)
        )


class Norm(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.offset = self.create_parameter([16], is_bias=True)
        self.gain = self.create_parameter([16], default_initializer=nn.initializer.Constant(1))
        self.epsilon, self.is_unbiased = 1e-6 if fault == "epsilon" else 1e-5, fault == "unbiased"

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = (centred**2).sum(-1, keepdim=True) / (16 - self.is_unbiased)
        return centred * paddle.rsqrt(variance + self.epsilon) * self.gain + self.offset


class Decoder(nn.Layer):
    def __init__(self, fault, is_builtin):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(16), Norm(fault)
        self.mixer = nn.MultiHeadAttention(16, 2) if is_builtin else SelfAttention(fault)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        y = self.norm1(x)
        if isinstance(self.mixer, SelfAttention):
            x = x + self.mixer(y)
        else:
            x = x + self.mixer(y, attn_mask=paddle.tril(paddle.ones([x.shape[1]] * 2)) > 0)
        y = self.up(self.norm2(x))
        return x + self.down(y * F.sigmoid(y))


class Transformer(nn.Layer):
    def __init__(self, fault=""):
        super().__init__()
        self.table = nn.Embedding(30, 16, padding_idx=0 if fault == "padding_idx" else None)
        self.places = self.create_parameter([1, 9, 16])
        self.first, self.second = Decoder("", True), Decoder(fault, False)
        self.logits = nn.Linear(16, 30, bias_attr=False) if fault == "untied" else None

    def forward(self, ids):
        x = self.second(self.first(self.table(ids) + self.places[:, : ids.shape[1]]))
        return self.logits(x) if self.logits else x @ self.table.weight.T


class Recurrent(nn.Layer):
    def __init__(self, fault=""):
        super().__init__()
        self.both = nn.LSTM(4, 5, direction="bidirect")
        self.gated = nn.GRU(10, 7)
        self.out = nn.Linear(7, 3)

    def forward(self, x):
        return self.out(self.gated(self.both(x)[0])[0][:, -1])


class Converted(nn.Layer):
    def __init__(self, fault=""):
        super().__init__()
        self.conv, self.lstm = nn.Conv2D(3, 4, 3, bias_attr=False), nn.LSTM(6, 5)
        self.flat, self.square, self.qkv = (
            nn.Linear(*sizes, bias_attr=False) for sizes in ((60, 12), (12, 12), (5, 15))
        )
        gates = [0, 1, 3, 2] if fault == "gates" else [0, 1, 2, 3]
        flat = W["flat"].reshape(12, 4, 15).swapaxes(1, 2).reshape(12, 60)
        weights = {
            self.conv.weight: W["conv"].swapaxes(2, 3) if fault == "kernel" else W["conv"],
            self.flat.weight: (flat if fault == "flatten" else W["flat"]).T,
            self.square.weight: W["square"] if fault == "square" else W["square"].T,
            self.lstm.weight_ih_l0: blocks(W["ih"], gates),
            self.lstm.weight_hh_l0: blocks(W["hh"], gates),
            self.lstm.bias_ih_l0: blocks(W["bias_ih"], gates),
            self.lstm.bias_hh_l0: blocks(W["bias_hh"], gates) * (fault != "biases"),
            self.qkv.weight: blocks(W["qkv"], [1, 0, 2] if fault == "fused" else [0, 1, 2]).T,
        }
        for parameter, values in weights.items():
            parameter.set_value(values.copy())

    def forward(self, x):
        x = self.square(paddle.tanh(self.flat(self.conv(x).flatten(1))))
        q, k, v = self.qkv(self.lstm(x.reshape([-1, 2, 6]))[0]).chunk(3, -1)
        return F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v
