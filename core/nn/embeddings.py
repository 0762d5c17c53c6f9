"""Tokens and their positions, as vectors."""

import math

import torch
from torch import Tensor, nn

from transept.core.errors import UserError
from transept.core.nn.dropout import Dropout
from transept.core.settings import Settings


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[positions, width]: sin(p / 10000^(2i/width)) in column 2i, and its cosine in column 2i + 1."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float64) / width
    angles = positions[:, None] * 10000.0**-exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


class SinusoidalPositions(nn.Module):
    table: Tensor

    def __init__(self, count: int, width: int, height: float = 1.0) -> None:
        super().__init__()
        self.height = height
        table = height * sinusoids(torch.arange(count, device="cpu"), width).float()
        self.register_buffer("table", table, persistent=False)

    def forward(self, start: int, end: int) -> Tensor:
        if end > len(self.table):
            positions = torch.arange(start, end, device=self.table.device)
            return self.height * sinusoids(positions, self.table.shape[1]).to(self.table)
        return self.table[start:end]


class LearnedPositions(nn.Module):
    """One table; or, if axial, two narrow ones for a position's row and column (Kitaev et al. 2020)."""

    def __init__(self, count: int, width: int, std: float, axial: bool) -> None:
        super().__init__()
        self.count, self.side = count, math.isqrt(count - 1) + 1
        shapes = [(self.side, width // 2), (self.side, width - width // 2)] if axial else [(count, width)]
        self.tables = nn.ParameterList(torch.empty(shape).normal_(std=std) for shape in shapes)

    def forward(self, start: int, end: int) -> Tensor:
        if end > self.count:
            raise UserError(f"This model learned {self.count} positions (-maxPositions), and cannot read {end}.")
        if len(self.tables) == 1:
            return self.tables[0][start:end]
        rows, columns = self.tables
        grid = torch.cat([rows.repeat_interleave(self.side, 0), columns.repeat(self.side, 1)], -1)
        return grid[start:end]


def token_table(count: int, width: int, settings: Settings) -> nn.Embedding:
    # Half the usual deviation: with tied weights, a model otherwise starts out sure that each token repeats.
    std = settings.init_std or settings.d_model**-0.5 / 2
    return nn.Embedding.from_pretrained(torch.empty(count, width).normal_(std=std), freeze=False)


class Embeddings(nn.Module):
    def __init__(self, tokens: nn.Module, settings: Settings) -> None:
        super().__init__()
        count, width = settings.max_positions, settings.d_model
        self.tokens = tokens
        self.scale = math.sqrt(width) if settings.scale_embeddings else 1.0
        self.positions: nn.Module | None = None
        if settings.positions == "sinusoidal":
            self.positions = SinusoidalPositions(count, width)
        elif settings.positions == "hybrid":
            # Cross-attention has no rotary positions, so it needs these; they are low, not to drown the tokens.
            self.positions = SinusoidalPositions(count, width, height=0.5)
        elif settings.positions in ("learned", "axial"):
            std = self.scale * (settings.init_std or width**-0.5) / 2
            self.positions = LearnedPositions(count, width, std, axial=settings.positions == "axial")
        self.dropout = Dropout(settings.embedding_dropout)

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """tokens [batch, length], the first at position `start` → [batch, length, d_model]."""
        x = self.tokens(tokens) * self.scale
        if self.positions is not None:
            x = x + self.positions(start, start + tokens.shape[1])
        return self.dropout(x)
