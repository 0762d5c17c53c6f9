"""A language model's text, as splits that are read in blocks: a whole corpus may be one line."""

import codecs
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from transept.core.cache import cached_value, digest, file_digest
from transept.core.datasets import split_files
from transept.core.errors import UserError
from transept.core.log import log
from transept.core.options import bare
from transept.core.settings import Settings
from transept.core.text import BLOCK_BYTES, read_bytes, read_text
from transept.lm.sample import sample_text

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Text:
    """Blocks end between words. For the byte tokenizer, each character of a block is one byte."""

    name: str
    blocks: Callable[[], Iterable[str]]
    key: str

    @property
    def size(self) -> int:
        return cached_value(digest("size", self.key), lambda: sum(map(len, self.blocks())))

    def part(self, name: str, start: int, end: int, whole_words: bool) -> "Text":
        def border(block: str, at: int) -> int:
            if not (whole_words and 0 < at < len(block)):
                return max(0, at)
            return block.find("\n", at - 1) + 1 or block.find(" ", at - 1) + 1 or len(block)

        def blocks() -> Iterator[str]:
            done = 0
            for block in self.blocks():
                yield block[border(block, start - done) : border(block, end - done)]
                done += len(block)
                if done >= end:
                    return

        return Text(name, blocks, digest(self.key, start, end, whole_words))


def open_corpus(path: Path | None, s: Settings) -> tuple[str, dict[str, Text]]:
    """The corpus's label and its splits. A lone text is split by `split_shares`, in order."""
    if len(s.split_shares) != 3 or not all(s.split_shares[:2]):
        raise UserError(
            "-splitShares takes three numbers, for train, valid and test, as in 90 5 5. Only the last may be 0."
        )
    if path is None:
        return "the built-in synthetic sample", _split(in_memory(sample_text(), s), s.split_shares, s)
    if path.is_file():
        return path.name, _split(from_file(path, s), s.split_shares, s)
    found = {split: split_files(path, split) for split in SPLITS}
    for files in (found["train"], found["valid"]):
        if len(files) > 1:
            raise UserError(f"Both {files[0]} and {files[1]} could be the same split. Move one away, or name one file.")
    # Several test splits go by their files' names.
    splits = {
        split if len(files) == 1 else file.name: from_file(file, s) for split, files in found.items() for file in files
    }
    if not splits:
        raise UserError(f"{path} has no train.txt. Add one, or give -datapath one file, which is then split.")
    if "train" in splits and "valid" not in splits:
        shares = (*s.split_shares[:2], 0.0 if found["test"] else s.split_shares[2])
        log.info(f"No validation split: {splits['train'].name} is split {'/'.join(f'{share:g}' for share in shares)}.")
        splits |= _split(splits["train"], shares, s)
    elif s.split_shares != Settings.split_shares and "split_shares" in s.given:
        log.info(f"{path} has its own splits, so -splitShares does not apply.")
    return path.resolve().name, splits


def split_text(text: str, s: Settings) -> dict[str, Text]:
    return _split(in_memory(text, s), s.split_shares, s)


def in_memory(text: str, s: Settings) -> Text:
    text = unicodedata.normalize("NFC", text)
    block = text.encode().decode("latin-1") if s.tokenizer == "byte" else text
    return Text("text", lambda: [block], digest(block))


def from_file(path: Path, s: Settings) -> Text:
    def blocks() -> Iterator[str]:
        if s.tokenizer != "byte":
            return _between_words(read_text(path, s.encoding))
        marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        if bare(s.encoding) != "utf8" or next(read_bytes(path), b"").startswith(marks):
            return (block.encode().decode("latin-1") for block in _between_words(read_text(path, s.encoding)))
        return (block.decode("latin-1") for block in read_bytes(path))  # as they are, as enwik8's scores require

    return Text(path.name, blocks, digest(file_digest(path), s.encoding, s.tokenizer == "byte"))


def _between_words(texts: Iterable[str]) -> Iterator[str]:
    tail = ""
    for text in texts:
        tail += text
        if len(tail) >= BLOCK_BYTES // 2:
            cut = tail.rfind("\n") + 1 or tail.rfind(" ") + 1 or len(tail)
            yield unicodedata.normalize("NFC", tail[:cut])
            tail = tail[cut:]
    yield unicodedata.normalize("NFC", tail)


def _split(text: Text, shares: tuple[float, ...], s: Settings) -> dict[str, Text]:
    size = text.size
    borders = [0, *(round(size * total / sum(shares)) for total in itertools.accumulate(shares))]
    parts = zip(SPLITS, shares, itertools.pairwise(borders))
    whole_words = s.tokenizer not in ("byte", "char")
    return {name: text.part(f"{text.name} ({name})", *ends, whole_words) for name, share, ends in parts if share}
