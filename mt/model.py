"""The encoder-decoder Transformer (Vaswani et al. 2017)."""

from dataclasses import dataclass

from torch import Tensor

from transept.core.attention.state import KeyValueCache, LayerState
from transept.core.data.tokenizers import Tokenizer
from transept.core.nn.embeddings import Embeddings, token_table
from transept.core.nn.loss import SoftmaxOutput
from transept.core.settings import Settings
from transept.core.training.task import Model
from transept.core.transformer.layers import Stack


@dataclass
class Decoding:
    """What the decoder keeps between steps."""

    states: list[LayerState]
    position: int = 0

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, in this order; and, if some sentences are done, only these others."""
        for state in self.states:
            assert state.cache is not None and state.source_cache is not None
            state.cache.select(rows)
            if sentences is not None:
                state.source_cache = [part.index_select(0, sentences) for part in state.source_cache]
                state.source_keep = None if state.source_keep is None else state.source_keep[sentences]


class Transformer(Model):
    output: SoftmaxOutput

    def __init__(self, settings: Settings, source_vocabulary: int, target_vocabulary: int) -> None:
        super().__init__()
        s = settings
        target_table = token_table(target_vocabulary, s.d_model, s)
        source_table = (
            target_table if s.tie_embeddings and s.joint_vocab else token_table(source_vocabulary, s.d_model, s)
        )
        self.source_embeddings = Embeddings(source_table, s)
        self.target_embeddings = Embeddings(target_table, s)
        self.encoder = Stack(s, s.encoder_layers, causal=False)
        self.decoder = Stack(s, s.decoder_layers, causal=True, cross=True)
        self.output = SoftmaxOutput(
            s.d_model, target_vocabulary, s.output_bias, target_table if s.tie_embeddings else None
        )

    def encode(self, source: Tensor, keep: Tensor | None) -> Tensor:
        """source and keep [batch, source length] → [batch, source length, d_model]"""
        return self.encoder(self.source_embeddings(source), [LayerState(keep=keep) for _ in self.encoder.layers])

    def forward(self, source: Tensor, keep: Tensor | None, target: Tensor) -> Tensor:
        """target [batch, target length] → hidden states [batch, target length, d_model]"""
        encoded = self.encode(source, keep)
        states = [LayerState(source=encoded, source_keep=keep) for _ in self.decoder.layers]
        return self.decoder(self.target_embeddings(target), states)

    def start_decoding(self, source: Tensor, keep: Tensor | None) -> Decoding:
        encoded = self.encode(source, keep)
        return Decoding(
            [LayerState(source=encoded, source_keep=keep, cache=KeyValueCache()) for _ in self.decoder.layers]
        )

    def decode_step(self, tokens: Tensor, decoding: Decoding) -> Tensor:
        """Each hypothesis's last token [hypotheses] → the logits of its next [hypotheses, vocabulary]"""
        hidden = self.decoder(self.target_embeddings(tokens[:, None], decoding.position), decoding.states)
        decoding.position += 1
        return self.output.projection(hidden[:, 0]).float()


def build_model(settings: Settings, tokenizers: list[Tokenizer]) -> Transformer:
    return Transformer(settings, len(tokenizers[0]), len(tokenizers[1]))
