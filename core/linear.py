"""Matrix products, on the faster of the CPU's two libraries."""

from typing import Any

import torch
from torch import Tensor, nn

from transept.core.machine import prefers_onednn


def uses_onednn(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and prefers_onednn()
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and x.numel() > 0
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] times weight [out, in] transposed, plus bias [out]. Not for autograd: see `linear`."""
    if uses_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad [rows, out] transposed, times x [rows, in]."""
    if not uses_onednn(x):
        return grad.t() @ x
    # oneDNN copies its left operand to transpose it, so the narrower one goes there.
    return product(grad.t(), x.t()) if grad.shape[1] <= x.shape[1] else product(x.t(), grad.t()).t()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(rows, weight.t()).view(x.shape) if ctx.needs_input_grad[0] else None,
            weight_gradient(rows, x.reshape(-1, x.shape[-1])) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `torch.nn.functional.linear`."""
    if torch.is_grad_enabled() and uses_onednn(x):
        return _OneDnnLinear.apply(x, weight, bias)
    return product(x, weight, bias)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias of the product, for a loss that does the product itself."""
        return x, self.weight, self.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(*self.operands(x))
