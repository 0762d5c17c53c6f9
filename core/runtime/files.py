"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from transept.core.errors import UserError

_MOST_LINKS = 40  # Linux follows no more


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk.

    A device, a pipe or a redirection such as /dev/stdout is written as it is, and never replaced or truncated.
    """
    path, untouched = path.expanduser(), ""
    try:
        if (descriptor := descriptor_named(path)) is not None:
            # The shell's own descriptor knows whether to append, and where the last write ended.
            writing: AbstractContextManager[IO[bytes]] = os.fdopen(descriptor, "wb", closefd=False)
        elif path.exists() and not path.is_file():
            writing = path.open("wb")
        else:
            writing, untouched = _atomic(Path(os.path.realpath(path))), " Any earlier version is untouched."
        with writing as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.{untouched}") from None


@contextmanager
def _atomic(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not os.access(path, os.W_OK):  # renaming would get round the protection
        raise PermissionError("it is read-only")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}.partial")  # a name has 255 bytes at most
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # a private file stays private, and a new one has the umask's mode
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)  # after closing it, as Windows requires
    finally:
        partial.unlink(missing_ok=True)


def descriptor_named(path: Path) -> int | None:
    """The open descriptor that a name such as /dev/stdout or /dev/fd/3 leads to, if it leads to one."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        try:
            path = path.parent / path.readlink()
        except OSError:
            break
    return None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null, and a file name's bytes that are not UTF-8 are escaped."""
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
