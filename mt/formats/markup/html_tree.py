"""Parses HTML into a tree whose nodes know where they stand in the text, and which of them hold prose."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

from transept.mt.formats.editing import MAX_DEPTH, TOO_DEEP
from transept.mt.formats.segments import Document


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


VOID = _names("area base br col embed hr img input link meta param source track wbr")
INLINE = _names(
    "a abbr acronym b bdi bdo big br button cite code data del dfn em font i img input ins kbd label mark math meter "
    "nobr output picture progress q rp rt ruby s samp select small source span strike strong sub sup svg textarea time "
    "tt u var wbr"
)
_RAW_TEXT = ("script", "style", "textarea", "xmp", "iframe", "noembed", "noframes")
_NOT_PROSE = _names("code kbd math pre rp rt samp svg tt var").union(_RAW_TEXT)
_BLOCKS = "address article aside blockquote dd details div dl dt fieldset figure footer form h1 h2 h3 h4 h5 h6 header"
# An element whose end tag may be left out, and the start tags that then end it.
_ENDED_BY = {
    "p": _names(f"{_BLOCKS} hr li main menu nav ol p pre section table tbody td tfoot th tr ul"),
    "a": _names("a"),
    "head": _names("body"),
    "li": _names("li"),
    "option": _names("option optgroup"),
    "optgroup": _names("optgroup"),
    "tr": _names("tr tbody tfoot"),
    **dict.fromkeys(("dd", "dt"), _names("dd dt")),
    **dict.fromkeys(("rp", "rt"), _names("rp rt")),
    **dict.fromkeys(("td", "th"), _names("td th tr tbody tfoot")),
    **dict.fromkeys(("thead", "tbody"), _names("tbody tfoot")),
}
_ENDERS = frozenset().union(*_ENDED_BY.values())
_ITEMS = _names("li dd dt td th tr")  # each ends the one before it even within a <div> that was left open
_OWN_CONTENT = ("button", "select", "svg", "math")  # a tag within these ends nothing around them
_WORD_INLINE = re.compile(r"o:p|st\d+:.+")  # Word's mark at the end of each paragraph, and its smart tags around names
_ICON_FONTS = ("material-icons", "material-symbols")  # classes whose text is the name of a glyph
COMMENT = "!"


@dataclass(slots=True)
class Tag:
    """A start tag, an end tag, or a `COMMENT`, which stands for declarations and processing instructions too."""

    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    is_end: bool = False
    self_closing: bool = False  # not so in <a href=/docs/>, where the slash belongs to the value
    start: int = 0
    end: int = 0

    @property
    def is_inline(self) -> bool:
        is_custom = "-" in self.name or bool(_WORD_INLINE.fullmatch(self.name))  # such elements are inline by default
        return self.name in INLINE or self.name == COMMENT or is_custom

    @property
    def is_icon(self) -> bool:
        """Whether its text, such as `home`, is drawn as a picture by an icon font."""
        classes = self.attributes.get("class", "").split()
        return self.name == "mat-icon" or any(name.startswith(_ICON_FONTS) for name in classes)

    @property
    def has_content(self) -> bool:
        return not (self.is_end or self.name in VOID or self.name == COMMENT or self.self_closing)

    @property
    def asks_translation(self) -> bool | None:
        """What the element's attributes say about translating it, if anything."""
        if "notranslate" in self.attributes.get("class", "").split():
            return False
        return {"no": False, "yes": True, "": True}.get(self.attributes.get("translate", "inherit").lower())

    @property
    def holds_prose(self) -> bool:
        return self.name not in _NOT_PROSE and not self.is_icon


@dataclass(slots=True)
class Text:
    start: int
    end: int


@dataclass(slots=True)
class Element:
    """A tag and its content. An `inline` one can lie within a sentence."""

    tag: Tag
    children: list["Node"] = field(default_factory=list)
    end_tag: Tag | None = None
    inline: bool = False


