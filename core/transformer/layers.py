"""The Transformer's layer, and a stack of them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from transept.core.attention import attention_backend
from transept.core.attention.dense import CrossAttention
from transept.core.attention.state import LayerState
from transept.core.nn.dropout import Dropout
from transept.core.nn.linear import Linear
from transept.core.nn.native.relu import dropped_relu
from transept.core.settings import Settings
from transept.core.transformer.reversible import run_reversibly


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": nn.functional.gelu,
    "quickgelu": quick_gelu,
}


class FeedForward(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.expand = Linear(settings.d_model, settings.d_ff)
        self.activation = ACTIVATIONS[settings.activation]
        self.dropout = Dropout(settings.activation_dropout)
        self.contract = Linear(settings.d_ff, settings.d_model)
        self.chunks = settings.ff_chunks

    def forward(self, x: Tensor) -> Tensor:
        if self.chunks == 1:
            return self._piece(x)
        # Each piece is run again in the backward pass, so only one piece's wide activations ever exist.
        run = partial(checkpoint, self._piece, use_reentrant=False) if torch.is_grad_enabled() else self._piece
        return torch.cat([run(piece) for piece in x.chunk(self.chunks, 1)], 1)

    def _piece(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        fused = self.activation is torch.relu
        return self.contract(dropped_relu(x, self.dropout.rate) if fused else self.dropout(self.activation(x)))


class Layer(nn.Module):
    """Self-attention, cross-attention in a decoder, and a feed-forward network, each with its residual."""

    def __init__(self, settings: Settings, causal: bool, cross: bool) -> None:
        super().__init__()
        self.pre_norm = settings.norm == "pre"
        self.attention = attention_backend(settings)(settings, causal)
        self.attention_norm = nn.LayerNorm(settings.d_model)
        self.cross_attention = CrossAttention(settings) if cross else None
        if cross:
            self.cross_norm = nn.LayerNorm(settings.d_model)
        self.feed_forward = None if settings.persistent_memory else FeedForward(settings)
        if self.feed_forward:
            self.feed_forward_norm = nn.LayerNorm(settings.d_model)
        self.dropout = Dropout(settings.residual_dropout)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        """[batch, length, d_model] in and out."""
        x = self._sublayer(self.attention_norm, self._self_attention(x, state), x)
        if self.cross_attention:
            x = self._sublayer(self.cross_norm, partial(self.cross_attention, state=state), x)
        return self._sublayer(self.feed_forward_norm, self.feed_forward, x) if self.feed_forward else x

    def first_half(self, x: Tensor, state: LayerState) -> Tensor:
        """F of a reversible layer: self-attention, with no residual."""
        return self.dropout(self._self_attention(x, state)(self.attention_norm(x)))

    def second_half(self, x: Tensor, state: LayerState) -> Tensor:
        """G of a reversible layer: all that the rest of the layer adds to `x`."""
        assert self.feed_forward is not None
        if not self.cross_attention:
            return self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        read = self.dropout(self.cross_attention(self.cross_norm(x), state))
        return self.dropout(self.feed_forward(self.feed_forward_norm(x + read)), read)

    def _self_attention(self, x: Tensor, state: LayerState) -> Callable[[Tensor], Tensor]:
        if state.remember:
            state.seen = x.detach()
        memory = self.attention_norm(state.memory) if self.pre_norm and state.memory is not None else state.memory
        return partial(self.attention, state=state, memory=memory)

    def _sublayer(self, norm: nn.Module, body: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return self.dropout(body(norm(x)), x) if self.pre_norm else norm(self.dropout(body(x), x))


class Stack(nn.Module):
    def __init__(self, settings: Settings, depth: int, causal: bool, cross: bool = False) -> None:
        super().__init__()
        self.reversible, self.rev_threshold = settings.reversible, settings.rev_threshold
        self.layers = nn.ModuleList(Layer(settings, causal, cross) for _ in range(depth))
        self.norm = nn.LayerNorm(settings.d_model) if settings.norm == "pre" and settings.final_norm else nn.Identity()
        first, *others = (layer.attention for layer in self.each_layer())
        for attention in others:
            for name in first.shared:
                setattr(attention, name, getattr(first, name))
        if settings.init_std:
            for name, module in self.named_modules():
                if isinstance(module, Linear):
                    # Every layer's attention writes into the same residual stream.
                    nn.init.normal_(module.weight, std=settings.init_std / (depth if name.endswith("output") else 1))

    def each_layer(self) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def forward(self, x: Tensor, states: list[LayerState]) -> Tensor:
        """x [batch, length, d_model], and one state for each layer."""
        if self.reversible:
            return self.norm(run_reversibly(self.each_layer(), x, states, rebuild=x.shape[1] > self.rev_threshold))
        for layer, state in zip(self.layers, states):
            x = layer(x, state)
        return self.norm(x)
