"""Three unlike models in PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


class DoubleConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.GroupNorm(2, outputs),
            nn.LeakyReLU(0.1),
        )

    def forward(self, x):
        return self.body(x)


class UNet(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.down = nn.ModuleList([DoubleConv(3, 4), DoubleConv(4, 8), DoubleConv(8, 16)])
        self.pool = nn.MaxPool2d(2)
        self.dropout = nn.Dropout2d(0.2)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.merge1, self.merge2 = DoubleConv(16, 8), DoubleConv(12, 4)
        self.head = nn.Conv2d(4, classes, 1)

    def forward(self, x):
        first = self.down[0](x)
        second = self.down[1](self.pool(first))
        x = self.dropout(self.down[2](self.pool(second)))
        x = self.merge1(torch.cat([self.up(x), second], 1))
        x = F.interpolate(x, first.shape[2:], mode="bilinear", align_corners=True)
        return self.head(self.merge2(torch.cat([x, first], 1)))


class Encoder(nn.Module):
    """PyTorch's own transformer layers, over padded ids."""

    def __init__(self, vocabulary=50, width=16, classes=3):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(1, 32, width) * 0.02)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(width, classes)

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[:, : ids.shape[1]]
        return self.head(self.encoder(x, src_key_padding_mask=ids == 0).mean(1))


class Tagger(nn.Module):
    def __init__(self, vocabulary=40, width=8, tags=5):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.embedding.weight.requires_grad_(False)
        self.lstm = nn.LSTM(width, 6, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 7, batch_first=True)
        self.tags = nn.Linear(12, tags)
        self.sentence = nn.Linear(7, 2)

    def forward(self, ids):
        x, _ = self.lstm(self.embedding(ids))
        _, hidden = self.gru(x)
        return self.tags(x), self.sentence(hidden[-1])
