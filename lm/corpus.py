"""A language model's text, as splits that are read in blocks: a whole corpus may be one line."""

import codecs
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from transept.core.data.cache import cached_value, digest, file_digest
from transept.core.data.config import DataConfig
from transept.core.data.datasets import split_files
from transept.core.data.text import BLOCK_BYTES, read_bytes, read_text
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.settings.options import bare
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


def open_corpus(path: Path | None, config: DataConfig) -> tuple[str, dict[str, Text]]:
    """The corpus's label and its splits. A lone text is split by `split_shares`, in order."""
    if len(config.split_shares) != 3 or not all(config.split_shares[:2]):
        raise UserError(
            "-splitShares takes three numbers, for train, valid and test, as in 90 5 5. Only the last may be 0."
        )
    if path is None:
        return "the built-in synthetic sample", _split(in_memory(sample_text(), config), config.split_shares, config)
    if path.is_file():
        return path.name, _split(from_file(path, config), config.split_shares, config)
    found = {split: split_files(path, split) for split in SPLITS}
    for files in (found["train"], found["valid"]):
        if len(files) > 1:
            raise UserError(f"Both {files[0]} and {files[1]} could be the same split. Move one away, or name one file.")
    # Several test splits go by their files' names.
    splits = {
        split if len(files) == 1 else file.name: from_file(file, config)
        for split, files in found.items()
        for file in files
    }
    if not splits:
        raise UserError(f"{path} has no train.txt. Add one, or give -datapath one file, which is then split.")
    if "train" in splits and "valid" not in splits:
        shares = (*config.split_shares[:2], 0.0 if found["test"] else config.split_shares[2])
        log.info(f"No validation split: {splits['train'].name} is split {'/'.join(f'{share:g}' for share in shares)}.")
        splits |= _split(splits["train"], shares, config)
    elif config.split_shares != DataConfig.split_shares:
        log.info(f"{path} has its own splits, so -splitShares does not apply.")
    return path.resolve().name, splits


def split_text(text: str, config: DataConfig) -> dict[str, Text]:
    return _split(in_memory(text, config), config.split_shares, config)


def in_memory(text: str, config: DataConfig) -> Text:
    text = unicodedata.normalize("NFC", text)
    block = text.encode().decode("latin-1") if config.tokenizer == "byte" else text
    return Text("text", lambda: [block], digest(block))


def from_file(path: Path, config: DataConfig) -> Text:
    def blocks() -> Iterator[str]:
        if config.tokenizer != "byte":
            return _between_words(read_text(path, config.encoding))
        marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        if bare(config.encoding) != "utf8" or next(read_bytes(path), b"").startswith(marks):
            return (block.encode().decode("latin-1") for block in _between_words(read_text(path, config.encoding)))
        return (block.decode("latin-1") for block in read_bytes(path))  # as they are, as enwik8's scores require

    return Text(path.name, blocks, digest(file_digest(path), config.encoding, config.tokenizer == "byte"))


def _between_words(texts: Iterable[str]) -> Iterator[str]:
    tail = ""
    for text in texts:
        tail += text
        if len(tail) >= BLOCK_BYTES // 2:
            cut = tail.rfind("\n") + 1 or tail.rfind(" ") + 1 or len(tail)
            yield unicodedata.normalize("NFC", tail[:cut])
            tail = tail[cut:]
    yield unicodedata.normalize("NFC", tail)


def _split(text: Text, shares: tuple[float, ...], config: DataConfig) -> dict[str, Text]:
    size = text.size
    borders = [0, *(round(size * total / sum(shares)) for total in itertools.accumulate(shares))]
    parts = zip(SPLITS, shares, itertools.pairwise(borders))
    whole_words = config.tokenizer not in ("byte", "char")
    return {name: text.part(f"{text.name} ({name})", *ends, whole_words) for name, share, ends in parts if share}
