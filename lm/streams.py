"""A text as one stream of token numbers, memory-mapped from the cache."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from transept.core.cache import append_array, cached_folder, cached_value, digest, map_array, token_type
from transept.core.errors import UserError
from transept.core.log import progress
from transept.core.settings import Settings
from transept.core.tokenizers import (
    EOS,
    KINDS,
    SPECIALS,
    ByteTokenizer,
    Tokenizer,
    learn_tokenizers,
    read_tokenizer,
    restore_tokenizer,
)
from transept.lm.corpus import Text

SAMPLE_CHARACTERS = 20_000_000  # that subwords are learned from; other vocabularies count the whole text


@dataclass(frozen=True)
class Stream:
    """tokens[0] only starts the text: every token after it is predicted."""

    tokens: np.ndarray
    characters: int  # or bytes, for a model of bytes
    key: str

    def __len__(self) -> int:
        return len(self.tokens) - 1


def text_tokenizer(train: Text, s: Settings) -> Tokenizer:
    if s.tokenizer == "byte":
        if not 0 <= (s.vocab_size or 256) - 256 <= len(SPECIALS):
            raise UserError(
                f"Bytes have a -vocabSize of 256, or up to {256 + len(SPECIALS)} with special tokens. Leave it out."
            )
        return ByteTokenizer((s.vocab_size or 256) - 256)
    if s.tokenizer not in KINDS:
        if s.vocab_size:
            raise UserError(f"-tokenizer {s.tokenizer} has its own vocabulary. Leave out -vocabSize.")
        return read_tokenizer(s.tokenizer)

    def lines() -> Iterator[str]:
        if s.tokenizer == "char":
            return iter(train.blocks())
        every = max(1, round(train.size / SAMPLE_CHARACTERS)) if s.tokenizer == "subword" else 1
        whole = (line for block in train.blocks() for line in block.split("\n"))
        if s.tokenizer == "subword":  # SentencePiece passes over very long lines
            whole = (line[at : at + 4096] for line in whole for at in range(0, len(line), 4096))
        return itertools.islice(whole, 0, None, every)

    key = digest("tokenizer", train.key, s.tokenizer, s.vocab_size)
    return restore_tokenizer(
        cached_value(key, lambda: learn_tokenizers(s.tokenizer, [("en", lines())], s.vocab_size)[0].state)
    )


def keeps_whitespace(tokenizer: Tokenizer) -> bool:
    return tokenizer.kind in ("byte", "char")


def start_token(tokenizer: Tokenizer) -> int:
    """A text begins as if a line had just ended."""
    return tokenizer.encode(["\n"])[0][0] if keeps_whitespace(tokenizer) else EOS


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Where whitespace is no token, each line that is not empty ends with the end marker."""
    if keeps_whitespace(tokenizer):
        return tokenizer.encode([text])[0]
    *lines, unended = tokenizer.encode(text.split("\n"))
    return [token for line in lines if line for token in (*line, EOS)] + unended


def decode_text(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    if keeps_whitespace(tokenizer):
        return tokenizer.decode(tokens)
    runs = itertools.groupby(tokens, lambda token: token == EOS)
    return "".join("\n" * len(list(run)) if ends else tokenizer.decode(list(run)) for ends, run in runs)


def encode_blocks(text: Text, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    last = start_token(tokenizer)
    yield np.array([last])
    for block in progress("Tokenizing", iterable=text.blocks(), unit=" blocks"):
        if isinstance(tokenizer, ByteTokenizer):
            yield np.frombuffer(block.encode("latin-1"), np.uint8).astype(np.int32) + tokenizer.reserved
        elif tokens := encode_text(tokenizer, block):
            last = tokens[-1]
            yield np.array(tokens)
    if last != EOS and not keeps_whitespace(tokenizer):
        yield np.array([EOS])


def tokenize(text: Text, tokenizer: Tokenizer) -> Stream:
    key, dtype = digest("stream", text.key, tokenizer.state), token_type(len(tokenizer))

    def build(folder: Path) -> None:
        for tokens in encode_blocks(text, tokenizer):
            append_array(folder / "tokens", tokens, dtype)

    stream = Stream(map_array(cached_folder(key, build) / "tokens", dtype), text.size, key)
    if not len(stream):
        raise UserError(f"{text.name} is empty.")
    return stream
