"""The decoder-only Transformer."""

import torch
from torch import Tensor

from transept.core.attention import Attention
from transept.core.attention.state import LayerState
from transept.core.data.tokenizers import Tokenizer
from transept.core.nn.embeddings import Embeddings, token_table
from transept.core.nn.loss import SoftmaxOutput
from transept.core.settings import Settings
from transept.core.training.task import Model
from transept.core.transformer.layers import Stack
from transept.lm.large_vocabulary import AdaptiveEmbedding, AdaptiveSoftmax, SampledSoftmax

Memory = list[Tensor]  # each layer's earlier inputs [batch, length, d_model]; empty if there are none


class Decoder(Model):
    def __init__(self, settings: Settings, vocabulary: int) -> None:
        super().__init__()
        s = settings
        if s.cutoffs:
            adaptive = AdaptiveEmbedding(vocabulary, s)
            self.embeddings, self.output = Embeddings(adaptive, s), AdaptiveSoftmax(adaptive, s)
        else:
            table = token_table(vocabulary, s.d_model, s)
            tied = table if s.tie_embeddings else None
            self.embeddings = Embeddings(table, s)
            self.output = (
                SampledSoftmax(vocabulary, s, tied)
                if s.sampled_softmax
                else SoftmaxOutput(s.d_model, vocabulary, s.output_bias, tied)
            )
        self.stack = Stack(s, s.layers, causal=True)

    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.stack.each_layer()]

    def forward(self, tokens: Tensor, memory: Memory | None = None, overlap: int = 0) -> tuple[Tensor, Memory]:
        """tokens [batch, length] → hidden states [batch, length, d_model], and the memory for what follows.

        The last `overlap` tokens will be fed again, so they stay out of that memory.
        """
        lengths = [attention.memory_length() for attention in self.attentions()]
        states = [
            LayerState(memory=memory[i] if memory else None, remember=length > 0) for i, length in enumerate(lengths)
        ]
        hidden = self.stack(self.embeddings(tokens), states)
        fresh = max(0, tokens.shape[1] - overlap)
        return hidden, [_remembered(state, fresh, length) for state, length in zip(states, lengths) if length]

    def decode(self, tokens: Tensor, states: list[LayerState], position: int) -> Tensor:
        """The tokens that follow those in the states' caches → the next one's log-probabilities [batch, vocabulary]"""
        return self.output.log_probs(self.stack(self.embeddings(tokens, position), states)[:, -1])


def _remembered(state: LayerState, fresh: int, length: int) -> Tensor:
    assert state.seen is not None
    seen = state.seen[:, :fresh].nan_to_num(0, 0, 0)  # a skipped, non-finite step must not spoil the next
    return (seen if state.memory is None else torch.cat([state.memory, seen], 1))[:, -length:]


def build_model(settings: Settings, tokenizers: list[Tokenizer]) -> Decoder:
    return Decoder(settings, len(tokenizers[0]))
