"""Text in, translations out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.inference import load_model
from transept.core.data.config import DataConfig
from transept.core.data.languages import parse_language
from transept.core.data.tokenizers import Tokenizer
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.settings.real_text import RealTextSettings
from transept.mt.decoding.alignment import place_spans
from transept.mt.decoding.batched import BatchedModel, Request
from transept.mt.decoding.lines import LineError, checked_lines, margins
from transept.mt.decoding.options import SearchOptions
from transept.mt.decoding.stand_ins import copied_words
from transept.mt.directions import in_direction
from transept.mt.documents.alphabet import Alphabet
from transept.mt.documents.glossary import Glossary
from transept.mt.documents.markers import plain_spaces
from transept.mt.documents.placement import Draft
from transept.mt.documents.prefixes import with_prefix
from transept.mt.documents.restore import copy, restore
from transept.mt.documents.segments import Segment, Segmenter
from transept.mt.documents.sentences import joiner, split_sentences
from transept.mt.documents.spans import Kind, protected_spans
from transept.mt.model import Transformer, build_model

Terms = Glossary | Mapping[str, str] | Iterable[tuple[str, str]] | str | Path


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # log-probability over length to the power of the length penalty


@dataclass(frozen=True)
class TextConfig(RealTextSettings):
    """What a model's training says of how to give it text. The defaults suit a model that was taught no markers."""

    init_from: str = ""


@dataclass(frozen=True)
class _Job:
    search: SearchOptions
    split: bool
    glossary: Glossary | None
    first_line: int
    document: str = ""  # its name, if the lines are a document's segments


