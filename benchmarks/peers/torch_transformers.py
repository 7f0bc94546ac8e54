"""GPT-2 and Llama in plain PyTorch. Each model's `forward` returns the loss."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, bias=bias)
        self.norm2 = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)
        self.up = nn.Linear(width, 4 * width, bias)
        self.down = nn.Linear(4 * width, width, bias)
        # GPT-2 has biases and the tanh GELU; nanoGPT's recipe has neither.
        self.gelu = nn.GELU("tanh" if bias else "none")

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(
        self, vocab: int, length: int, layers: int, width: int, heads: int, bias: bool
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, bias) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=bias)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if residual else 1))

    def forward(self, rows: Tensor) -> Tensor:
        """Returns the mean loss of predicting each token of `rows` from those before it."""
        x = self.tokens(rows[:, :-1]) + self.positions.weight[: rows.shape[1] - 1]
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.heads = [heads, kv_heads, kv_heads]
        self.norm1 = nn.RMSNorm(width)
        self.norm2 = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, width // heads * sum(self.heads), False)
        self.out = nn.Linear(width, width, False)
        self.gate_up = nn.Linear(width, 8 * width, False)
        self.down = nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def apply_rope(y: Tensor) -> Tensor:
            first, second = y.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(
                y
            )

        q, k, v = (
            self.qkv(self.norm1(x))
            .unflatten(-1, (sum(self.heads), -1))
            .transpose(1, 2)
            .split(self.heads, 1)
        )
        mixed = F.scaled_dot_product_attention(
            apply_rope(q), apply_rope(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(
        self, vocab: int, length: int, layers: int, width: int, heads: int, kv_heads: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.norm = nn.RMSNorm(width)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, kv_heads) for _ in range(layers))
        half = width // heads // 2
        angles = torch.arange(length)[:, None] * 5e5 ** -(torch.arange(half) / half)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.tokens(rows[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(
            F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), rows[:, 1:].flatten()
        )
