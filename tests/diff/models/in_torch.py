"""The same models as in_keras.py and in_paddle.py. `fault` plants one difference."""

import torch
from arrays import W, blocks
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.conv = nn.Conv2d(6, 6, 3, padding=1, bias=fault != "no_bias")
        eps, momentum = 1e-3 if "epsilon" in fault else 1e-5, 0.9 if "momentum" in fault else 0.1
        self.norm = nn.BatchNorm2d(6, eps, momentum)
        self.fault = fault

    def forward(self, x):
        y = self.norm(self.conv(x))
        y = y.maximum(torch.zeros_like(y)) if self.fault == "maximum" else F.relu(y, inplace=True)
        return y + (x.detach() if self.fault == "detach" else x)


class ConvNet(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.head = nn.Linear(12, 5)
        self.stem = nn.Conv2d(3, 6, 3, 2, 1)
        self.peak = nn.MaxPool2d(3, 2, 1)
        self.block = Block(fault)
        self.mean = nn.AvgPool2d(3, 1, 1, count_include_pad="counted" in fault)
        self.up = nn.Upsample(None, 2, "bilinear", align_corners=fault == "align_corners")
        self.down = nn.MaxPool2d(3, 2, ceil_mode=fault == "ceil_mode")
        self.hidden = nn.Linear(120 if fault == "ceil_mode" else 72, 12)
        self.act = nn.GELU("tanh" if "gelu" in fault else "none")
        self.drop = nn.Dropout(0.8 if "keep_rate" in fault else 0.2)
        self.square = nn.Linear(12, 12).requires_grad_(fault != "frozen")
        self.fault = fault

    def train(self, mode=True):
        super().train(mode)
        self.block.norm.train(mode and self.fault != "stored_statistics")
        return self

    def forward(self, x):
        x = self.down(self.up(self.mean(self.block(self.peak(self.stem(x))))))
        x = self.act(self.hidden(x.flatten(1)))
        return self.head(self.square(x if self.fault == "no_dropout" else self.drop(x)).tanh())


class Attention(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.qkv, self.out, self.fault = nn.Linear(16, 48), nn.Linear(16, 16), fault

    def forward(self, x):
        heads = 4 if self.fault == "heads" else 2
        q, k, v = self.qkv(x).unflatten(-1, (heads, 3, -1)).permute(3, 0, 2, 1, 4)
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        scale = 0.25 if self.fault == "scale" else None
        y = F.scaled_dot_product_attention(q, k, v, allowed ^ (self.fault == "mask"), scale=scale)
        return self.out((y if self.fault == "merge" else y.transpose(1, 2)).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, fault, is_builtin):
        super().__init__()
        self.ln_1 = nn.LayerNorm(16)
        self.attn = (
            nn.MultiheadAttention(16, 2, batch_first=True) if is_builtin else Attention(fault)
        )
        self.ln_2 = nn.LayerNorm(16, 1e-6 if fault == "epsilon" else 1e-5)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 16))

    def forward(self, x):
        y = self.ln_1(x)
        if isinstance(self.attn, Attention):
            x = x + self.attn(y)
        else:
            hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            x = x + self.attn(y, y, y, attn_mask=hidden)[0]
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.tokens = nn.Embedding(30, 16, padding_idx=0 if fault == "padding_idx" else None)
        self.positions = nn.Embedding(9, 16)
        self.layers = nn.Sequential(Layer("", True), Layer(fault, False))
        self.head = nn.Linear(16, 30, bias=False)
        if fault != "untied":
            self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.layers(self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))))


class Recurrent(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 7, batch_first=True)
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


class Converted(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(3, 4, 3, bias=False), nn.LSTM(6, 5, batch_first=True)
        self.flat, self.square = nn.Linear(60, 12, False), nn.Linear(12, 12, False)
        self.qkv = nn.Linear(5, 15, False)
        gates = [0, 1, 3, 2] if fault == "gates" else [0, 1, 2, 3]
        flat = W["flat"].reshape(12, 4, 15).swapaxes(1, 2).reshape(12, 60)
        weights = {
            "conv.weight": W["conv"].swapaxes(2, 3) if fault == "kernel" else W["conv"],
            "flat.weight": flat if fault == "flatten" else W["flat"],
            "square.weight": W["square"].T if fault == "square" else W["square"],
            "lstm.weight_ih_l0": blocks(W["ih"], gates),
            "lstm.weight_hh_l0": blocks(W["hh"], gates),
            "lstm.bias_ih_l0": blocks(W["bias_ih"], gates),
            "lstm.bias_hh_l0": blocks(W["bias_hh"], gates) * (fault != "biases"),
            "qkv.weight": blocks(W["qkv"], [1, 0, 2] if fault == "fused" else [0, 1, 2]),
        }
        self.load_state_dict({name: torch.tensor(each.copy()) for name, each in weights.items()})

    def forward(self, x):
        x = self.square(self.flat(self.conv(x).flatten(1)).tanh())
        q, k, v = self.qkv(self.lstm(x.reshape(-1, 2, 6))[0]).chunk(3, -1)
        return (q @ k.mT).softmax(-1) @ v