class Translator:
    def __init__(
        self,
        model: Transformer,
        tokenizers: list[Tokenizer],
        settings: DataConfig,
        description: str = "fp32",
        text: TextConfig | None = None,
    ) -> None:
        self.model, self.settings, self.description, self.text = model, settings, description, text or TextConfig()
        self.source_tokenizer, self.target_tokenizer = tokenizers
        self.batched = BatchedModel(model, tokenizers, settings.max_length)
        self.device = self.batched.device
        self.languages = parse_language(settings.source_lang), parse_language(settings.target_lang)
        self.warns = True  # of translations that meet the length limit

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        mode: str | None = None,
        device: str | None = None,
        weight_bits: int | None = None,
        activation_bits: int | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> "Translator":
        """Open a checkpoint or a run's folder. `mode` is full, half, int8 or custom; by default, as trained.

        The languages choose among a model's directions; by default it is the first.
        """
        checkpoint = in_direction(Checkpoint.load(path, "mt"), source_lang, target_lang)
        model, description = load_model(checkpoint, build_model, mode, device, weight_bits, activation_bits)
        s = checkpoint.settings
        return cls(model, checkpoint.tokenizers, s.select(DataConfig), description, s.select(TextConfig))

    def glossary(self, terms: Terms, encoding: str = "utf-8") -> Glossary:
        """A table's path, a mapping or pairs, made ready for any number of calls."""
        if isinstance(terms, str | Path):
            return Glossary.read(terms, self.settings.source_lang, self.settings.target_lang, encoding)
        return terms if isinstance(terms, Glossary) else Glossary(terms)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = 1,
        length_penalty: float = 1.0,
        batch_size: int = 0,
        prefixes: Sequence[str] | None = None,
        sentences: str = "split",
        glossary: Terms | None = None,
        max_output_ratio: float | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        seed: int = 1,
        first_line: int = 1,
    ) -> list[str]:
        """One translation for each line, starting with its prefix if there are `prefixes`.

        `batch_size` is in source tokens; 0 suits the device. A `temperature` or a `top_k` asks for sampling. For an
        input that is passed in parts, `first_line` numbers the lines, both in messages and for their samples.
        """
        search = {"beam": beam, "length_penalty": length_penalty, "batch_size": batch_size, "seed": seed}
        job = self._job(sentences, glossary, max_output_ratio, temperature, top_k, first_line, **search)
        return [best.text for best, *_ in self._hypotheses(lines, prefixes, job, 1)]

    def n_best(
        self,
        lines: Iterable[str],
        n: int,
        *,
        beam: int = 0,
        length_penalty: float = 1.0,
        batch_size: int = 0,
        prefixes: Sequence[str] | None = None,
        sentences: str = "split",
        glossary: Terms | None = None,
        max_output_ratio: float | None = None,
        first_line: int = 1,
    ) -> list[list[Hypothesis]]:
        """Up to `n` hypotheses for each line, best first, from a beam of at least `n`.

        A line's k-th hypothesis joins the k-th of each of its sentences, and has the mean of their scores.
        """
        if n < 1:
            raise UserError(f"-nBest takes 1 or more, not {n}.")
        search = {"beam": max(n, beam), "length_penalty": length_penalty, "batch_size": batch_size, "scored": True}
        job = self._job(sentences, glossary, max_output_ratio, None, 0, first_line, **search)
        return self._hypotheses(lines, prefixes, job, n)

    def translate_document(
        self, content: bytes, format: str, *, name: str = "The document", encoding: str = "utf-8", **options: Any
    ) -> bytes:
        """A file's content with its text translated, and all else as it was.

        `format` is text, html, markdown, po, xliff, srt or vtt. `options` are those of `translate`, but for `prefixes`.
        """
        from transept.mt.documents.formats import translate_document

        if not isinstance(content, bytes):
            raise UserError("Pass a document as bytes, which Path.read_bytes gives: it may name its own encoding.")
        job = replace(self._job(**options), document=name)

        def translate(segments: list[str]) -> list[str]:
            try:
                return [best.text for best, *_ in self._hypotheses(segments, None, job, 1)]
            except LineError as error:
                raise UserError(f"{name}: the text {segments[error.number - 1][:40]!r} {error.fault}") from None

        languages = {"source_lang": self.settings.source_lang, "target_lang": self.settings.target_lang}
        return translate_document(content, format, translate, name=name, encoding=encoding, **languages)

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        batch_size: int = 0,
        sentences: str = "split",
        first_line: int = 1,
    ) -> list[tuple[float, int]]:
        """For each given translation: its log-probability, and its number of tokens with the end marker.

        Where a source and its translation have equally many sentences, those are scored in pairs and added up.
        """
        job = self._job(sentences, batch_size=batch_size)
        lefts, rights = ([line.strip() for line in checked_lines(side, first_line)] for side in (sources, targets))
        if len(lefts) != len(rights):
            raise UserError(f"There are {len(lefts)} sources but {len(rights)} translations to score.")
        lines: list[int] = []
        texts: list[tuple[str, ...]] = []
        for line, pair in enumerate(zip(map(plain_spaces, lefts), rights)):
            parts = [
                [text[start:end] for start, end in split_sentences(text, protected_spans(text), language)]
                for text, language in zip(pair, self.languages)
            ]
            own = list(zip(*parts)) if job.split and len(parts[0]) == len(parts[1]) else [pair]
            lines += [line] * len(own)
            texts += own
        source_tokens = self.source_tokenizer.encode([source for source, _ in texts])
        target_tokens = self.target_tokenizer.encode([target for _, target in texts])
        for line, *tokens in zip(lines, source_tokens, target_tokens):
            if max(map(len, tokens)) > self.settings.max_length:
                fault = f"is over the model's {self.settings.max_length} tokens. Split it to score it."
                raise LineError(first_line + line, fault)
        scores = [(0.0, 0)] * len(lefts)
        for line, log_probs in zip(lines, self.batched.log_probs(source_tokens, target_tokens, batch_size)):
            scores[line] = scores[line][0] + sum(log_probs), scores[line][1] + len(log_probs)
        return scores

    @cached_property
    def segmenter(self) -> Segmenter:
        tokenizer, language, text = self.source_tokenizer, self.languages[0], self.text
        alphabet = Alphabet(tokenizer, language, self.settings.tokenizer == "subword" and not text.init_from)
        return Segmenter(
            tokenizer,
            alphabet,
            language,
            self.settings.max_length,
            text.augment > 0,
            text.keep_numbers,
            cache(partial(copied_words, self.batched)),
        )

    def _job(
        self,
        sentences: str = "split",
        glossary: Terms | None = None,
        max_output_ratio: float | None = None,
        temperature: float | None = None,
        top_k: int = 0,
        first_line: int = 1,
        **search: Any,
    ) -> _Job:
        if sentences not in ("split", "whole"):
            raise UserError(f"-sentences is split or whole, not {sentences!r}.")
        options = SearchOptions(
            max_output_ratio=self.text.max_output_ratio if max_output_ratio is None else max_output_ratio,
            temperature=float(top_k > 0) if temperature is None else temperature,
            top_k=top_k,
            **search,
        )
        return _Job(options, sentences == "split", None if glossary is None else self.glossary(glossary), first_line)

    def _hypotheses(
        self, lines: Iterable[str], prefixes: Sequence[str] | None, job: _Job, count: int
    ) -> list[list[Hypothesis]]:
        layouts = [margins(line) for line in checked_lines(lines, job.first_line)]
        segments = self.segmenter([text for _, text, _ in layouts], job.split, job.glossary)
        if prefixes is not None:
            self._add_prefixes(segments, checked_lines(prefixes, job.first_line), job.first_line)
        translated = self._translate_segments(segments, job, count)
        return [self._joined(own, translated, left, right) for own, (left, _, right) in zip(segments, layouts)]

    def _add_prefixes(self, lines: list[list[Segment]], prefixes: list[str], first_line: int) -> None:
        if len(prefixes) != len(lines):
            raise UserError(f"There are {len(lines)} lines but {len(prefixes)} prefixes.")
        longest = self.settings.max_length
        for number, (segments, prefix) in enumerate(zip(lines, prefixes), first_line):
            if prefix and segments[0].line.text:
                segments[:] = with_prefix(segments, prefix, self.target_tokenizer, self.languages[1])
                if len(segments[0].prefix_tokens) >= longest:
                    raise LineError(number, f"has a prefix that fills the model's {longest} tokens. Shorten it.")

    def _translate_segments(self, lines: list[list[Segment]], job: _Job, count: int) -> dict[Segment, list[Hypothesis]]:
        """Up to `count` hypotheses for each segment that has something to translate."""
        requests = {
            segment: Request(segment.tokens, segment.prefix_tokens, "".join(segment.markers.values()), (number, index))
            for number, segments in enumerate(lines, job.first_line)
            for index, segment in enumerate(segments)
            if segment.tokens
        }
        found = dict(zip(requests, self.batched.search(list(requests.values()), job.search)))
        self._warn_of_limits([(requests[segment], own[0][1]) for segment, own in found.items() if own], job)
        decode = self.target_tokenizer.decode
        drafts = [
            (Draft(segment, decode(tokens)[len(decode(segment.prefix_tokens)) :]), tokens, score)
            for segment, own in found.items()
            for score, tokens in own[:count]
        ]
        place_spans(
            self.batched, [(draft, tokens) for draft, tokens, _ in drafts if draft.segment.spans], job.search.batch_size
        )
        spaced = self.languages[0].spaced, self.languages[1].spaced
        hypotheses: dict[Segment, list[Hypothesis]] = {}
        for draft, _, score in drafts:
            has_markup = bool(job.document) or any(span.kind is not Kind.TERM for span in draft.segment.line.spans)
            hypotheses.setdefault(draft.segment, []).append(Hypothesis(restore(draft, spaced, has_markup), score))
        return hypotheses

    def _warn_of_limits(self, best: list[tuple[Request, list[int]]], job: _Job) -> None:
        ratio = job.search.max_output_ratio
        cut = [request for request, tokens in best if len(tokens) >= self.batched.limit(request, ratio)]
        if cut and self.warns:
            where = f"in {job.document}" if job.document else f"first on line {cut[0].key[0]}"
            remedy = f"Raise -maxOutputRatio, now {ratio:g}."
            if self.batched.limit(cut[0], ratio) == self.settings.max_length:
                remedy = f"The model writes at most {self.settings.max_length} tokens: shorten the sentence."
            log.warning(f"The length limit cut short {len(cut):,} of {len(best):,} sentences, {where}. {remedy}")

    def _joined(
        self, segments: list[Segment], translated: dict[Segment, list[Hypothesis]], left: str, right: str
    ) -> list[Hypothesis]:
        """A line's hypotheses, between its margins. A prefix brings its own indentation, if it has any."""
        if segments[0].prefix[:1].isspace() or (segments[0].prefix.startswith(left.strip()) and left.strip()):
            left = ""
        joined = []
        for rank in range(min((len(translated[segment]) for segment in segments if segment in translated), default=1)):
            parts: list[str] = []
            scores = []
            for previous, segment in zip([None, *segments], segments):
                if segment in translated:
                    text = translated[segment][rank].text
                    scores.append(translated[segment][rank].score)
                else:
                    text = copy(segment)
                if previous:
                    parts.append(
                        joiner(segment.line.text[previous.end : segment.start], parts[-1], text, self.languages[1])
                    )
                parts.append(text)
            joined.append(Hypothesis(left + "".join(parts) + right, sum(scores) / max(1, len(scores))))
        return joined
