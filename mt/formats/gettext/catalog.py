"""Finds the entries of a PO file and where their parts stand, and refuses what gettext would refuse."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from transept.mt.formats.editing import error_at

_STRING = r'"(?:[^"\\\r\n]++|\\[abfnrtv\\"0-7]|\\x[0-9a-fA-F])*+"'
_TOKEN = re.compile(
    rf"\s*+(?:(?P<comment>#[^\r\n]*)|(?P<keyword>msgctxt|msgid_plural|msgid|msgstr(?:\[\d{{1,3}}\])?)"
    rf"(?P<strings>(?:\s*+{_STRING})++)|(?P<other>\S))",
    re.ASCII,
)
_ESCAPES = re.compile(r"(?:\\[0-7]{1,3}|\\x[0-9a-fA-F]{1,2})+|\\.")
_LETTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v"))
_ESCAPED = {code: f"\\{code:03o}" for code in (*range(0x20), 0x7F)}
_ESCAPED |= {ord(character): f"\\{letter}" for character, letter in zip('\\"\t\r\n', '\\"trn')}
_WIDTH = 77  # of a line's text, without its quotes
_FOLLOWS = {"msgctxt": ("",), "msgid": ("", "msgctxt"), "msgid_plural": ("msgid",), "msgstr": ("msgid",)}


@dataclass(slots=True)
class Part:
    """A comment or a keyword's string, and its span in the file."""

    value: str
    start: int
    end: int


@dataclass(slots=True)
class Entry:
    comments: list[Part] = field(default_factory=list)
    fields: dict[str, Part] = field(default_factory=dict)

    @property
    def translations(self) -> list[Part]:
        return [part for keyword, part in self.fields.items() if keyword.startswith("msgstr")]

    @property
    def flags(self) -> list[str]:
        """Newer tools may write some of them after #=."""
        lines = (comment.value[2:] for comment in self.comments if comment.value.startswith(("#,", "#=")))
        return [flag.strip() for line in lines for flag in line.split(",")]

    @property
    def key(self) -> tuple[str | None, str]:
        """The context and the message."""
        return self.fields["msgctxt"].value if "msgctxt" in self.fields else None, self.fields["msgid"].value


def read_entries(text: str, name: str, first_line: int = 1) -> Iterator[Entry]:
    """The entries in order, without the obsolete ones."""
    error = partial(error_at, name, text, first_line=first_line)
    entry, last, position = Entry(), "", 0
    while token := _TOKEN.match(text, position):
        position, keyword = token.end(), token["keyword"]
        if token["other"]:
            raise error(position, "expected a comment, or a keyword and a well-formed string in quotes.")
        if last.startswith("msgstr") and keyword in (None, "msgctxt", "msgid"):
            yield entry
            entry, last = Entry(), ""
        if keyword is None:
            comment = Part(token["comment"], *token.span("comment"))
            entry.comments.append(comment)
            if comment.value.startswith("#~"):
                entry.comments.clear()
        elif last in _allowed_before(keyword):
            value = "".join(_unescape(string[1:-1]) for string in re.findall(_STRING, token["strings"]))
            entry.fields[keyword], last = Part(value, token.start("keyword"), position), keyword
        else:
            raise error(token.start("keyword"), f"{keyword} cannot follow {last or 'nothing'}.")
    if last.startswith("msgstr"):
        yield entry
    elif last:
        raise error(entry.fields[last].start, "this entry has no msgstr.")


def write_field(keyword: str, value: str, line_end: str) -> str:
    """A keyword and its string, wrapped as gettext's tools wrap it."""
    lines: list[str] = []
    for paragraph in re.findall(r"[^\n]*\n|[^\n]+", value):
        lines.append("")
        for word in re.findall("[^ ]* |[^ ]+", paragraph.translate(_ESCAPED)):
            if lines[-1] and len(lines[-1]) + len(word) > _WIDTH:
                lines.append("")
            lines[-1] += word
    if len(lines) != 1 or (len(f"{keyword} {lines[0]}") > _WIDTH and " " in lines[0]):
        lines.insert(0, "")
    return f"{keyword} " + line_end.join(f'"{line}"' for line in lines)


def _allowed_before(keyword: str) -> tuple[str, ...]:
    if keyword in _FOLLOWS:
        return _FOLLOWS[keyword]
    form = int(keyword.removeprefix("msgstr[").removesuffix("]"))
    return (f"msgstr[{form - 1}]" if form else "msgid_plural",)


def _unescape(string: str) -> str:
    """C's escapes, where octal and hexadecimal ones are the bytes of UTF-8."""

    def unescaped(run: re.Match[str]) -> str:
        codes = [int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in re.findall(r"x\w+|\d+", run[0])]
        return bytes(code & 0xFF for code in codes).decode(errors="replace") or _LETTERS.get(run[0][1], run[0][1])

    return _ESCAPES.sub(unescaped, string)
