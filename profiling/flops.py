"""Floating-point operations in matrix products: those that a step does, and those that the device can."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack


def _flops(name: str, args: Any, result: Any) -> int:
    if name in ("mm", "bmm", "_linear_pointwise"):
        return 2 * result.numel() * args[0].shape[-1]
    if name in ("addmm", "baddbmm"):
        return 2 * result.numel() * args[1].shape[-1]
    if name.startswith("_scaled_dot_product_"):  # fused attention, counted as its plain form: 2 products, and 4 back
        backward = "backward" in name
        q, k = args[backward], args[backward + 1]
        return (8 if backward else 4) * q.numel() * k.shape[-2]
    return 0


class FlopCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.flops += _flops(function.overloadpacket.__name__, args, result)
        return result


def count_flops(flops: int) -> None:
    """For products that PyTorch's dispatcher does not see."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, FlopCounter):
            mode.flops += flops


def product_rate(device: torch.device, dtype: torch.dtype, product: Callable[[Tensor, Tensor], Tensor]) -> float:
    """The best FLOP/s of square products, which grow until one takes 10 ms."""
    best, side, seconds = 0.0, 128, 0.0
    while seconds < 0.01 and side < 8192:
        side *= 2
        x, seconds = torch.randn(side, side, device=device).to(dtype), float("inf")
        for _ in range(6):
            start = time.perf_counter()
            product(x, x)[0, 0].item()  # reading a value waits for the device
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, 2 * side**3 / seconds)
    return best
