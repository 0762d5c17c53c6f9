"""A run's folder: claimed by one process, and never overwritten."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transept.core.errors import UserError
from transept.core.runtime.files import to_json
from transept.core.runtime.locks import exclusive
from transept.core.runtime.log import log

CONFIG, METRICS, SUMMARY, PERFETTO = "config.toml", "metrics.jsonl", "summary.json", "trace.json"


def refuse_taken(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"-outDir {folder} is a file. Name a folder.")
    if any((folder / name).exists() for name in (CONFIG, METRICS, SUMMARY)) or any(folder.glob("*.chkpt")):
        raise UserError(f"{folder} already holds a run. Continue it with -resume, or choose another -outDir.")


@contextmanager
def claim_folder(out_dir: str, resume: str) -> Iterator[Path]:
    """The run's folder, locked against other runs. The lock ends with the process, however that ends."""
    folder = Path(resume or out_dir or "models").expanduser()
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (resume or out_dir):
                folder = next_free(folder)
            if not stack.enter_context(exclusive(folder / ".lock", wait=False)):
                log.warning(f"This file system has no locks, so nothing keeps a second run out of {folder}.")
        except TimeoutError:
            raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another -outDir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another -outDir.") from None
        if not resume:
            refuse_taken(folder)
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        yield folder


def next_free(parent: Path, stem: str = "model") -> Path:
    """Create the first of model1, model2 and so on that does not exist. Two processes never get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (parent / f"{stem}{number}").mkdir()
            break
    return parent / f"{stem}{number}"


class MetricsFile:
    """metrics.jsonl. A checkpoint notes its length, and a resumed run cuts off what came after."""

    def __init__(self, folder: Path, length: int) -> None:
        self.path = folder / METRICS
        self.path.touch()
        os.truncate(self.path, min(length, self.length))

    @property
    def length(self) -> int:
        return self.path.stat().st_size

    def append(self, record: dict[str, Any]) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(to_json(record) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error.strerror}. Make room, then use -resume.") from None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS).read_text(encoding="utf-8").splitlines()]
