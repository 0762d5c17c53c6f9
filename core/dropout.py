"""Dropout. On a CPU its masks are cut from raw random bits, at a small part of the cost of PyTorch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


class _Masked(torch.autograd.Function):
    """residual + x · keep · scale, keeping one byte an element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale, ctx.dtype = scale, x.dtype
        kept = keep.to(x.dtype).mul_(x)
        return kept.mul_(scale) if residual is None else torch.add(residual, kept, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keep,) = ctx.saved_tensors
        masked = keep.to(ctx.dtype).mul_(grad.to(ctx.dtype)).mul_(ctx.scale)
        return masked, None, None, grad if ctx.needs_input_grad[3] else None


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`x` with a share `p` of its elements dropped, added to `residual` if there is one."""
    if p and x.is_cpu and not torch.compiler.is_compiling():
        # Seeded from PyTorch's generator, so that whatever replays that generator replays this mask.
        generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
        draws = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
        dropped = round(p * _LEVELS)
        keep = torch.from_numpy((draws >= dropped).view(np.uint8)).view(x.shape)
        return _Masked.apply(x, keep, _LEVELS / (_LEVELS - dropped), residual)
    x = nn.functional.dropout(x, p) if p else x
    return x if residual is None else residual + x


class Dropout(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return dropout(x, self.rate, residual)
