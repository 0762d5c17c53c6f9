"""A command's input and output: files, or pipes that are answered as their lines arrive."""

import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transept.core.data.text import BLOCK_BYTES, decode, line_groups, read_bytes
from transept.core.errors import UserError
from transept.core.runtime.files import replacing


def input_groups(path: str | None, encoding: str) -> Iterator[list[str]]:
    """The lines of a file or of standard input, as many at a time as are ready, up to a block."""
    if path in (None, "-"):
        name, blocks = "standard input", _arrivals(sys.stdin.fileno())
    else:
        name, blocks = str(path), read_bytes(Path(str(path)))
    return line_groups(decode(blocks, name, encoding), name)


def _arrivals(descriptor: int) -> Iterator[bytes]:
    while block := os.read(descriptor, BLOCK_BYTES):
        # Whatever else has arrived makes better batches.
        while len(block) < BLOCK_BYTES and os.name == "posix" and select.select([descriptor], [], [], 0)[0]:
            if not (more := os.read(descriptor, BLOCK_BYTES)):
                yield block
                return
            block += more
        yield block


@contextmanager
def output_writer(path: str | None) -> Iterator[Callable[[str], object]]:
    """Writes to standard output at once; or to a file, which appears only when it is whole."""
    if path in (None, "-"):
        yield lambda text: print(text, end="", flush=True)
    else:
        with replacing(Path(str(path))) as file:
            yield lambda text: file.write(text.encode())


def refuse_overwrite(output: str | None, *inputs: str | Path | None) -> None:
    for path in filter(None, inputs):
        if output and Path(output).is_file() and Path(path).is_file() and Path(output).samefile(path):
            raise UserError(f"-output {output} would overwrite an input. Name another file.")
