"""The settings that a new run chooses for itself, to suit the corpus and the device."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from transept.core.data.cache import cached_value, digest
from transept.core.data.tokenizers import Tokenizer
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.settings import Settings
from transept.core.settings.defaults import MODEL_TYPES, with_recipe
from transept.mt.data.split import Split
from transept.mt.data.tokenized import Tokenized
from transept.mt.decoding.constraints import EXTRA_TOKENS
from transept.mt.documents.markers import marker_tokens
from transept.mt.documents.numbers import find_numbers, shared_numbers
from transept.mt.documents.spans import has_letter


class _Tier(NamedTuple):
    most_pairs: float
    pairs_to_see: int  # over the whole run, which sets its epochs
    encoder_layers: int
    decoder_layers: int
    d_model: int
    heads: int
    d_ff: int
    dropout: float
    batch_size: int
    warmup: int
    noam_factor: float


_CPU = (
    _Tier(10_000, 120_000, 2, 1, 128, 4, 256, 0.2, 1024, 300, 0.7),
    _Tier(100_000, 232_000, 2, 2, 128, 4, 384, 0.05, 2048, 400, 1.2),
    _Tier(math.inf, 3_000_000, 4, 2, 256, 4, 1024, 0.05, 4096, 1000, 1.2),
)
_GPU = (
    _Tier(10_000, 250_000, 2, 2, 128, 4, 256, 0.3, 1024, 400, 0.7),
    _Tier(100_000, 1_200_000, 4, 3, 256, 4, 512, 0.25, 4096, 800, 1.2),
    _Tier(1_000_000, 8_000_000, 6, 3, 512, 8, 1024, 0.2, 8192, 2000, 1.0),
    _Tier(math.inf, 30_000_000, 6, 6, 512, 8, 2048, 0.1, 16384, 2000, 1.0),
)
_SAMPLE = _Tier(math.inf, 64_000, 2, 1, 128, 4, 256, 0.0, 1024, 100, 0.5)
_VOCABULARIES = ((10_000, 2000), (100_000, 4000), (1_000_000, 16_000), (math.inf, 32_000))
AUGMENTED_SHARE = 0.1


def with_model_type(settings: Settings, pairs: int, device: torch.device, sample: bool) -> Settings:
    """For `-modelType auto`: a shape, a vocabulary and a Noam schedule."""
    auto = settings.model_type == "auto"
    recipe = _auto(pairs, device, sample) if auto else dict(MODEL_TYPES[settings.model_type])
    if auto and settings.schedule != "noam":
        del recipe["cooldown"], recipe["noam_factor"]
    if auto and _takes_hybrid(settings, recipe):
        recipe |= {"positions": "hybrid", "local_init": settings.attention_bias}
    if settings.tokenizer == "subword":
        size = next(size for most, size in _VOCABULARIES if pairs <= most)
        recipe["vocab_size"] = 1000 if sample else size if auto else max(size, 8000)
    elif settings.tokenizer in ("word", "space"):
        recipe["vocab_size"] = 50_000
    s = with_recipe(settings, recipe)
    if auto and not s.resume:
        log.info(
            f"-modelType auto, for {pairs:,} pairs on {device.type}: {s.encoder_layers}+{s.decoder_layers} layers, "
            f"d={s.d_model}, {s.heads} heads, ff {s.d_ff}, dropout {s.dropout:g}, batches of {s.batch_size} tokens"
            + (f", {s.epochs} epochs." if s.epochs else ".")
        )
    return s


def _takes_hybrid(settings: Settings, recipe: dict[str, Any]) -> bool:
    """Hybrid positions are learned far sooner than sinusoids, where the other settings and export allow them."""
    s = settings.with_defaults(d_model=recipe["d_model"], heads=recipe["heads"], positions="hybrid")
    even_heads = (s.d_head or s.d_model // s.heads) % 2 == 0
    return s.positions == "hybrid" and s.attention == "dense" and s.norm == "pre" and even_heads


def _auto(pairs: int, device: torch.device, sample: bool) -> dict[str, Any]:
    tiers = _GPU if device.type == "cuda" else _CPU
    recipe = (_SAMPLE if sample else next(tier for tier in tiers if pairs <= tier.most_pairs))._asdict()
    del recipe["most_pairs"]
    epochs = max(2, min(60, round(recipe.pop("pairs_to_see") / max(1, pairs))))
    return recipe | {"epochs": epochs, "cooldown": 0.4}


def with_augmentation(settings: Settings, tokenizers: Sequence[Tokenizer]) -> Settings:
    """Augmentation is on in a new run whose vocabulary can spell the markers. A resumed run stays as it began."""
    possible = all(map(marker_tokens, tokenizers))
    if settings.augment and not possible:
        raise UserError(
            f"-augment needs byte tokens for control characters, and -tokenizer {settings.tokenizer} has none. "
            "Give -augment 0, or use -tokenizer subword."
        )
    return settings.with_defaults(augment=AUGMENTED_SHARE) if possible and not settings.resume else settings


def with_corpus_habits(settings: Settings, train: Split, tokenized: Tokenized) -> Settings:
    """Learn from the corpus how long a translation may be, and whether numbers are copied into it."""
    if settings.resume:
        return settings
    every = slice(None, None, 1 + len(tokenized) // 1_000_000)
    ratios = (tokenized.target.lengths[every] - EXTRA_TOKENS) / tokenized.source.lengths[every]
    ratio = math.ceil(10 * float(np.quantile(ratios, 0.999))) / 10
    copies = cached_value(digest("copies numbers", train.key), lambda: _copies_numbers(train))
    return settings.with_defaults(
        max_output_ratio=min(max(ratio, Settings.max_output_ratio), 1000), keep_numbers=copies
    )


def _copies_numbers(train: Split) -> bool:
    """False for a corpus that spells its numbers out, or in which numbers are the very thing to translate."""
    pairs = list(itertools.islice(train.read(), 20_000))
    numbers = sum(len(find_numbers(source)) for source, _ in pairs)
    copied = sum(shared_numbers(source, target) for source, target in pairs)
    return 2 * sum(has_letter(source) for source, _ in pairs) > len(pairs) and (numbers < 20 or 4 * copied > numbers)
