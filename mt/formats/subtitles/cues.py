"""What SRT and WebVTT share: a cue's lines are translated as one text, speaker by speaker, and wrapped again."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from transept.mt.formats.editing import LINE_END, Edit, line_end_of
from transept.mt.formats.segments import Document
from transept.mt.formats.tags import Markup, Piece, Role, has_words, split_markup

LINE_COLUMNS = 42  # the usual limit of subtitling guides
_NEW_SPEAKER = re.compile(r"(?:<[^<>]*>|\{\\[^{}]*\}|\s)*+(?:[-–—]|>>|&gt;&gt;)\s*|(?=<v[ .])")
_SIGNED = re.compile(r"[-–][$€£¥]?\d")
_SENTENCE_ENDS = tuple(".?!…。？！")
_SPEAKER_NAME = re.compile(r"[A-Z][A-Z .'-]{1,30}\d?: ")
_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）")
_NOTES = (*"♪♫♬♩🎵🎶", "# ", " #")
_MUSIC = re.compile(r"( ?(?:[♪♫♬♩🎵🎶]+|^#(?= )|(?<= )#$) ?)")
_TAG_NAME = re.compile(r"<(/?)([a-zA-Z]\w*)[^<>]*>")
_NO_BREAK_BEFORE = frozenset("、。，．！？：；）」』】〉》…ー々ゃゅょっャュョッ!?:;»-–—")
_NO_BREAK_AFTER = frozenset("（「『【〈《«")


class Line(NamedTuple):
    """A line without its end, and where it starts in the document."""

    start: int
    text: str


@dataclass(frozen=True)
class Syntax:
    """How a format writes the text of a cue. `markup` is one group as a whole."""

    markup: re.Pattern[str]
    unescape: Callable[[str], str]
    escape: Callable[[str], str]


def blocks(text: str) -> Iterator[list[Line]]:
    """The runs of lines between blank ones."""
    starts = [0, *(end.end() for end in LINE_END.finditer(text))]
    lines = map(Line, starts, LINE_END.split(text))
    return (list(block) for filled, block in itertools.groupby(lines, lambda line: bool(line.text.strip())) if filled)


def translate_cues(cues: list[list[Line]], syntax: Syntax, document: Document) -> Iterator[Edit]:
    """The edits that translate the text lines of each cue."""
    line_end = line_end_of(document.text)
    for cue in filter(None, cues):
        shown = [syntax.markup.sub("", line.text).strip() for line in cue]
        marked = _marks_speaker(cue, shown)
        starts = [i for i in range(1, len(cue)) if marked[i] or _starts_turn(shown[i - 1], shown[i])]
        for first, last in itertools.pairwise([0, *starts, len(cue)]):
            turn = cue[first:last]
            # Where a cue's lines tell its turns apart, a turn gets no more of them than it had.
            if lines := _translate_turn(turn, marked[first], syntax, document, len(turn) if starts else None):
                yield Edit(turn[0].start, turn[-1].start + len(turn[-1].text), line_end.join(lines))


def _marks_speaker(cue: list[Line], shown: list[str]) -> list[bool]:
    """Whether each line starts with a new speaker's mark. Outside a dialogue, the dash of "-5" is a minus sign."""
    marks = [_NEW_SPEAKER.match(line.text) for line in cue]
    dashes = [bool(mark and mark[0]) for mark in marks]
    is_dialogue = sum(dashes) > 1 or any(d and above.endswith(_SENTENCE_ENDS) for above, d in zip(shown, dashes[1:]))
    is_minus = [dash and not is_dialogue and _SIGNED.match(text) for dash, text in zip(dashes, shown)]
    return [bool(mark) and not minus for mark, minus in zip(marks, is_minus)]


