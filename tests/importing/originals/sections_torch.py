"""PyTorch models that need float32 in places. Run, it prints each one's loss under autocast."""

import json
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Sections(nn.Module):
    """Each branch overflows, underflows or loses its digits in 16 bits."""

    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(4, 64), nn.Linear(4, 64), nn.Linear(64, 3)
        self.register_buffer("positions", torch.arange(64) * 37.0 + 1001)
        self.table = nn.Embedding(5000, 64)

    def forward(self, x):
        h = (self.first(x) * 900).float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        h = h * torch.cos(self.positions + x[:, :1].float())
        h = h + (self.first(x).float() * 60000 * 8).tanh()
        with torch.autocast("cpu", enabled=False):
            h = h + torch.sin(self.wide(x * 3000))
        ids = (x[:, :1].abs() * 1000).long().expand(-1, 2)
        heads = self.first(x).reshape(-1, 1, 4, 16)
        hidden = torch.finfo(torch.float32).min * (x[:, None, None] > x[:, None, None, :1])
        seen = functional.scaled_dot_product_attention(heads, heads, heads, hidden).flatten(1)
        # Every draw is below 1.
        kept = torch.rand_like(x[:, :1]) < 1 if self.training else 1
        return self.last((h + self.table(ids).sum(1) + seen) * kept)


def llama(vocabulary):
    """Its residual stream is large, and its heads read positions, as a trained one's do."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes, **heads))
    block = model.model.layers[0].self_attn
    with torch.no_grad():
        model.model.embed_tokens.weight *= 20000
        for layer, factor in ((block.q_proj, 25), (block.k_proj, 25), (model.lm_head, 30)):
            layer.weight *= factor
        block.v_proj.weight *= 500
        block.o_proj.weight *= 1500
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    model = llama(int(sys.argv[1])) if sys.argv[1:] else Sections()
    x, y = (torch.from_numpy(np.load(f"{name}.npy")) for name in ("inputs", "labels"))
    losses = {}
    for name in ("float32", "mixed_float16", "mixed_bfloat16"):
        dtype = getattr(torch, name.removeprefix("mixed_"))
        with torch.autocast("cpu", dtype, enabled=name != "float32"):
            output = model(x)
        logits = getattr(output, "logits", output).float()
        losses[name] = functional.cross_entropy(logits.flatten(0, -2), y.long().flatten()).item()
    print(json.dumps(losses))
