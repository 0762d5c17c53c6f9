"""Attention over every key (Vaswani et al. 2017): to the sequence itself, and across to a source."""

from torch import Tensor, nn

from transept.core.attention.base import Attention, join_heads, split_heads
from transept.core.attention.kernels import attend, key_mask
from transept.core.attention.state import LayerState
from transept.core.nn.dropout import Dropout
from transept.core.nn.linear import Linear
from transept.core.nn.native.attention import short_attention, suits
from transept.core.settings import Settings


class DenseAttention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: LayerState) -> Tensor:
        return attend(q, k, v, key_mask(state.keep), self.causal, self.dropout.rate)

    def forward(self, x: Tensor, state: LayerState, memory: Tensor | None = None) -> Tensor:
        if not (self.training and state.cache is None and suits(x, x, self.heads, self.d_head)):
            return super().forward(x, state, memory)
        waves = self.rotary.tables(0, x.shape[1], x.dtype) if self.rotary else None
        projections = [self.query_key_value(x)]
        return self.output(short_attention(projections, self.heads, state.keep, self.dropout.rate, self.causal, waves))


class CrossAttention(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.heads, self.d_head = settings.heads, settings.d_head
        inner = settings.heads * settings.d_head
        self.query = Linear(settings.d_model, inner, settings.attention_bias)
        self.key_value = Linear(settings.d_model, 2 * inner, settings.attention_bias)
        self.output = Linear(inner, settings.d_model, settings.attention_bias)
        self.dropout = Dropout(settings.attention_dropout)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        """x [batch · beam, length, d_model]. A sentence's hypotheses share one copy of its keys."""
        source = state.source
        if self.training and state.cache is None and source is not None and suits(x, source, self.heads, self.d_head):
            projections = [self.query(x), self.key_value(source)]
            return self.output(short_attention(projections, self.heads, state.source_keep, self.dropout.rate))
        k, v = state.source_cache or split_heads(self.key_value(source), self.heads, self.d_head)
        if state.cache is not None and not state.source_cache:
            k, v = state.source_cache = [k.contiguous(), v.contiguous()]
        q = self.query(x).view(k.shape[0], -1, self.heads, self.d_head).transpose(1, 2)
        context = attend(q, k, v, key_mask(state.source_keep), p=self.dropout.rate)
        return self.output(join_heads(context)).view(x.shape)
