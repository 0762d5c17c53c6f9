"""Softmax attention itself. Queries are [..., queries, d_head]; keys and values [..., keys, d_head]."""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from transept.core.dropout import dropout

# On a CPU, plain batched products beat the fused kernel up to this many keys.
SHORT = 256


def steady_kernels() -> AbstractContextManager[None]:
    """Leaves out cuDNN's attention, which plans anew for every shape that it meets."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def distances(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys]: how far back each key lies, where the queries are the last of the keys."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def key_mask(keep: Tensor | None) -> Tensor | None:
    """[batch, keys] as a mask over [batch, heads, queries, keys]."""
    return None if keep is None else keep[:, None, None, :]


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None, causal: bool = False, p: float = 0.0
) -> Tensor:
    """softmax(q·k/√d)·v over the `visible` keys, of which each query needs one; `p` is the dropout."""
    queries, keys = q.shape[-2], k.shape[-2]
    causal = causal and queries > 1
    plain = q.is_cpu and (p > 0 or (keys <= SHORT and torch.is_grad_enabled()))
    if causal and (plain or visible is not None or queries != keys):
        past = distances(queries, keys, q.device) >= 0
        visible, causal = past if visible is None else visible & past, False
    if plain:
        return _attend_plainly(q, k, v, visible, p)
    if q.is_cpu and q.element_size() < 4 and keys <= SHORT:  # the 16-bit kernel is slow to start
        with torch.autocast("cpu", enabled=False):
            return scaled_dot_product_attention(
                q.float(), k.float(), v.float(), visible, is_causal=causal
            ).to(q.dtype)
    return scaled_dot_product_attention(q, k, v, visible, dropout_p=p, is_causal=causal)


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, p: float) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    if visible is not None:
        scores = scores + torch.where(visible, 0.0, -math.inf).to(scores.dtype)
    return dropout(scores.softmax(-1), p) @ v
