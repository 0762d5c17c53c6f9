"""The one reader of text: compression, encodings, line ends and Unicode normalisation."""

import bz2
import codecs
import gzip
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transept.core.errors import UserError

BLOCK_BYTES = 1 << 20
MAX_LINE_CHARACTERS = 64 << 20
# Text packs about 4 to 1 and repeated text a few hundred to 1. Beyond this, a file is a bomb.
MAX_EXPANSION, FREE_EXPANSION_BYTES = 1000, 1 << 30
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_REMEDY = "Name its encoding, as in -encoding cp1252."


def plain_name(path: Path) -> str:
    """The file's name in lower case, without the suffix of its compression."""
    return (path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name).lower()


def read_bytes(path: Path) -> Iterator[bytes]:
    """A file's content in blocks, unpacked if its first bytes say that it is packed."""
    try:
        with ExitStack() as stack:
            stream = _unpacked(path, stack)
            allowed = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size)
            while block := stream.read(BLOCK_BYTES):
                allowed -= len(block)
                if allowed < 0 and path.is_file():
                    raise UserError(
                        f"{path} unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it first."
                    )
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _unpacked(path: Path, stack: ExitStack) -> Any:
    file = stack.enter_context(path.open("rb"))
    head = file.peek(10)
    if head.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise UserError(
                f"{path} holds {len(members)} files. Unpack it, or export it as text, and name the one to read."
            )
        return stack.enter_context(archive.open(members[0]))
    if head.startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.open(file))
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", head):
        return stack.enter_context(bz2.open(file))
    if head.startswith(b"\xfd7zXZ\x00"):
        return stack.enter_context(lzma.open(file))
    return file


def decode(blocks: Iterable[bytes], name: str, encoding: str, remedy: str = _REMEDY) -> Iterator[str]:
    """Blocks of bytes as text with LF line ends. CR alone ends lines only where there is no LF at all."""
    held, seen_lf = "", False
    for text in _characters(iter(blocks), name, encoding, remedy):
        held += text
        seen_lf = seen_lf or "\n" in text
        if seen_lf or "\r" not in held:
            ready = held.rstrip("\r")  # its LF may open the next block
            held = held[len(ready) :]
            yield re.sub(r"\r+\n", "\n", ready) if "\r" in ready else ready
    if held:
        yield "\n" if seen_lf else held.replace("\r", "\n")


def _characters(blocks: Iterator[bytes], name: str, encoding: str, remedy: str) -> Iterator[str]:
    head = next(blocks, b"")
    while len(head) < 4 and not head.endswith(b"\n") and (more := next(blocks, b"")):
        head += more
    encoding = _encoding_of(head, encoding)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in itertools.chain([head], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise UserError(
                f"{name}, line {line}: this is not {encoding.removesuffix('-sig')} text. {remedy}"
            ) from None
        if "\0" in text:
            line += text[: text.index("\0")].count("\n")
            raise UserError(f"{name}, line {line}: a NUL byte, so this is not {encoding} text. {remedy}")
        line += text.count("\n")
        yield text.replace("\ufeff", "")  # joined files carry marks in their middle


def _encoding_of(head: bytes, stated: str) -> str:
    try:
        "".encode(stated)
        stated = codecs.lookup(stated).name
    except (LookupError, ValueError):
        raise UserError(f"-encoding {stated} is not a known text encoding. Try utf-8, utf-16 or cp1252.") from None
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if stated in ("utf-8", "utf-16"):
        # Without a mark, UTF-16 shows by the zero halves of its spaces, digits and line ends.
        even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
        if stated == "utf-16" or max(even, odd) > max(1, 4 * min(even, odd), min(len(head), 4096) // 20):
            return "utf-16-be" if even > odd else "utf-16-le"
    return stated


def line_groups(texts: Iterable[str], name: str, normalize: bool = True) -> Iterator[list[str]]:
    """The lines that each block of text completes, so that a pipe's reader need not wait for more."""
    tail, count = "", 0
    for text in itertools.chain(texts, [None]):
        if text is None:
            if not tail:
                return
            text = "\n"
        whole, newline, tail = (tail + text).rpartition("\n")
        if newline:
            lines = (unicodedata.normalize("NFC", whole) if normalize else whole).split("\n")
            count += len(lines)
            yield lines
        if len(tail) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{name}, line {count + 1}: over {MAX_LINE_CHARACTERS:,} characters. Put one sentence on a line."
            )


def read_text(path: Path, encoding: str = "utf-8", remedy: str = _REMEDY) -> Iterator[str]:
    return decode(read_bytes(path), str(path), encoding, remedy)


def read_lines(path: Path, encoding: str = "utf-8", normalize: bool = True, remedy: str = _REMEDY) -> Iterator[str]:
    """A file's lines, without their ends and in NFC."""
    return itertools.chain.from_iterable(line_groups(read_text(path, encoding, remedy), str(path), normalize))
