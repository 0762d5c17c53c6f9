"""Lets a near match guide the search, with no training (after Zhang et al. 2018).

The match's source is compared with the new one, and the model aligns it with its approved translation. The runs of
that translation which stand for unchanged words earn rewards, n-gram by n-gram. The rest the model writes itself.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Indel

from transept.core.engine.jobs import Job
from transept.core.engine.rewards import Phrase, Reward
from transept.mt.formats.pairs import Pair
from transept.mt.pipeline.alignment.words import Alignment, Words
from transept.mt.pipeline.copying.numbers import numbers_to_keep
from transept.mt.pipeline.markers import model_text, plain_spaces
from transept.mt.pipeline.memory.matching import UNIT, find_copy, spelling, variables
from transept.mt.pipeline.memory.negation import negate_alike, negates_outside
from transept.mt.pipeline.reviewing import Part
from transept.mt.pipeline.searching import Searcher
from transept.mt.pipeline.segments import Segment
from transept.mt.pipeline.spans import Kind, Span, masked

MIN_SIMILARITY = 0.5
# In log-probability, for a match that is all but exact: a run's first token, and each n-gram of up to ORDER tokens.
# Each is multiplied by the share of attention that lies on the run's own source, so that the search skips no word.
FIRST, FURTHER, ORDER = 24.0, 16.0, 4
POWER = 3  # the rewards fall with the similarity to this power
SWITCH_COST = 1.5  # in log-weight, for two neighbouring words to belong to different parts of the source
CHANGE_FACTOR = 1.5  # of the weight that a word gives to changed words: keeping a wrong one is the worse mistake
MIN_RUN = 3  # units that must agree, for the approved spelling and spacing to be taken over
_SIGN_OR_UNIT = re.compile(r"(?<!\w)[-–]|[^\w\s.,:/'’–-]")
_PLAIN_MARKS = str.maketrans("’‘“”«»", '\'\'""""')


@dataclass(frozen=True)
class NearMatch:
    searcher: Searcher
    pair: Pair
    similarity: float
    approved: str | None = None  # the translation, if only placeholders and numbers have changed

    def guide(self, segment: Segment) -> Job[list[Reward]]:
        if _signs_and_units(self.pair[0]) - _signs_and_units(segment.source):
            return []
        old, target = self._shown(segment)
        before, after = Words.of(old), Words.of(segment.text)
        kept = _unchanged(before.texts, after.texts)
        removed = set(before.texts) - set(after.texts) - {word for a, b, *_ in kept for word in before.texts[a:b]}
        language = self.searcher.segmenter.language.code
        if not negate_alike(old, segment.text, language):
            return []
        for text, words, side in ((old, before, 0), (segment.text, after, 2)):
            if negates_outside(text, [words.range_of(block[side], block[side + 1] - 1) for block in kept], language):
                return []
        if not (alignment := (yield from self.searcher.aligner.of_pair(old, target))):
            return []
        owners = _owners(alignment, kept, removed)
        tokenizer, strength = self.searcher.model.target_tokenizer, self.similarity**POWER
        (tokens,) = tokenizer.encode([target])
        starts = [start for start, _ in self.searcher.aligner.target_offsets(target, tokens)]
        of_tokens = owners[alignment.target.ends.searchsorted(starts, "right").clip(max=len(owners) - 1)]
        if kept and kept[-1][1::2] == (len(before.texts), len(after.texts)):
            tokens, of_tokens = [*tokens, tokenizer.eos_id], np.append(of_tokens, len(kept) - 1)
        rewards: list[Reward] = []
        bounds = np.flatnonzero(np.diff(of_tokens, prepend=-2, append=-2)).tolist()
        for start, end in itertools.pairwise(bounds):
            if (owner := of_tokens[start]) >= 0:
                characters = after.range_of(kept[owner][2], kept[owner][3] - 1)
                source = self.searcher.aligner.probed_range(segment.text, segment.tokens, *characters)
                rewards += _rewards(tokens[start:end], source, strength, tokenizer.eos_id)
        return rewards

    def in_its_wording(self, part: Part) -> Part:
        """The translation with the match's own accents, quotation marks and spaces, which a model may lack."""
        text, target, approved = part.text, self.pair[1], 0
        ours, theirs = list(UNIT.finditer(text)), list(UNIT.finditer(target))
        blocks = Indel.opcodes(*([_folded(unit[0]) for unit in units] for units in (ours, theirs))).as_list()
        for kind, a, b, c, d in reversed(blocks):
            if kind == "equal" and b - a >= MIN_RUN:
                wording = target[theirs[c].start() : theirs[d - 1].end()]
                text, approved = text[: ours[a].start()] + wording + text[ours[b - 1].end() :], approved + len(wording)
        is_sound = [span.text for span in variables(text)] == [span.text for span in variables(part.text)]
        return part._replace(text=text if is_sound else part.text, approved=min(approved, len(text) - 1))

    def _shown(self, segment: Segment) -> Pair:
        """The match as the model would read and write it, with the segment's own markers and stand-ins."""
        source, target = map(plain_spaces, self.pair)
        old, new = variables(source), [span for span in segment.spans if span.kind in (Kind.WORD, Kind.NUMBER)]
        partners: dict[Span, Span] = {}
        for span in old:
            if same := next((own for own in new if own.text == span.text and own not in partners.values()), None):
                partners[span] = same
        # The others take each other's places, unless the model reads them, and so must see that they differ.
        spare = [own for own in new if own not in partners.values() and own.kind is Kind.WORD]
        changed = [span for span in old if span not in partners and span.kind is Kind.WORD]
        partners.update(zip(changed, spare) if len(changed) == len(spare) else ())
        copies: dict[Span, Span] = {}
        free = target
        for span in old:
            if found := find_copy(span, free):
                copies[found], free = span, masked(free, [found])
        others = [span for span in variables(free) if span.kind is not Kind.NUMBER]
        texts = []
        for text, spans in ((source, {span: span for span in old}), (target, copies | {s: s for s in others})):
            markers = {}
            for span, original in spans.items():
                if partner := partners.get(original):
                    span.stand_in, span.hint = partner.stand_in, partner.hint if span is original else ""
                    markers[span] = segment.markers.get(partner, "")
            texts.append(model_text(text, 0, len(text), sorted(spans, key=lambda span: span.start), markers)[0])
        return texts[0], self._spellable(texts[1])

    def _spellable(self, text: str) -> str:
        tokenizer = self.searcher.model.target_tokenizer
        rare = list({character for character in text if not character.isascii()})
        unknown = [character for character, row in zip(rare, tokenizer.encode(rare)) if tokenizer.unk_id in row]
        return text.translate({ord(character): _folded(character) for character in unknown})


