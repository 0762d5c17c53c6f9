"""A command's input and output: files, or pipes that are answered as their lines arrive."""

import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
def output_writer(path: str | None) -> Iterator[Callable[[str | bytes], None]]:
    """Writes bytes, or text as UTF-8: to standard output at once, or to a file that appears only when it is whole."""
    with nullcontext(sys.stdout.buffer) if path in (None, "-") else replacing(Path(str(path))) as file:

        def write(data: str | bytes) -> None:
            file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
            file.flush()

        yield write


def refuse_overwrite(output: str | None, *inputs: str | Path | None) -> None:
    for path in filter(None, inputs):
        if output and Path(output).is_file() and Path(path).is_file() and Path(output).samefile(path):
            raise UserError(f"-output {output} would overwrite an input. Name another file.")
