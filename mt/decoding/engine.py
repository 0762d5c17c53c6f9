"""The decoder-step interface between search and a model, and the engine that runs the model's own layers."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from transept.core.attention.state import KeyValueCache, LayerState
from transept.mt.model import Transformer


class Decoder(Protocol):
    """A batch of sentences in decoding. Each has equally many hypotheses, in consecutive rows."""

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Each hypothesis's last token and its position, both [hypotheses] → logits [hypotheses, vocabulary]"""

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        """Go on with these hypotheses, in this order; and, if some sentences have finished, with these others."""


# Encodes a source with its attention mask, both [sentences, length], and allocates a cache for so many steps.
Engine = Callable[[Tensor, Tensor | None, int], Decoder]


class EagerDecoder:
    """Serves every attention backend. `partial(EagerDecoder, model)` is an `Engine`."""

    def __init__(self, model: Transformer, source: Tensor, source_mask: Tensor | None, max_steps: int) -> None:
        self.model, encoded = model, model.encode(source, source_mask)
        self.states = [
            LayerState(source=encoded, source_keep=source_mask, cache=KeyValueCache(max_steps))
            for _ in model.decoder.layers
        ]

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        for state in self.states:
            state.positions = positions[:, None]
        hidden = self.model.decoder(self.model.target_embeddings(tokens[:, None], positions[:, None]), self.states)
        return self.model.output.projection(hidden[:, 0]).float()

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        for state in self.states:
            assert state.cache is not None and state.source_cache is not None
            state.cache.select(rows)
            if sentences is not None:
                state.source_cache = [part.index_select(0, sentences) for part in state.source_cache]
                state.source_keep = None if state.source_keep is None else state.source_keep[sentences]
