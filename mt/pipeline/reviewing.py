"""What a reviewer wants to know of a translation: its alignment, the reasons to doubt it, and one number for them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transept.mt.formats.segments import has_prose
from transept.mt.formats.tags import TAG
from transept.mt.pipeline.alignment.links import as_given, mover, shifted
from transept.mt.pipeline.alignment.words import Alignment, Link
from transept.mt.pipeline.calls import Hypothesis
from transept.mt.pipeline.copying.numbers import find_numbers
from transept.mt.pipeline.placing.linking import links_of
from transept.mt.pipeline.placing.placement import Draft
from transept.mt.pipeline.segments import Segment
from transept.mt.pipeline.spans import Kind

# Source words are taken for omitted if so many letters in a row each get less than this weight from all target words.
MIN_OMITTED_LETTERS, MAX_OMITTED_WEIGHT = 12, 0.4
APPROVED_RISK = 0.1  # of wording that a near match gave, which may not fit its new sentence
UNLIKELY = 0.2  # a word's probability
FLAG_FACTOR = 0.7  # what each kind of flag leaves of the confidence


class Part(NamedTuple):
    """A segment's finished translation. One that was copied, or taken from the memory, has no draft."""

    segment: Segment
    text: str
    draft: Draft | None = None
    approved: int = 0  # how many of its characters are in an approved wording

    @property
    def score(self) -> float:
        return self.draft.completion.score if self.draft else 0.0


def reviewed(
    hypothesis: Hypothesis,
    parts: Sequence[Part],
    starts: Sequence[int],
    given: str,
    margins: tuple[str, str, str],
    max_width: int | None,
) -> Hypothesis:
    """The hypothesis in detail. Its `parts` begin at `starts`, and the line that was `given` has the `margins`."""
    text, links, doubtful = hypothesis.text, list[Link](), list[tuple[int, int]]()
    for part, start in zip(parts, starts):
        if source := part.segment.source:
            own = links_of(part.draft, part.text) if part.draft else [(0, len(source), 0, len(part.text))]
            links += shifted(own, len(margins[0]) + part.segment.start, start)
            doubtful += ((start + left, start + right) for left, right in _unlikely_words(part))
    flags = [flag for part in parts for flag in _flags(part)] + width_flags(text, max_width)
    doubt = sum(map(_doubtful_characters, parts)) / max(1, sum(len(part.text) for part in parts))
    alignment = as_given(links, ("".join(margins), text), (given, text))
    return replace(
        hypothesis,
        confidence=confidence(doubt, flags),
        flags=tuple(dict.fromkeys(flags)),
        alignment=alignment,
        doubtful=doubtful,
    )


def reviewed_message(hypothesis: Hypothesis, lines: Sequence[Hypothesis], max_width: int | None) -> Hypothesis:
    """A message in detail, from its plain `lines`. Users see one of them at a time, so the longest has to fit."""
    too_long = width_flags(max((line.text for line in lines), key=len), max_width)
    flags = tuple(dict.fromkeys([*(flag for line in lines for flag in line.flags), *too_long]))
    doubt = 1 - min(line.confidence or 0 for line in lines)
    return replace(hypothesis, confidence=confidence(doubt, too_long), flags=flags)


def confidence(doubt: float, flags: Sequence[str]) -> float:
    return round((1 - doubt) * FLAG_FACTOR ** len({flag.partition(":")[0] for flag in flags}), 3)


def risk_of(log_probs: Sequence[float]) -> float:
    """The share of the model's own words that a translator would change. Even a sure model has many changed."""
    return 1 - 0.8 * math.exp(sum(log_probs) / len(log_probs))


def width_flags(text: str, max_width: int | None) -> list[str]:
    width = len(TAG.sub("", text))
    return [f"too long: {width} characters, for {max_width}"] if max_width is not None and width > max_width else []


def omissions(alignment: Alignment, text: str) -> Iterator[str]:
    """A flag for each run of words in the source's `text` that nothing aligns with."""
    words = alignment.source
    is_omitted = (alignment.weights.sum(0) < MAX_OMITTED_WEIGHT) | ~words.are_content()
    for first, end in np.flatnonzero(np.diff(is_omitted, prepend=False, append=False)).reshape(-1, 2).tolist():
        omitted = text[slice(*words.range_of(first, end - 1))]
        letters = sum(3 if c >= "\u3040" else 1 for c in omitted if c.isalpha())  # an East Asian character says more
        if letters >= MIN_OMITTED_LETTERS:
            yield f"unaligned: {''.join(filter(str.isprintable, omitted)).strip(' .,;:!?')}"


def _unlikely_words(part: Part) -> Iterator[tuple[int, int]]:
    if (draft := part.draft) and not part.approved:
        words, move = draft.alignment.target, mover(draft.before + draft.text, part.text)
        log_probs = draft.alignment.tokens @ np.array(draft.completion.log_probs[:-1])
        for index in np.flatnonzero((log_probs < math.log(UNLIKELY)) & words.are_content()).tolist():
            if found := move(*words.range_of(index, index)):
                yield found


def _flags(part: Part) -> Iterator[str]:
    if part.approved == len(part.text):
        return
    if part.text == part.segment.source and has_prose(part.text) and (part.draft or not part.segment.spans):
        yield "untranslated"
    if draft := part.draft:
        if draft.is_cut:
            yield "cut short"
        if not any(map(str.isnumeric, part.segment.source)):
            yield from (f"number added: {number.text}" for number in find_numbers(part.text))
        for span in draft.faults:
            yield f"{'term missed' if span.kind is Kind.TERM else 'placed by alignment'}: {span.text}"
        yield from omissions(draft.alignment, draft.segment.text)


def _doubtful_characters(part: Part) -> float:
    """How many characters are expected to be wrong. What is copied is not, and approved wording seldom."""
    copied = sum(len(span.text) for span in part.segment.spans)
    own = max(0, len(part.text) - max(copied, part.approved)) if part.draft else 0
    return APPROVED_RISK * part.approved + (own * risk_of(part.draft.completion.log_probs) if part.draft else 0)
