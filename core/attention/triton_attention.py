"""The Triton kernels for packed rows, as an operator that autograd, torch.compile and a CUDA graph accept."""

from typing import Any

import torch
import triton
from torch import Tensor

from transept.core.attention.triton_kernels import row_attention_backward, row_attention_forward

# Queries in a tile, warps and pipeline stages. With these, neither kernel spills a register on Hopper.
_LAUNCHES = {row_attention_forward: (64, 4, 2), row_attention_backward: (32, 8, 2)}


def row_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, p: float) -> Tensor:
    """The same as `attend`, for 16-bit inputs [rows, heads, length, d_head] and a mask [rows, 1, queries, keys]."""
    # Drawn on the device, so that each replay of a graph has another.
    seed = torch.randint(1 << 32, (), device=q.device) if p else None
    return _forward(q.to(v.dtype), k.to(v.dtype), v, visible, seed, p)[0]


def _launch(
    kernel: Any, tensors: list[Tensor], visible: Tensor, seed: Tensor | None, log_sums: Tensor, p: float
) -> None:
    (rows, heads, queries, d_head), keys = tensors[0].shape, tensors[1].shape[2]
    query_tile, warps, stages = _LAUNCHES[kernel]
    addressed = tuple(tensors), tuple(x.stride() for x in tensors), visible.contiguous(), seed, log_sums
    sizes = queries, keys, d_head, p, query_tile, max(16, triton.next_power_of_2(keys))
    kernel[heads, rows](*addressed, *sizes, num_warps=warps, num_stages=stages)


def _empty_heads(x: Tensor) -> Tensor:
    """Like x [rows, heads, length, d_head], but with each token's heads side by side, so that they join uncopied."""
    rows, heads, length, d_head = x.shape
    return x.new_empty(rows, length, heads, d_head).transpose(1, 2)


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_heads(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_heads(q), _empty_heads(k), _empty_heads(v)


@torch.library.custom_op("transept::row_attention", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, seed: Tensor | None, p: float) -> tuple[Tensor, Tensor]:
    output, log_sums = _empty_outputs(q)
    _launch(row_attention_forward, [q, k, v, output], visible, seed, log_sums, p)
    return output, log_sums


@torch.library.custom_op("transept::row_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    seed: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(q, k, v)
    _launch(row_attention_backward, [q, k, v, output, *gradients, grad], visible, seed, log_sums, p)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.p = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, grad, ctx.p), None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save)
