"""A text table, and the formatting of times, sizes and untrusted text for it."""

import unicodedata
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    bars: list[float] = field(default_factory=list)  # each row's share, for the page to draw

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in ([self.header] if self.header else []) + self.rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        aligns = [str.rjust if column and self.header else str.ljust for column in range(len(widths))]
        lines = ("  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)) for row in rows)
        return "\n".join([printable(self.title), *(f"  {line}".rstrip() for line in lines)])


def printable(text: str) -> str:
    """Escape control characters, so that no text can send commands to a terminal. Wide and no-break spaces stay."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} µs"


def size(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB"
