"""Translation, as the trainer sees it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from transept.core.attention.adaptive import span_metrics
from transept.core.data.cache import cached_value, digest
from transept.core.data.config import DataConfig
from transept.core.data.datasets import IN_PYTHON, locate_data
from transept.core.data.tokenizers import Tokenizer
from transept.core.runtime.log import log
from transept.core.runtime.ranks import Ranks
from transept.core.settings import Settings
from transept.core.training.task import Batch, Memory, Task
from transept.core.transformer.config import ModelConfig
from transept.mt.data.augment import augmented
from transept.mt.data.batching import BatchPlan, PackedStream, PaddedStream, collate
from transept.mt.data.corpus import corpus_of_pairs, no_split, open_corpus
from transept.mt.data.pairs import Pair
from transept.mt.data.tokenized import corpus_tokenizers, tokenize
from transept.mt.decoding.translator import TextConfig, Translator
from transept.mt.model import Transformer, build_model
from transept.mt.recipes import with_augmentation, with_corpus_habits, with_model_type
from transept.mt.scoring import corpus_bleu

VALID_BATCH_TOKENS = 4096


class TranslationTask(Task):
    def __init__(
        self,
        settings: Settings,
        tokenizers: list[Tokenizer] | None,
        ranks: Ranks,
        pairs: Sequence[Pair] | None = None,
        valid_pairs: Sequence[Pair] | None = None,
    ) -> None:
        """The corpus is `pairs` if they are given, and otherwise the one that the settings name."""
        settings = settings if settings.resume else settings.with_defaults(hold_out="source")
        data = settings.select(DataConfig)
        path = locate_data(data, bool(settings.resume)) if pairs is None else None
        sample = pairs is None and path is None
        if sample:
            log.info(
                "No data was given, and there is no data/: training on the built-in synthetic English-French sample."
            )
        if pairs is None:
            corpus = open_corpus(path, data)
        else:
            settings = replace(settings, datapath=IN_PYTHON, dataset="")
            corpus = corpus_of_pairs(pairs, valid_pairs, data)
        if path and not settings.dataset:
            settings = replace(settings, datapath=str(path.resolve()))
            if not corpus.train:
                raise no_split(path, "train", data)
        assert corpus.train and corpus.valid
        self.ranks, self.label = ranks, corpus.label
        s = with_model_type(settings, corpus.train.count, ranks.device, sample)
        self.tokenizers = tokenizers or corpus_tokenizers(corpus.train, s.select(DataConfig))
        s = with_augmentation(s, self.tokenizers)
        train = augmented(corpus.train, self.tokenizers, s.select(DataConfig), s.augment)
        self.train, self.valid = (tokenize(split, self.tokenizers, s.max_length) for split in (train, corpus.valid))
        self.settings = s = with_corpus_habits(s, corpus.train, self.train)
        self.fingerprint = digest(self.train.key, self.valid.key)
        texts, skipped = corpus.valid, set(self.valid.skipped.tolist())
        listed = cached_value(digest("texts", texts.key), lambda: list(texts.read()))
        self.valid_texts = [pair for index, pair in enumerate(listed) if index not in skipped]
        stream = PackedStream if s.static_shapes else PaddedStream
        self.batches = stream(self.train, self.tokenizers, ranks, s.batch_size, s.seed)
        self.valid_plan = BatchPlan(self.valid, min(s.batch_size, VALID_BATCH_TOKENS), s.seed)

    def build_model(self) -> Transformer:
        return build_model(ModelConfig.of(self.settings), self.tokenizers)

    def forward(self, model: Any, batch: Batch, memory: Memory) -> tuple[Tensor, Memory]:
        return (model.forward_packed if self.settings.static_shapes else model)(*batch.inputs), []

    def validate(self, model: Transformer, max_batches: int) -> dict[str, Any]:
        # Batches are sorted by length, so a capped validation takes them from all over.
        count = min(max_batches or len(self.valid_plan), len(self.valid_plan))
        chosen = [self.valid_plan.in_order((2 * i + 1) * len(self.valid_plan) // (2 * count)) for i in range(count)]
        loss, correct, tokens, pairs = 0.0, 0, 0, []
        for rows in chosen[self.ranks.rank :: self.ranks.size]:
            batch = collate(self.valid, self.tokenizers, rows).map(lambda x: x.to(self.ranks.device))
            losses, hits = model.output.score(batch.pick(model(*batch.inputs)), batch.targets)
            loss, correct, tokens = (loss + float(losses.double().sum()), correct + int(hits.sum()), tokens + len(hits))
            pairs += [self.valid_texts[row] for row in rows]
        hypotheses, references = zip(*itertools.chain(*self.ranks.gather(self._translated(model, pairs))))
        bleu = corpus_bleu(hypotheses, references, self.settings.target_lang)
        totals = self.ranks.reduce([loss, correct, tokens])
        return {
            "loss": totals[0] / totals[2],
            "bleu": bleu,
            "accuracy": totals[1] / totals[2],
            "tokens": int(totals[2]),
            **span_metrics(model),
        }

    def samples(self, model: Transformer) -> list[dict[str, str]]:
        pairs = self.valid_texts[:5]
        translated = zip(pairs, self._translated(model, pairs))
        return [
            {"source": source, "reference": reference, "translation": text}
            for (source, _), (text, reference) in translated
        ]

    def _translated(self, model: Transformer, pairs: list[Pair]) -> list[Pair]:
        """Each pair's greedy translation, with its reference."""
        s = self.settings
        translator = Translator(model, self.tokenizers, s.select(DataConfig), text=s.select(TextConfig))
        translator.warns = False  # a model that is still learning meets the length limit all the time
        return list(zip(translator.translate([source for source, _ in pairs]), (target for _, target in pairs)))
