"""The base class of relative and adaptive attention, which score by distance and carry memory between batches."""

import torch
from torch import Tensor

from transept.core.attention.base import Attention, split_heads
from transept.core.attention.kernels import distances, key_mask
from transept.core.attention.state import LayerState
from transept.core.nn.linear import Linear


class MemoryAttention(Attention):
    """Keys and values come from the memory and the input; queries from the input alone."""

    def build_projections(self, d_model: int, inner: int, bias: bool) -> None:
        self.query = Linear(d_model, inner, bias)
        self.key_value = Linear(d_model, 2 * inner, bias)

    def project(self, x: Tensor, memory: Tensor | None, state: LayerState) -> tuple[Tensor, ...]:
        context = x if memory is None else torch.cat([memory.to(x.dtype), x], 1)
        (q,) = split_heads(self.query(x), self.heads, self.d_head)
        return q, *split_heads(self.key_value(context), self.heads, self.d_head)

    def distance_range(self, q: Tensor, k: Tensor) -> Tensor:
        """The query-key distances in descending order, as `by_key` expects them in its columns.

        A few more than it reads round the count up to a multiple of 8, without which a GPU's products are slow.
        """
        keys = k.shape[-2]
        count = keys + (1 if self.causal else q.shape[-2])
        return keys - 1 - torch.arange(count + -count % 8, device=q.device)

    def visible(self, q: Tensor, k: Tensor, state: LayerState, nearest: int, farthest: int) -> Tensor:
        """[..., queries, keys]: keys at these distances. A two-way layer looks as far ahead as back."""
        distance = distances(q.shape[-2], k.shape[-2], q.device)
        visible = (distance >= (nearest if self.causal else -farthest)) & (distance <= farthest)
        attention_mask = key_mask(state.keep)
        return visible if attention_mask is None else visible & attention_mask


def by_key(by_distance: Tensor, keys: int) -> Tensor:
    """Transformer-XL's relative shift: scores [..., queries, distances] become [..., queries, keys].

    Each row starts one column earlier than the row above, so this is a view. In a causal layer
    the places of future keys hold other rows' scores, which the mask then hides.
    """
    queries, width = by_distance.shape[-2:]
    flat = by_distance.flatten(-2)[..., queries - 1 : queries - 1 + queries * (width - 1)]
    return flat.unflatten(-1, (queries, width - 1))[..., :keys]
