"""Token embeddings and position embeddings."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from transept.core.errors import UserError
from transept.core.nn.dropout import Dropout


def sinusoids(positions: Tensor, width: int, layout: str = "interleaved") -> Tensor:
    """[positions, width]: sin(p / 10000^(2i/width)) in column 2i, and its cosine in column 2i + 1.

    The `marian` layout has all the sines first. So has `fairseq`, whose last exponent is exactly 1.
    """
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float64)
    angles = positions[:, None] * 10000.0 ** -(exponents / (width - 2 * (layout == "fairseq")))
    return torch.stack([angles.sin(), angles.cos()], 2 if layout == "interleaved" else 1).flatten(1)[:, :width]


class FixedPositions(nn.Module):
    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return embedding(positions, self.table)


class LearnedPositions(nn.Module):
    """One table; or, if axial, two narrow ones for a position's row and column (Kitaev et al. 2020)."""

    def __init__(self, count: int, width: int, std: float, axial: bool) -> None:
        super().__init__()
        self.count, self.side = count, math.isqrt(count - 1) + 1
        shapes = [(self.side, width // 2), (self.side, width - width // 2)] if axial else [(count, width)]
        self.tables = nn.ParameterList(torch.empty(shape).normal_(std=std) for shape in shapes)

    def forward(self, positions: Tensor) -> Tensor:
        if len(self.tables) == 1:
            return embedding(positions, self.tables[0])
        rows, columns = self.tables
        return torch.cat([embedding(positions // self.side, rows), embedding(positions % self.side, columns)], -1)


class Embeddings(nn.Module):
    def __init__(self, tokens: nn.Module, scale: float, positions: nn.Module | None, norm: nn.Module, p: float) -> None:
        super().__init__()
        self.tokens, self.scale, self.positions, self.norm, self.dropout = tokens, scale, positions, norm, Dropout(p)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """tokens [batch, length] at positions [batch or 1, length], by default from 0 → [batch, length, d_model]."""
        x, length = self.tokens(tokens) * self.scale, tokens.shape[1]
        if (
            positions is None
            and isinstance(self.positions, LearnedPositions)
            and length > (most := self.positions.count)
        ):
            raise UserError(f"This model learned {most} positions (-maxPositions), and cannot read {length}.")
        if self.positions is not None:
            x = x + self.positions(torch.arange(length, device=x.device) if positions is None else positions)
        return self.dropout(self.norm(x))
