"""A text as one stream of token numbers, memory-mapped from the cache."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from transept.core.data.cache import append_array, cached_folder, cached_value, digest, map_array, token_type
from transept.core.data.config import DataConfig
from transept.core.data.tokenizers import (
    KINDS,
    SPECIALS,
    ByteTokenizer,
    Tokenizer,
    learn_tokenizers,
    read_tokenizer,
    restore_tokenizer,
)
from transept.core.errors import UserError
from transept.core.runtime.log import progress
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


def text_tokenizer(train: Text, config: DataConfig) -> Tokenizer:
    if config.tokenizer == "byte":
        if not 0 <= (config.vocab_size or 256) - 256 <= len(SPECIALS):
            raise UserError(
                f"Bytes have a -vocabSize of 256, or up to {256 + len(SPECIALS)} with special tokens. Leave it out."
            )
        return ByteTokenizer((config.vocab_size or 256) - 256)
    if config.tokenizer not in KINDS:
        if config.vocab_size:
            raise UserError(f"-tokenizer {config.tokenizer} has its own vocabulary. Leave out -vocabSize.")
        return read_tokenizer(config.tokenizer)

    def lines() -> Iterator[str]:
        if config.tokenizer == "char":
            return iter(train.blocks())
        every = max(1, round(train.size / SAMPLE_CHARACTERS)) if config.tokenizer == "subword" else 1
        whole = (line for block in train.blocks() for line in block.split("\n"))
        if config.tokenizer == "subword":  # SentencePiece passes over very long lines
            whole = (line[at : at + 4096] for line in whole for at in range(0, len(line), 4096))
        return itertools.islice(whole, 0, None, every)

    key = digest("tokenizer", train.key, config.tokenizer, config.vocab_size)
    return restore_tokenizer(
        cached_value(key, lambda: learn_tokenizers(config.tokenizer, [("en", lines())], config.vocab_size)[0].state)
    )


def keeps_whitespace(tokenizer: Tokenizer) -> bool:
    return tokenizer.kind in ("byte", "char")


def start_token(tokenizer: Tokenizer) -> int:
    """A text begins as if a line had just ended."""
    return tokenizer.encode(["\n"])[0][0] if keeps_whitespace(tokenizer) else tokenizer.eos_id


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Where whitespace is no token, each line that is not empty ends with the end marker."""
    if keeps_whitespace(tokenizer):
        return tokenizer.encode([text])[0]
    *lines, unended = tokenizer.encode(text.split("\n"))
    return [token for line in lines if line for token in (*line, tokenizer.eos_id)] + unended


def decode_text(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    if keeps_whitespace(tokenizer):
        return tokenizer.decode(tokens)
    runs = itertools.groupby(tokens, lambda token: token == tokenizer.eos_id)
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
    if last != tokenizer.eos_id and not keeps_whitespace(tokenizer):
        yield np.array([tokenizer.eos_id])


def tokenize(text: Text, tokenizer: Tokenizer) -> Stream:
    key, dtype = digest("stream", text.key, tokenizer.state), token_type(len(tokenizer))

    def build(folder: Path) -> None:
        for tokens in encode_blocks(text, tokenizer):
            append_array(folder / "tokens", tokens, dtype)

    stream = Stream(map_array(cached_folder(key, build) / "tokens", dtype), text.size, key)
    if not len(stream):
        raise UserError(f"{text.name} is empty.")
    return stream
