"""A stream cut into batches of windows."""

from collections.abc import Iterator

import numpy as np
import torch

from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.runtime.ranks import Ranks, share_of
from transept.core.settings import Settings
from transept.core.training.task import Batch
from transept.lm.streams import Stream

WINDOWS_A_LANE = 32  # in evaluation, at least: each lane starts with no memory


def window_batch(stream: Stream, starts: np.ndarray, length: int, extra: int) -> Batch:
    """`length` targets from each start, behind `extra` inputs with no loss. Past the stream's end nothing is scored."""
    at = starts[:, None] + np.arange(-extra, length)
    inputs = stream.tokens[np.minimum(at, len(stream))].astype(np.int64)
    scored = np.flatnonzero((at >= starts[:, None]) & (at < len(stream)))
    targets = stream.tokens[at.ravel()[scored] + 1].astype(np.int64)
    return Batch(
        (torch.from_numpy(inputs),),
        torch.from_numpy(scored),
        torch.from_numpy(targets),
        at.size,
        int((at >= len(stream)).sum()),
    )


class WindowPlan:
    """Each epoch starts at a random offset. In `lanes`, each row goes on where it left off, for models that
    look back past their window; otherwise the windows are shuffled."""

    def __init__(self, stream: Stream, s: Settings, lanes: bool) -> None:
        self.context, self.seed, self.lanes = s.context, s.seed, lanes
        self.windows = len(stream) // s.context - (len(stream) >= 2 * s.context)
        if not self.windows:
            raise UserError(
                f"The training text has {len(stream):,} tokens, fewer than -context {s.context}. Lower that."
            )
        self.slack = len(stream) - self.windows * s.context
        self.rows = min(max(1, s.batch_size // s.context), self.windows)
        if self.rows * s.context != s.batch_size:
            log.info(f"A batch is {self.rows} sequences of {s.context} tokens.")
        self._drawn: tuple[int, np.ndarray] = (-1, np.empty(0))

    def __len__(self) -> int:
        return self.windows // self.rows

    def starts(self, epoch: int, index: int) -> np.ndarray:
        if self._drawn[0] != epoch:
            rng, count = np.random.default_rng([self.seed, epoch]), len(self) * self.rows
            offset = rng.integers(self.slack + 1 + (self.windows - count) * self.context * self.lanes)
            order = np.arange(count) if self.lanes else rng.permutation(self.windows)[:count]
            self._drawn = epoch, offset + self.context * order.reshape(self.rows, -1)
        return self._drawn[1][:, index]


def covering_batches(stream: Stream, length: int, extra: int, rows: int, ranks: Ranks) -> Iterator[Batch]:
    """This rank's lanes of a cover of the whole stream, in which every token is scored once."""
    windows = -(-len(stream) // length)
    lanes = max(1, min(rows, windows // WINDOWS_A_LANE))
    steps = -(-windows // lanes)
    starts = (np.arange(lanes) * steps * length)[share_of(lanes, ranks.rank, ranks.size)]
    for step in range(steps if len(starts) else 0):
        yield window_batch(stream, starts + step * length, min(length, len(stream)), min(extra, step * length))
