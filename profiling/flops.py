"""Counts the FLOPs of a step's matrix products, and measures the device's peak FLOP/s."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count


def flop_counter() -> FlopCounterMode:
    """PyTorch's counter, with formulas for the CPU operators that it lacks. They are given shapes."""
    aten = torch.ops.aten
    formulas: dict[Any, Callable[..., int]] = {
        torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x.numel() * weight[0],
        aten._scaled_dot_product_flash_attention_for_cpu: lambda *qkv, **_: sdpa_flop_count(*qkv[:3]),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *x, **_: 2 * sdpa_flop_count(*x[1:4]),
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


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
