"""Dropout. On a CPU, drawing a mask costs more than the layer that it follows, so masks are cut ready-made.

A mask is a window, at a random offset, on a long pool of independent draws. Every element is dropped with
the right probability, independently of the steps before; two masks may overlap, but shifted against each other.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OFFSETS = 1 << 20
_WINDOW = 1 << 21  # a larger tensor's rows overlap each other in the same way
_SLACK = 16  # a kernel reads whole registers, past a mask's end


@functools.lru_cache(maxsize=8)
def _pool(p: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(0).random(_OFFSETS + _WINDOW + _SLACK, np.float32) >= p
    with torch.inference_mode(False):
        return torch.from_numpy(kept / np.float32(1 - p)).to(dtype)


class _Masked(torch.autograd.Function):
    """residual + x · mask. The mask is a view of the pool, so nothing is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, residual: Tensor | None) -> Tensor:
        ctx.mask = mask
        return x * mask if residual is None else torch.addcmul(residual, x.to(residual.dtype), mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.mask, None, grad if ctx.needs_input_grad[2] else None


def pooled_mask(rows: int, width: int, p: float, dtype: torch.dtype) -> Tensor | None:
    """[rows, width] of 0 and 1 / (1 - p); or None if the pool is too short for it."""
    stride = min(width, (_WINDOW - width) // rows)
    if stride < min(width, 8):
        return None
    # PyTorch's generator picks the offset, so whatever replays that generator replays the mask.
    return _pool(p, dtype).as_strided((rows, width), (stride, 1), int(torch.randint(_OFFSETS, ())))


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`x` with a share `p` of its elements dropped, added to `residual` if there is one."""
    if p and x.is_cpu and not torch.compiler.is_compiling() and x.numel():
        mask = pooled_mask(x.shape[:-1].numel(), x.shape[-1], p, (x if residual is None else residual).dtype)
        if mask is not None:
            return _Masked.apply(x, mask.view(x.shape), residual)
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