Node = Element | Text


class _Tokenizer(HTMLParser):
    CDATA_CONTENT_ELEMENTS = (*_RAW_TEXT, "title")  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", text))]
        self.found: list[tuple[int, Tag | None]] = []

    def position(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]], self_closing: bool = False) -> None:
        attributes = {name: value or "" for name, value in reversed(attrs)}
        self.found.append((self.position(), Tag(tag, attributes, self_closing=self_closing)))

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs, self_closing=True)

    def handle_endtag(self, tag: str) -> None:
        self.found.append((self.position(), Tag(tag, is_end=True)))

    def handle_comment(self, data: str) -> None:
        self.found.append((self.position(), Tag(COMMENT)))

    def handle_data(self, data: str) -> None:
        if not self.found or self.found[-1][1]:
            self.found.append((self.position(), None))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def tokenize(readable: str, document: Document, offset: int = 0) -> list[Tag | Text]:
    """The tags, and the text between them, of some HTML that stands at `offset` in the document."""
    tokenizer = _Tokenizer(readable)
    try:
        tokenizer.feed(readable)  # and no `close`, which guesses at what is left open, in quadratic time
    except AssertionError:
        raise document.error(offset + tokenizer.position(), "this <![ is not HTML. Write < as &lt;.") from None
    if re.match(r"<[a-zA-Z/!?]", readable[tokenizer.position() :]):
        raise document.error(offset + tokenizer.position(), "a tag or a comment starts here and never ends.")
    start, last = tokenizer.found[-1] if tokenizer.found else (0, None)
    if last and last.has_content and last.name in tokenizer.CDATA_CONTENT_ELEMENTS:
        raise document.error(offset + start, f"<{last.name}> starts here and never ends.")
    tokenizer.handle_data("")
    starts = [offset, *(offset + start for start, _ in tokenizer.found[1:]), offset + len(readable)]
    tokens = [tag or Text(0, 0) for _, tag in tokenizer.found]
    for token, start, end in zip(tokens, starts, starts[1:]):
        token.start, token.end = start, end
    return tokens


def parse(readable: str, document: Document, offset: int = 0) -> Element:
    """A nameless element that holds it all. An end tag that closes nothing stays where it is, and ends a sentence."""
    stack = [Element(Tag(""))]
    for token in tokenize(readable, document, offset):
        if isinstance(token, Text):
            stack[-1].children.append(token)
        elif token.is_end:
            depth = next((depth for depth in range(len(stack) - 1, 0, -1) if stack[depth].tag.name == token.name), 0)
            if depth:
                stack[depth].end_tag = token
                _close(stack, depth)
            else:
                stack[-1].children.append(Element(token))
        else:
            while token.name in _ENDERS and (depth := _ended_by(token, stack)):
                _close(stack, depth)
            element = Element(token, inline=not token.has_content and token.is_inline)
            stack[-1].children.append(element)
            if token.has_content:
                stack.append(element)
            if len(stack) > MAX_DEPTH + 1:
                raise document.error(token.start, TOO_DEEP)
    _close(stack, 1)
    return stack[0]


def _ended_by(start: Tag, stack: list[Element]) -> int:
    """The depth of the open element that a start tag ends, or 0. Inline elements that were left open end with it."""
    for depth in range(len(stack) - 1, 0, -1):
        name = stack[depth].tag.name
        if start.name in _ENDED_BY.get(name, ()):
            return depth
        if (name not in INLINE or name in _OWN_CONTENT) and not (name == "div" and start.name in _ITEMS):
            break
    return 0


def _close(stack: list[Element], depth: int) -> None:
    while len(stack) > depth:
        element = stack.pop()
        is_opaque = not element.tag.holds_prose or element.tag.name == "select"
        element.inline = element.tag.is_inline and (
            is_opaque or all(isinstance(child, Text) or child.inline for child in element.children)
        )
