"""ReLU and the dropout after it, which together keep one tensor for the backward pass where apart they keep two."""

from typing import Any

import torch
from torch import Tensor

from transept.core.nn.dropout import dropout, pooled_mask
from transept.core.nn.native.library import call, runs_natively


def dropped_relu(x: Tensor, p: float) -> Tensor:
    """The same as dropout(relu(x), p)."""
    if p and x.numel() and runs_natively(x):
        mask = pooled_mask(x.shape[:-1].numel(), x.shape[-1], p, x.dtype)
        if mask is not None:
            return _DroppedRelu.apply(x.contiguous(), mask, p)
    return dropout(x.relu(), p)


class _DroppedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, p: float) -> Tensor:
        output = torch.empty_like(x)
        call("dropped_relu", torch.get_num_threads(), *mask.shape, mask.stride(0), x, mask, output)
        ctx.scale = 1 / (1 - p)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output = ctx.saved_tensors[0].contiguous()
        result = torch.empty_like(output)
        call(
            "dropped_relu_backward", torch.get_num_threads(), grad.numel(), ctx.scale, output, grad.contiguous(), result
        )
        return result, None, None
