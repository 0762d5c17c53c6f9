"""Text in, translations out."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transept.core.attention.kernels import without_cudnn_attention
from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.inference import load_model
from transept.core.data.config import DataConfig
from transept.core.data.tokenizers import Tokenizer
from transept.core.data.words import split_sentences
from transept.core.errors import UserError
from transept.core.runtime.machine import out_of_memory_says
from transept.mt.data.pairs import clean_text
from transept.mt.decoding.engine import EagerDecoder, Engine
from transept.mt.decoding.search import Constraints, beam_search, greedy
from transept.mt.model import Transformer, build_model

MAX_LINE_CHARACTERS = 200_000
# Sources are padded to a multiple of this, whatever their neighbours: the same shapes give the same rounding.
PAD_TO = 4


class LineError(UserError):
    """A fault of one line. A caller that passes its lines in groups can renumber it."""

    def __init__(self, number: int, fault: str) -> None:
        super().__init__(number, fault)
        self.number, self.fault = number, fault

    def __str__(self) -> str:
        return f"Line {self.number} {self.fault}"


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # log-probability over length to the power of the length penalty


@dataclass(frozen=True)
class _Segment:
    """A line, or a part of one that is too long for the model."""

    line: int
    tokens: list[int]
    prefix: list[int]  # the target so far; all of it, when it is to be scored


class Translator:
    def __init__(
        self, model: Transformer, tokenizers: list[Tokenizer], settings: DataConfig, description: str = "fp32"
    ) -> None:
        self.model, self.settings, self.description = model, settings, description
        self.engine: Engine = partial(EagerDecoder, model)
        self.source_tokenizer, self.target_tokenizer = tokenizers
        self.device = next(model.parameters()).device

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        mode: str | None = None,
        device: str | None = None,
        weight_bits: int | None = None,
        activation_bits: int | None = None,
    ) -> "Translator":
        """Open a checkpoint or a run's folder. `mode` is full, half, int8 or custom; by default, as trained."""
        checkpoint = Checkpoint.load(path, "mt")
        model, description = load_model(checkpoint, build_model, mode, device, weight_bits, activation_bits)
        return cls(model, checkpoint.tokenizers, checkpoint.settings.select(DataConfig), description)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = 1,
        length_penalty: float = 1.0,
        batch_size: int = 0,
        prefixes: Sequence[str] | None = None,
    ) -> list[str]:
        """One translation for each line, starting with its prefix if there are `prefixes`.

        `batch_size` is in source tokens; 0 suits the device.
        """
        return [best.text for best, *_ in self._search(lines, beam, length_penalty, batch_size, prefixes, scored=False)]

    def n_best(
        self,
        lines: Iterable[str],
        n: int,
        *,
        beam: int = 0,
        length_penalty: float = 1.0,
        batch_size: int = 0,
        prefixes: Sequence[str] | None = None,
    ) -> list[list[Hypothesis]]:
        """Up to `n` hypotheses for each line, best first, from a beam of at least `n`."""
        if n < 1:
            raise UserError(f"-nBest takes 1 or more, not {n}.")
        return [
            found[:n] for found in self._search(lines, max(n, beam), length_penalty, batch_size, prefixes, scored=True)
        ]

    @torch.inference_mode()
    def score(self, sources: Iterable[str], targets: Iterable[str], *, batch_size: int = 0) -> list[tuple[float, int]]:
        """For each given translation: its log-probability, and its number of tokens with the end marker."""
        lefts, rights = (self.source_tokenizer.encode(_lines(sources)), self.target_tokenizer.encode(_lines(targets)))
        if len(lefts) != len(rights):
            raise UserError(f"There are {len(lefts)} sources but {len(rights)} translations to score.")
        for number, pair in enumerate(zip(lefts, rights), 1):
            if max(map(len, pair)) > self.settings.max_length:
                raise LineError(number, f"is over the model's {self.settings.max_length} tokens. Split it to score it.")
        scores = [(0.0, 0)] * len(lefts)
        for group, source, source_mask in self._batches(
            [_Segment(i, *pair) for i, pair in enumerate(zip(lefts, rights))], batch_size, 1
        ):
            tokenizer = self.target_tokenizer
            target = self._padded([[tokenizer.bos_id, *segment.prefix, tokenizer.eos_id] for segment in group])
            real, inputs = target[:, 1:] >= 0, target[:, :-1].clamp(min=0)
            with without_cudnn_attention():
                losses, _ = self.model.output.score(self.model(source, source_mask, inputs)[real], target[:, 1:][real])
            for segment, own in zip(group, losses.split(real.sum(1).tolist())):
                scores[segment.line] = (-float(own.sum()), len(own))
        return scores

    @torch.inference_mode()
    def _search(
        self,
        lines: Iterable[str],
        beam: int,
        penalty: float,
        batch_size: int,
        prefixes: Sequence[str] | None,
        scored: bool,
    ) -> list[list[Hypothesis]]:
        if not 1 <= beam <= 1000 or not abs(penalty) <= 10:
            raise UserError(f"-beam is from 1 to 1000 and -lengthPenalty from -10 to 10, not {beam} and {penalty}.")
        texts = _lines(lines)
        segments = list(self._segments(texts, [""] * len(texts) if prefixes is None else _lines(prefixes)))
        found: dict[int, list[tuple[float, list[int]]]] = {}
        with without_cudnn_attention(), out_of_memory_says("Lower -batchSize or -beam, or use -mode int8."):
            for group, source, source_mask in self._batches(segments, batch_size, beam):
                constraints = self._constraints(group)
                if beam > 1 or scored:
                    results = beam_search(self.engine, source, source_mask, constraints, beam, penalty)
                else:
                    results = [[(0.0, tokens)] for tokens in greedy(self.engine, source, source_mask, constraints)]
                found |= {id(segment): result for segment, result in zip(group, results)}
        hypotheses = [[Hypothesis("", 0.0)] for _ in texts]
        for line, parts in itertools.groupby(segments, lambda segment: segment.line):
            # A split line's k-th hypothesis joins the k-th of each part.
            hypotheses[line] = [self._joined(ranked) for ranked in zip(*(found[id(part)] for part in parts))]
        return hypotheses

    def _joined(self, parts: Sequence[tuple[float, list[int]]]) -> Hypothesis:
        text = " ".join(self.target_tokenizer.decode(tokens).strip() for _, tokens in parts)
        # Byte tokens can spell a line break, which would put two lines out for one in.
        return Hypothesis(
            " ".join(text.replace("\0", "\ufffd").splitlines()), sum(score for score, _ in parts) / len(parts)
        )

    def _segments(self, texts: list[str], prefixes: list[str]) -> Iterator[_Segment]:
        if len(prefixes) != len(texts):
            raise UserError(f"There are {len(texts)} lines but {len(prefixes)} prefixes.")
        longest = self.settings.max_length
        encoded = zip(self.source_tokenizer.encode(texts), self.target_tokenizer.encode(prefixes))
        for line, (tokens, prefix) in enumerate(encoded):
            if len(prefix) >= longest:
                raise LineError(line + 1, f"has a prefix that fills the model's {longest} tokens. Shorten it.")
            sentences = [tokens]
            if len(tokens) > longest:
                sentences = self.source_tokenizer.encode(split_sentences(texts[line], self.settings.source_lang))
            for sentence in sentences:
                for start in range(0, len(sentence), longest):
                    yield _Segment(line, sentence[start : start + longest], prefix)
                    prefix = []

    def _batches(
        self, segments: list[_Segment], batch_size: int, beam: int
    ) -> Iterator[tuple[list[_Segment], Tensor, Tensor]]:
        def width(segment: _Segment) -> int:
            return min(-(-(len(segment.tokens) + 1) // PAD_TO) * PAD_TO, self.settings.max_length + 1)

        if batch_size < 0:
            raise UserError(f"-batchSize takes 0 or more, not {batch_size}.")
        tokens = batch_size or (4096 if self.device.type == "cpu" else 32768)
        for length, alike in itertools.groupby(sorted(segments, key=lambda segment: len(segment.tokens)), width):
            group = list(alike)
            count = -(-len(group) // max(1, tokens // (length * beam)))
            for part in (group[len(group) * i // count : len(group) * (i + 1) // count] for i in range(count)):
                source = self._padded([[*segment.tokens, self.source_tokenizer.eos_id] for segment in part], length)
                yield part, source.where(source >= 0, self.source_tokenizer.pad_id), source >= 0

    def _padded(self, rows: list[list[int]], length: int = 0) -> Tensor:
        length = length or max(map(len, rows))
        return torch.tensor([row + [-1] * (length - len(row)) for row in rows], dtype=torch.long, device=self.device)

    def _constraints(self, group: list[_Segment]) -> Constraints:
        limits = [min(2 * len(s.tokens) + 10 + len(s.prefix), self.settings.max_length) for s in group]
        tokenizer, prefixes = self.target_tokenizer, self._padded([segment.prefix for segment in group])
        # A tokenizer that can spell anything never needs its unknown token.
        banned = [tokenizer.pad_id, tokenizer.bos_id] + [tokenizer.unk_id] * (tokenizer.kind in ("subword", "byte"))
        limit_tensor, banned_tensor = (torch.tensor(values, device=self.device) for values in (limits, banned))
        return Constraints(limit_tensor, prefixes, self._silent, banned_tensor, tokenizer.bos_id, tokenizer.eos_id)

    @cached_property
    def _silent(self) -> Tensor:
        def may_be_silent(piece: str) -> bool:
            return piece.startswith("<") or not piece.strip("▁").strip()

        tokenizer = self.target_tokenizer
        silent = [
            may_be_silent(piece) and not tokenizer.decode([i]).strip() for i, piece in enumerate(tokenizer.pieces)
        ]
        return torch.tensor(silent, device=self.device)


def _lines(lines: Iterable[Any]) -> list[str]:
    if isinstance(lines, str):
        raise UserError("Pass a list of lines, not one string.")
    texts = [clean_text(line, f"Line {number}") for number, line in enumerate(lines, 1)]
    for number, text in enumerate(texts, 1):
        if len(text) > MAX_LINE_CHARACTERS:
            raise LineError(
                number, f"has {len(text):,} characters, and the limit is {MAX_LINE_CHARACTERS:,}. Break it up."
            )
    return texts
