"""Ranges around a module's method, in the forward pass and in the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transept.profiling.ranges import close_span, open_span, span


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, action: Callable[[], None]) -> Tensor:
        ctx.action = action
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.action()
        return grad, None


def annotate(module: nn.Module, method: str, name: str) -> None:
    """The method takes a tensor first, and returns one. Its backward range lasts between their two gradients."""
    plain = getattr(module, method)

    def annotated(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with span(name):
            if not (x.requires_grad and torch.is_grad_enabled()):
                return plain(x, *args, **kwargs)
            y = plain(_OnBackward.apply(x, close_span), *args, **kwargs)
            return _OnBackward.apply(y, partial(open_span, f"{name} backward"))

    vars(module)[method] = annotated
