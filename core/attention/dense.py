"""Attention over every key (Vaswani et al. 2017): to the sequence itself, and across to a source."""

import math

import torch
from torch import Tensor, nn

from transept.core.attention.base import Attention, join_heads, split_heads
from transept.core.attention.config import AttentionConfig
from transept.core.attention.kernels import attend, distances, key_mask
from transept.core.attention.state import LayerState
from transept.core.nn.dropout import Dropout
from transept.core.nn.linear import Linear
from transept.core.nn.native.attention import short_attention, suits


class DenseAttention(Attention):
    def __init__(self, config: AttentionConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.scale_scores, self.max_distance, self.distance_bias = config.scale_scores, config.max_distance, None
        if config.distance_buckets:
            self.shared = ("distance_bias",)
            self.distance_bias = nn.Parameter(torch.zeros(config.distance_buckets, config.heads))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: LayerState) -> Tensor:
        q = q if self.scale_scores else q * self.d_head**0.5
        if state.packed_mask is not None:
            return attend(q, k, v, state.packed_mask, False, self.dropout.rate, self._bias(q, k))
        return attend(q, k, v, key_mask(state.keep), self.causal, self.dropout.rate, self._bias(q, k))

    def _bias(self, q: Tensor, k: Tensor) -> Tensor | None:
        """[heads, queries, keys] (Raffel et al. 2020): near distances have a bucket each, and far ones share them."""
        if self.distance_bias is None:
            return None
        distance = distances(q.shape[2], k.shape[2], q.device)
        count, size = len(self.distance_bias) // (1 if self.causal else 2), distance.abs()
        near = count // 2
        far = near + ((size.clamp(min=near) / near).log() / math.log(self.max_distance / near) * (count - near)).long()
        buckets = torch.where(size < near, size, far.clamp(max=count - 1)) + count * (
            (distance < 0) & (not self.causal)
        )
        return nn.functional.embedding(buckets, self.distance_bias).permute(2, 0, 1)

    def forward(self, x: Tensor, state: LayerState, memory: Tensor | None = None) -> Tensor:
        plain = self.scale_scores and self.distance_bias is None and state.positions is None
        if not (self.training and plain and suits(x, x, self.heads, self.d_head)):
            return super().forward(x, state, memory)
        rotary = self.rotary.tables(state.positions_of(x)[0]) if self.rotary else None
        projections = [self.query_key_value(x)]
        return self.output(short_attention(projections, self.heads, state.keep, self.dropout.rate, self.causal, rotary))


class CrossAttention(nn.Module):
    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        self.heads, self.d_head, self.scale_scores = config.heads, config.d_head, config.scale_scores
        inner = config.heads * config.d_head
        self.query = Linear(config.d_model, inner, config.attention_bias)
        self.key_value = Linear(config.d_model, 2 * inner, config.attention_bias)
        self.output = Linear(inner, config.d_model, config.attention_bias)
        self.dropout = Dropout(config.attention_dropout)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        """x [batch · beam, length, d_model]. A sentence's hypotheses share one copy of its keys."""
        source, q = state.source, self.query(x)
        q = q if self.scale_scores else q * self.d_head**0.5
        plain = state.cache is None and state.packed_source_mask is None
        if self.training and plain and source is not None and suits(x, source, self.heads, self.d_head):
            projections = [q, self.key_value(source)]
            return self.output(short_attention(projections, self.heads, state.source_keep, self.dropout.rate))
        k, v = state.source_cache or split_heads(self.key_value(source), self.heads, self.d_head)
        if state.cache is not None and not state.source_cache:
            k, v = state.source_cache = [k.contiguous(), v.contiguous()]
        q = q.view(k.shape[0], -1, self.heads, self.d_head).transpose(1, 2)
        visible = key_mask(state.source_keep) if state.packed_source_mask is None else state.packed_source_mask
        context = attend(q, k, v, visible, p=self.dropout.rate)
        return self.output(join_heads(context)).view(x.shape)
