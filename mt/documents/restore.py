"""Puts a segment's spans into its translation: each once, well nested, and spaced so that it is still markup."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from transept.mt.documents.placement import Draft
from transept.mt.documents.segments import Segment
from transept.mt.documents.spans import Kind, Span, find_markup, masked, takes_next_argument

Piece = str | Span

_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1b\x7f\ufffd]+")
_LINE_BREAK = re.compile("[\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]+")
_MARKUP_CHARACTERS = "`*{}<>[]\\|"
_CLOSING, _OPENING = ".,;:!?)]}…。、，）」』", "([{'’-/¿¡（「『"
# reST takes inline markup for text unless it has a space or one of these on each side.
_REST_BEFORE, _REST_AFTER = "-:/'\"<([{", "-.,:;!?\\/'\")]}>"
_NEEDS_SPACE = re.compile(r"[`*|:$\w]|\[.*_")


def plain_text(text: str) -> str:
    """What the model wrote, as one line and without markers or broken characters."""
    return text if text.isprintable() and "\ufffd" not in text else _LINE_BREAK.sub(" ", _NOT_TEXT.sub("", text))


def restore(draft: Draft, spaced: tuple[bool, bool], no_new_markup: bool) -> str:
    """The segment's translation. `spaced` says whether each language has spaces between words.

    The result is read again as a source would be. If its markup is not the source's, the source is copied instead.
    """
    segment = draft.segment
    source = segment.line.text[segment.start : segment.end]
    if not segment.spans and not no_new_markup:
        text = plain_text(draft.text).rstrip()
        return _after_prefix(segment, text.upper() if segment.capitals else text) or source
    free = masked(source, segment.spans)
    pieces = _pieces(draft, [c for c in _MARKUP_CHARACTERS if c not in free])
    _put_in_order(pieces, segment.spans, source)
    for apart in (False, True):
        writer = _Writer(draft, source, spaced, apart)
        if (text := writer.write(pieces)).strip() and writer.keeps_markup():
            return text
    return copy(segment)


def copy(segment: Segment) -> str:
    """The segment as it is, but for its terms, and after its prefix."""
    text = segment.line.text[segment.start : segment.end]
    for span in reversed(segment.spans):
        if span.kind is Kind.TERM:
            term = _cased(span, segment, span.start == 0)
            apart = term[-1].isascii() and text[span.end : span.end + 1].isalnum()
            text = text[: span.start] + term + " " * apart + text[span.end :]
    return text if text.startswith(segment.prefix) else _after_prefix(segment, " " + text)


def _after_prefix(segment: Segment, text: str) -> str:
    return segment.prefix + (text if segment.prefix[-1:].strip() else text.lstrip())


def _cased(term: Span, segment: Segment, first: bool) -> str:
    """A term as the glossary has it; in capitals if the sentence is, and with a capital if it starts one."""
    if segment.capitals:
        return term.text.upper()
    if first and term.text.split()[0].islower() and not segment.line.text[segment.start].islower():
        return term.text[0].upper() + term.text[1:]
    return term.text


def _pieces(draft: Draft, forbidden: Iterable[str]) -> list[Piece]:
    """Text and spans in turns. The text has lost whatever markup the model made up."""
    table = dict.fromkeys(map(ord, forbidden))

    def cleaned(text: str) -> str:
        text = plain_text(text)
        text = masked(text, find_markup(text)).replace("\0", "").translate(table)
        return re.sub("  +", " ", text.upper() if draft.segment.capitals else text)

    pieces: list[Piece] = []
    end = 0
    for span, (start, stop) in sorted(draft.places.items(), key=lambda item: (item[1], item[0].start)):
        pieces += cleaned(draft.text[end:start]), span
        end = max(end, stop)
    return [*pieces, cleaned(draft.text[end:])]


def _put_in_order(pieces: list[Piece], spans: Sequence[Span], source: str) -> None:
    """Where the order of some spans matters and is wrong, they take each other's places in the source's order."""

    def reorder(group: list[Span]) -> None:
        members, in_order = set(group), iter(group)
        pieces[:] = [next(in_order) if piece in members else piece for piece in pieces]

    tags = [span for span in spans if span.is_tag]
    if _nesting([piece for piece in pieces if isinstance(piece, Span) and piece.is_tag]) != _nesting(tags):
        reorder(tags)
    reorder([span for span in spans if takes_next_argument(span)])
    # A pair that is left with nothing inside keeps the source's words: `**` would not be emphasis at all.
    for index in range(1, len(pieces) - 2, 2):
        opening, inner, closing = pieces[index : index + 3]
        if isinstance(opening, Span) and closing is opening.partner and not str(inner).strip():
            assert opening.partner
            pieces[index + 1] = masked(source, list(spans))[opening.end : opening.partner.start].replace("\0", "")


def _nesting(tags: list[Span]) -> tuple[dict[Span, Span | None], list[Span]]:
    """The pair that each tag stands in, and the order of the tags whose partners are elsewhere."""
    opened: list[Span] = []
    parents: dict[Span, Span | None] = {}
    for tag in tags:
        parents[tag] = opened[-1] if opened else None
        if tag.partner and tag.kind is Kind.OPEN:
            opened.append(tag)
        elif tag.partner and opened:
            opened.pop()
    # Whole pairs may change places with each other, but not cross half of a pair.
    return parents, tags if any(not tag.partner for tag in tags) else []


class _Writer:
    """Joins pieces, and chooses the spaces around each span. With `apart`, every span gets spaces."""

    def __init__(self, draft: Draft, source: str, spaced: tuple[bool, bool], apart: bool) -> None:
        self.draft, self.segment, self.source, self.apart = draft, draft.segment, source, apart
        self.source_spaced, self.target_spaced = spaced
        self.text = self.segment.prefix
        self.terms: list[Span] = []  # where they stand in `text`

    def write(self, pieces: Sequence[Piece]) -> str:
        previous: Span | None = None
        tags: list[Span] = []
        space, first = False, not self.text
        for piece in pieces:
            if isinstance(piece, Span) and piece.is_tag:
                tags.append(piece)
                continue
            span = piece if isinstance(piece, Span) else None
            text = self._spelled(piece, first) if isinstance(piece, Span) else piece
            if body := text.strip():
                if previous and previous.start == 0 and not span and self._goes_on_in_lower_case(previous):
                    body = body[0].lower() + body[1:]
                self._append(tags, previous, span, body, text[: text.index(text.strip())] or " " * space)
                if span and span.kind is Kind.TERM:
                    self.terms.append(Span(len(self.text) - len(body), len(self.text), body, Kind.TERM))
                previous, tags, space, first = span, [], False, False
            space = space or text[-1:].isspace()
        self.text += "".join(tag.text for tag in tags)
        return self.text

    def keeps_markup(self) -> bool:
        written = masked(self.text, self.terms, "x")[len(self.segment.prefix) :]
        return _markup([written]) == _markup(span.text for span in self.segment.spans if span.kind is not Kind.TERM)

    def _spelled(self, span: Span, first: bool) -> str:
        if span.kind is Kind.TERM:
            return _cased(span, self.segment, first)
        return self.draft.text[slice(*self.draft.places[span])] if span in self.draft.written else span.text

    def _goes_on_in_lower_case(self, span: Span) -> bool:
        """A model that was not shown a sentence's first word starts with a capital at the second."""
        hidden = span.kind is Kind.WORD and not self._replaced(span) and self.text == span.text
        return hidden and self.segment.text[:1].islower() and not self.segment.capitals

    def _append(self, tags: list[Span], left: Span | None, right: Span | None, body: str, space: str) -> None:
        """Add a piece, after the tags that come before it. A space goes after those that close, before any others."""
        closing = next((index for index, tag in enumerate(tags) if tag.kind is Kind.OPEN), len(tags))
        before, after = self.text[-1:], body[0]
        if not before.strip():
            space = ""
        else:
            votes = [
                *(self._wants_space(left, after, 1, right) for left in [left] if left),
                *(self._wants_space(right, before, -1, left) for right in [right] if right),
            ]
            space = (space or " ") if True in votes else "" if False in votes else space
            emphasis = [(tag, before if tag.kind is Kind.OPEN else after) for tag in tags if tag.text[0] == "*"]
            if any(not _may_touch(other, -1 if tag.kind is Kind.OPEN else 1) for tag, other in emphasis):
                space = space or " "
        self.text += "".join(
            [*(tag.text for tag in tags[:closing]), space, *(tag.text for tag in tags[closing:]), body]
        )

    def _wants_space(self, span: Span, neighbour: str, side: int, other: Span | None) -> bool | None:
        """Whether a space must stand between a span and the character on one `side`. None leaves it to the model."""
        if span in self.draft.written:
            return None
        was = self.source[span.end : span.end + 1] if side > 0 else self.source[max(0, span.start - 1) : span.start]
        if other and not self.apart and (other.start == span.end if side > 0 else other.end == span.start):
            return False if self.source_spaced or Kind.TERM not in (span.kind, other.kind) else self.target_spaced
        delicate = span.kind is Kind.WORD and bool(_NEEDS_SPACE.match(span.text)) and span.text[0].isascii()
        if self.apart or (delicate and neighbour != was and not _may_touch(neighbour, side)):
            return True
        if other or neighbour.isalnum() or unicodedata.category(neighbour)[0] == "M":
            if was.isalnum() and self.source_spaced and span.kind in (Kind.WORD, Kind.SYMBOL) and not delicate:
                return False
            if side > 0 and span in self.segment.markers and span.kind is Kind.NUMBER and not other:
                return None  # the model may add an ending, as in "1630s"
            return True if self.target_spaced or delicate else None
        if self._replaced(span):
            return None
        if neighbour in (_CLOSING if side > 0 else _OPENING):
            return False if neighbour == was or neighbour in ".,()" else None
        return (
            False
            if neighbour == was
            else True
            if self.target_spaced and (was.isspace() or neighbour in _CLOSING)
            else None
        )

    def _replaced(self, span: Span) -> bool:
        """Whether the span takes the place of something that the model wrote, and spaced in its own way."""
        start, end = self.draft.places[span]
        return end > start


def _may_touch(character: str, side: int) -> bool:
    if character.isascii():
        return character in (_REST_AFTER if side > 0 else _REST_BEFORE)
    return unicodedata.category(character) in ("Pd", "Po", "Pi", "Pf", "Pe" if side > 0 else "Ps")


def _markup(texts: Iterable[str]) -> Counter[str]:
    """The markup that can be known by itself. Emphasis, and a link's first bracket, need their partners."""
    return Counter(span.text for text in texts for span in find_markup(text) if span.text.strip("*![]"))
