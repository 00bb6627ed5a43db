"""PyTorch's side of the models that only in_flax.py has besides."""

import torch
from arrays import W
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.square, self.up = nn.Linear(12, 12, False), nn.ConvTranspose2d(3, 4, 3, 2, bias=False)
        weights = {"square.weight": W["square"], "up.weight": W["conv"].swapaxes(0, 1)}
        self.load_state_dict({name: torch.tensor(each.copy()) for name, each in weights.items()})

    def forward(self, x):
        return nn.functional.leaky_relu(self.up(self.square(x).reshape(-1, 3, 2, 2)), 0.2)
