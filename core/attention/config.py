"""What an attention backend is built from."""

from dataclasses import dataclass
from typing import Any

from transept.core.settings import Settings
from transept.core.settings.attention import BACKEND_SETTINGS


@dataclass(frozen=True)
class AttentionConfig:
    d_model: int
    heads: int
    d_head: int
    max_positions: int  # that learned tables cover
    longest_input: int
    context: int  # a language model's target length, or the longest sentence
    attention: str = "dense"
    options: Any = None  # a built-in backend's own settings; for a registered one, all of the run's
    attention_bias: bool = True
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    flex_attention: bool = False
    triton_attention: bool = False
    positions: str = "sinusoidal"
    local_init: bool = False
    init_std: float = 0.0
    # Dense attention as T5 has it: no division by √d_head, and a learned bias for each bucket of distances.
    scale_scores: bool = True
    distance_buckets: int = 0
    max_distance: int = 128

    @classmethod
    def of(cls, settings: Settings) -> "AttentionConfig":
        s, translating = settings, settings.task == "mt"
        options: Any = s
        if s.attention in BACKEND_SETTINGS:
            kind, no_memory = BACKEND_SETTINGS[s.attention], translating and s.attention == "relative"
            options = kind and (s.select(kind, mem_len=0) if no_memory else s.select(kind))
        context = s.max_length if translating else s.context
        return s.select(cls, options=options, context=context, longest_input=s.longest_input)
