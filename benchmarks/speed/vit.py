"""A small vision transformer, as timm writes one. It is both imported and the peer's model."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int, indexed: bool) -> None:
        super().__init__()
        self.heads, self.indexed = heads, indexed
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        joined = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        joined = joined.permute(2, 0, 3, 1, 4)
        parts = (joined[0], joined[1], joined[2]) if self.indexed else joined.unbind()
        attended = functional.scaled_dot_product_attention(*parts)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class ViT(nn.Module):
    def __init__(
        self, classes: int, side: int, patch: int, width: int, heads: int, depth: int, indexed: bool
    ) -> None:
        """An `indexed` one picks its queries, keys and values as torchvision's Swin does."""
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads, indexed) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])