def _starts_turn(before: str, shown: str) -> bool:
    """Whether a line names its speaker, starts a verse of a song, or is a sound's description or what follows one."""
    return bool(
        _SPEAKER_NAME.match(shown)
        or (shown.startswith(_NOTES) and has_words([shown]))
        or (before.endswith(_NOTES) and has_words([before]))
        or _SOUND.fullmatch(shown)
        or _SOUND.fullmatch(before)
    )


def _translate_turn(
    turn: list[Line], is_marked: bool, syntax: Syntax, document: Document, max_lines: int | None
) -> list[str] | None:
    """What one speaker says, translated, in lines no longer than the usual limit or than the source's own."""
    lines = [line.text for line in turn]
    text = lines[0].rstrip() + "".join(_gap(above, line) + line.strip() for above, line in itertools.pairwise(lines))
    dash = found[0] if is_marked and (found := _NEW_SPEAKER.match(text)) else ""
    pieces = document.unit(turn[0].start).translate(_pieces(text[len(dash) :], syntax))
    if pieces is None:
        return None
    width = max(LINE_COLUMNS, *(_columns(syntax.markup.sub("", line)) for line in lines))
    return _wrap(_words([Markup(dash), *pieces], syntax), width, max_lines)


def _pieces(text: str, syntax: Syntax) -> Iterator[Piece]:
    for index, part in enumerate(syntax.markup.split(text)):
        if index % 2 == 0:
            yield from split_markup(syntax.unescape(part), _MUSIC, Role.STOP)
        elif tag := _TAG_NAME.fullmatch(part):
            yield Markup(part, Role.CLOSE if tag[1] else Role.OPEN, tag[2].lower())
        else:
            yield Markup(part, Role.MARK)


@dataclass
class _Word:
    """What cannot be broken, and the gap before it, where a line may be."""

    gap: str = ""
    source: str = ""
    columns: int = 0


def _words(pieces: list[Piece], syntax: Syntax) -> list[_Word]:
    words, gap, previous = [_Word()], "", ""
    for piece in pieces:
        for unit in [piece] if isinstance(piece, Markup) else re.findall(r"[!-~]+|.", piece):
            if unit == " ":
                gap += " "
                continue
            shown = unit if isinstance(unit, str) else syntax.markup.sub("", unit.source)
            may_break = gap or (_is_wide(previous) and _is_wide(shown[:1]))
            if (
                may_break
                and words[-1].columns
                and shown[:1] not in _NO_BREAK_BEFORE
                and previous not in _NO_BREAK_AFTER
            ):
                words.append(_Word(gap))
                gap = ""
            words[-1].source += gap + (syntax.escape(unit) if isinstance(unit, str) else unit.source)
            words[-1].columns += len(gap) + _columns(shown)
            gap, previous = "", shown[-1:]
    return words


def _wrap(words: list[_Word], width: int, max_lines: int | None) -> list[str]:
    """As few lines as `width` allows, but at most `max_lines`, of about equal length."""

    def fill(limit: int) -> list[list[str]]:
        lines, used = [[words[0].source]], words[0].columns
        for word in words[1:]:
            used += len(word.gap) + word.columns
            if used > limit and word.columns:
                lines.append([word.source])
                used = word.columns
            else:
                lines[-1].append(word.gap + word.source)
        return lines

    count = min(len(fill(width)), max_lines or len(words))
    total = sum(len(word.gap) + word.columns for word in words)
    narrowest = bisect.bisect_left(range(total), True, key=lambda limit: len(fill(limit)) <= count)
    return ["".join(line) for line in fill(narrowest)]


def _gap(above: str, line: str) -> str:
    """What stands for a line break: nothing in Chinese and Japanese, where words have no spaces between them."""
    ends = above.rstrip()[-1] + line.lstrip()[0]
    return "" if all(_is_wide(end) for end in ends) else " "


def _is_wide(character: str) -> bool:
    """Whether a line may break beside this character with no space. Korean is wide, but has spaces."""
    return _columns(character) == 2 and not "가" <= character <= "힣"


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (character for character in text if unicodedata.category(character) not in ("Mn", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)
