"""What one layer is given, and leaves behind, besides its input and output."""

from dataclasses import dataclass

from torch import Tensor


class KeyValueCache:
    """Keys and values [batch, heads, length, d_head] of the tokens decoded so far."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def contents(self) -> list[Tensor]:
        return [buffer[:, :, self._start : self._end] for buffer in self._buffers]

    def append(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Add to the cache, and return all that it holds."""
        count = keys.shape[2]
        if not self._buffers or self._end + count > self._buffers[0].shape[2]:
            held, length = self.contents(), len(self)
            room = max(16, count, 2 * length + count)
            self._buffers = [new.new_empty(*new.shape[:2], room, new.shape[3]) for new in (keys, values)]
            for buffer, old in zip(self._buffers, held):
                buffer[:, :, :length] = old
            self._start, self._end = 0, length
        for buffer, new in zip(self._buffers, (keys, values)):
            buffer[:, :, self._end : self._end + count] = new
        self._end += count
        return self.contents()

    def select(self, rows: Tensor) -> None:
        self._buffers = [buffer.index_select(0, rows) for buffer in self._buffers]

    def keep_last(self, count: int) -> None:
        self._start = max(self._start, self._end - count)


@dataclass
class LayerState:
    keep: Tensor | None = None  # [batch, length]: the real tokens of a two-way input; None if all are
    source: Tensor | None = None  # [batch, source length, d_model]: what cross-attention reads
    source_keep: Tensor | None = None  # [batch, source length]
    memory: Tensor | None = None  # [batch, earlier length, d_model]: this layer's earlier inputs
    cache: KeyValueCache | None = None  # while decoding: self-attention's keys and values
    source_cache: list[Tensor] | None = None  # and cross-attention's
    remember: bool = False  # whether the layer is to leave its input in `seen`
    seen: Tensor | None = None
    choices: Tensor | None = None  # a backend's discrete choices, which a replay of this call must reuse
