"""Batches on their way from the stream to the device."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from transept.core.training.task import BatchStream, Work


class Loader:
    """Holds the stream's state. For a GPU, a thread collates and pins the next step's batches meanwhile."""

    def __init__(self, stream: BatchStream, device: torch.device) -> None:
        self.stream, self.device = stream, device
        self.state: Any = None
        self._thread = ThreadPoolExecutor(1) if device.type == "cuda" else None
        self._prefetched: tuple[Any, int, Future[tuple[Work, Any]]] | None = None

    def load(self, split: int) -> tuple[Work, Any]:
        """The work at `state`, and the state that follows it."""
        if self._thread:
            if not self._prefetched or self._prefetched[:2] != (self.state, split):
                self._prefetched = self.state, split, self._thread.submit(self._pinned, self.state, split)
            work, following = self._prefetched[2].result()
            self._prefetched = following, split, self._thread.submit(self._pinned, following, split)
        else:
            work, following = self.stream.read(self.state, split)
        batches = [batch.map(lambda x: x.to(self.device, non_blocking=True)) for batch in work.batches]
        return replace(work, batches=batches), following

    def _pinned(self, state: Any, split: int) -> tuple[Work, Any]:
        work, following = self.stream.read(state, split)
        with torch.cuda.device(self.device):
            return replace(work, batches=[batch.map(Tensor.pin_memory) for batch in work.batches]), following
