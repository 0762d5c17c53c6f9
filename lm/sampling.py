"""Continuing a text, one token at a time from a cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from transept.core.attention.state import KeyValueCache, LayerState
from transept.core.errors import UserError
from transept.lm.model import Decoder
from transept.profiling.ranges import span


@dataclass(frozen=True)
class Sampler:
    """Greedy at temperature 0. Otherwise a draw from the `top_k` likeliest, cut to a mass of `top_p`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise UserError("-temperature and -topK take 0 or more, and -topP a share above 0, up to 1.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise UserError("-topK and -topP have no effect at -temperature 0, which is greedy.")

    def choose(self, log_probs: Tensor, generator: torch.Generator) -> int:
        if not self.temperature:
            return int(log_probs.argmax())
        ranked, tokens = log_probs.double().cpu().sort(descending=True)
        probabilities = ((ranked[: self.top_k or None] - ranked[0]) / self.temperature).softmax(0)
        probabilities[probabilities.cumsum(0) - probabilities >= self.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])


class Continuation:
    """The key-value caches of a text being generated. With relative positions they slide. With absolute ones
    they cannot, so a full window is cleared and refilled from its last half."""

    def __init__(self, model: Decoder, window: int, sliding: bool) -> None:
        self.model, self.window = model, window
        self.reaches = [attention.decoding_reach() if sliding else None for attention in model.attentions()]
        self.device = next(model.parameters()).device
        self.tokens: list[int] = []
        self._clear()

    def _clear(self) -> None:
        self.states = [LayerState(cache=KeyValueCache(2 * (reach or 0) + self.window)) for reach in self.reaches]
        self.position = 0

    def read(self, tokens: list[int]) -> Tensor:
        """The log-probabilities [vocabulary] of the token after these."""
        self.tokens += tokens
        if None in self.reaches and self.position + len(tokens) > self.window:
            tokens = self.tokens[-max(1, self.window // 2 if self.position else self.window) :]
            self._clear()
        for start in range(0, len(tokens), self.window):
            piece = torch.tensor([tokens[start : start + self.window]], device=self.device)
            positions = self.position + torch.arange(piece.shape[1], device=self.device)
            log_probs = self.model.decode(piece, positions[None], self.states)
            self.position += piece.shape[1]
            for state, reach in zip(self.states, self.reaches):
                if reach is not None and state.cache is not None:
                    state.cache.keep_last(reach)
        return log_probs[0]


def sample_tokens(
    text: Continuation, prompt: list[int], count: int, banned: list[int], sampler: Sampler, seed: int
) -> Iterator[int]:
    generator, unread = torch.Generator().manual_seed(seed), prompt
    for step in range(count):
        with span(f"Decode step: {step}"):
            log_probs = text.read(unread)
            log_probs[banned] = -math.inf
            unread = [sampler.choose(log_probs, generator)]
        yield unread[0]
