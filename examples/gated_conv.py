"""A language model without attention, as an example of `model.factory`.

pretrain run --recipe examples/gated_conv.yaml
"""

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Mixes each feature with its own recent past, and gates the result."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.spread = nn.Linear(width, 4 * width)
        self.mix = nn.Conv1d(2 * width, 2 * width, reach, groups=2 * width)
        self.gather = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        values, gate = self.spread(self.norm(x)).chunk(2, dim=-1)
        # Padded on the left alone, so that no token sees a later one.
        past = F.pad(values.transpose(1, 2), (self.mix.kernel_size[0] - 1, 0))
        return x + self.gather(self.mix(past).transpose(1, 2) * F.silu(gate))


class GatedConv(nn.Module):
    def __init__(self, vocab: int, width: int = 128, layers: int = 4, reach: int = 8) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, reach) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
