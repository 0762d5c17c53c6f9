"""The user's cache of prepared data, keyed by content and settings."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_dir

from transept.core.errors import UserError

_LAYOUT = 1  # raise it when the same key would be built differently


def cache_root() -> Path:
    return Path(os.environ.get("TRANSEPT_CACHE") or user_cache_dir("transept", appauthor=False)).expanduser()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_LAYOUT, *parts]).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def cached_folder(key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built once however many runs ask. It gets its name only when whole."""
    folder = cache_root() / "prepared" / key
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {cache_root()}: {error.strerror}. Set TRANSEPT_CACHE to another folder."
        ) from None
    return folder


def cached_value(key: str, compute: Callable[[], Any]) -> Any:
    def build(folder: Path) -> None:
        (folder / "value.json").write_text(json.dumps(compute()))

    return json.loads((cached_folder(key, build) / "value.json").read_text())


def token_type(vocabulary: int) -> type[np.integer[Any]]:
    return np.uint8 if vocabulary <= 1 << 8 else np.uint16 if vocabulary <= 1 << 16 else np.int32


def append_array(path: Path, values: Iterable[int] | np.ndarray, dtype: Any) -> None:
    array = values.astype(dtype) if isinstance(values, np.ndarray) else np.fromiter(values, dtype)
    with path.open("ab") as file:
        file.write(array.tobytes())


def map_array(path: Path, dtype: Any) -> np.ndarray:
    """A read-only, memory-mapped array. A missing or empty file is an empty array."""
    if not path.exists() or not path.stat().st_size:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))
