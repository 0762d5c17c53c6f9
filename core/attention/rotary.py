"""Rotary positions (Su et al. 2021): queries and keys are turned, so that a score depends on their distance."""

import torch
from torch import Tensor, nn

from transept.core.nn.embeddings import SinusoidalPositions

# With this score at the peak, about two thirds of an aimed head's weight falls within one token of it.
PEAK_SCORE = 11


class Rotary(nn.Module):
    def __init__(self, count: int, d_head: int) -> None:
        super().__init__()
        self.waves = SinusoidalPositions(count, d_head)

    def tables(self, start: int, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each [length, d_head]: the signed sine that a column's partner is multiplied by, and its own cosine."""
        sin, cos = self.waves(start, start + length).to(dtype).unflatten(1, (-1, 2)).unbind(2)
        return torch.cat([-sin, sin], 1), torch.cat([cos, cos], 1)

    def forward(self, q: Tensor, k: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """[..., length, d_head] from position `start`. Columns i and i + d_head / 2 turn as one pair."""
        sin, cos = self.tables(start, q.shape[-2], q.dtype)
        q, k = (torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (q, k))
        return q, k

    def aimed(self, offsets: list[int]) -> tuple[Tensor, Tensor]:
        """A query and a key for each head, [heads, d_head], whose score peaks where the key is `offset` ahead."""
        sin, cos = self.tables(0, max(map(abs, offsets)) + 1, torch.float32)
        turned_ones = (sin + cos) * (PEAK_SCORE / sin.shape[1] ** 0.5) ** 0.5
        return turned_ones[[max(0, n) for n in offsets]], turned_ones[[max(0, -n) for n in offsets]]