def _signs_and_units(text: str) -> Counter[str]:
    """Those of its numbers. They align badly, so a match that has one too many would pass it on."""
    return Counter(mark for number in numbers_to_keep(text) for mark in _SIGN_OR_UNIT.findall(number.text))


def _unchanged(before: list[str], after: list[str]) -> list[tuple[int, ...]]:
    """The blocks of words that two sources share, as ranges in both. A mere change of spelling does not end one."""
    kept: list[tuple[int, ...]] = []
    for a, c, size in (block for block in Indel.opcodes(before, after).as_matching_blocks() if block.size):
        last = kept[-1] if kept else (0, 0, 0, 0)
        if _spelling_of(before[last[1] : a]) == _spelling_of(after[last[3] : c]):
            kept[-1:] = [(last[0], a + size, last[2], c + size)]
        else:
            kept.append((a, a + size, c, c + size))
    return kept


def _spelling_of(words: list[str]) -> str:
    """`Words` cuts "we're" after its apostrophe, so the two parts are joined again."""
    return spelling(re.sub(r"(?<=\w['’]) ", "", " ".join(words)))


def _owners(alignment: Alignment, kept: list[tuple[int, ...]], removed: set[str]) -> np.ndarray:
    """[target words]: the unchanged block of the source that each stands for, or -1. Neighbours tend to agree."""
    weights = alignment.weights
    masses = np.stack([*(weights[:, a:b].sum(1) for a, b, *_ in kept), np.zeros(len(weights))], 1)
    masses[:, -1] = (1 - masses.sum(1)).clip(0) * CHANGE_FACTOR
    scores, steps = np.zeros(masses.shape[1]), []
    for row in np.log(masses + 0.02):
        switches = scores.max() - SWITCH_COST > scores
        steps.append(np.where(switches, scores.argmax(), np.arange(len(scores))))
        scores = np.maximum(scores, scores.max() - SWITCH_COST) + row
    path = [int(scores.argmax())]
    for step in reversed(steps[1:]):
        path.append(step[path[-1]])
    owners = np.array(path[::-1])
    # Nothing is kept that spells a removed word, number or operator, or is most likely its translation.
    gone = np.array([text in removed and text[0].isalnum() for text in alignment.source.texts])
    owners[weights[:, gone].argmax(0)] = -1
    stems = {_stem(word) for word in removed if word[0].isalnum() and (len(word) > 2 or word.isdecimal())}
    stems |= {_stem(word) for word in removed if unicodedata.category(word[0]) == "Sm"}
    owners[[_stem(word) in stems for word in alignment.target.texts]] = -1
    return np.where(owners == len(kept), -1, owners)


def _rewards(tokens: list[int], source: range | None, strength: float, eos_id: int) -> Iterator[Reward]:
    if tokens[0] != eos_id:
        yield Reward([Phrase(tokens[:1], [strength * FIRST])], 1, source)
    for end in range(2, len(tokens) + 1):
        for size in range(2, min(end, ORDER) + 1):
            amount = strength * FURTHER * (1 + (ORDER - size) * (size == end))  # a run's start has no longer n-grams
            yield Reward([Phrase(tokens[end - size : end], [*[0.0] * (size - 1), amount])], 1, source)


def _stem(word: str) -> str:
    return re.sub("[.,]", "", _folded(word))[:5]


def _folded(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text.translate(_PLAIN_MARKS))
    return "".join(character for character in decomposed if not unicodedata.combining(character))
