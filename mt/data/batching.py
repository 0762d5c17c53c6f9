"""Batches by token count, of pairs of like length."""

import numpy as np
import torch

from transept.core.data.tokenizers import BLANK, BOS, EOS
from transept.core.training.task import Batch
from transept.mt.data.tokenized import Sentences, Tokenized


class BatchPlan:
    """Which pairs go together. Every epoch has the same number of batches, drawn and ordered anew."""

    def __init__(self, pairs: Tokenized, batch_size: int, seed: int) -> None:
        self.seed = seed
        source, target = pairs.source.lengths, pairs.target.lengths
        longest = np.maximum(source, target) + 1  # with its marker
        self._by_length = np.lexsort((source, target, longest)).astype(np.uint32)
        source, target, longest = (lengths[self._by_length] for lengths in (source, target, longest))
        self._alike = np.flatnonzero((source[1:] != source[:-1]) | (target[1:] != target[:-1])) + 1
        borders = [0]
        while borders[-1] < len(longest):
            candidates = longest[borders[-1] :][: batch_size // int(longest[borders[-1]])]
            fitting = np.searchsorted(candidates * np.arange(1, len(candidates) + 1), batch_size, "right")
            borders.append(borders[-1] + max(1, int(fitting)))
        self._borders = np.array(borders)
        rows, lengths = np.diff(self._borders), longest[self._borders[1:] - 1]
        # Attention's memory grows with the length, so among the full batches the longest costs most.
        costliest = np.argmax(rows * lengths * (1 + lengths / 1024))
        self.largest = int(rows[costliest]), int(lengths[costliest])
        self._drawn = (-1, self._by_length, self._borders)

    def __len__(self) -> int:
        return len(self._borders) - 1

    def in_order(self, index: int) -> np.ndarray:
        return self._by_length[self._borders[index] : self._borders[index + 1]]

    def shuffled(self, epoch: int, index: int) -> np.ndarray:
        if self._drawn[0] != epoch:
            rng, order = np.random.default_rng([self.seed, epoch]), self._by_length.copy()
            for alike in np.split(order, self._alike):
                rng.shuffle(alike)
            self._drawn = (epoch, order, rng.permutation(len(self)))
        _, order, batches = self._drawn
        return order[self._borders[batches[index]] : self._borders[batches[index] + 1]]


def collate(pairs: Tokenized, rows: np.ndarray, scored: bool = True) -> Batch:
    """Inputs: the source, its real tokens (None if all are), and the target behind a start marker."""
    source, target = _padded(pairs.source, rows), _padded(pairs.target, rows)
    shifted = np.concatenate([np.full((len(rows), 1), BOS), target[:, :-1]], 1)
    keep, real = source != BLANK, np.flatnonzero(target != BLANK)
    slots = source.size + target.size
    padding = slots - int(keep.sum()) - len(real)
    real = real if scored else real[:0]
    inputs = (torch.from_numpy(source), None if keep.all() else torch.from_numpy(keep), torch.from_numpy(shifted))
    return Batch(inputs, torch.from_numpy(real), torch.from_numpy(target.ravel()[real]), slots, padding)


def _padded(sentences: Sentences, rows: np.ndarray) -> np.ndarray:
    """[rows, longest + 1]: each sentence, its end marker, then blanks."""
    lengths = sentences.lengths[rows, None]
    columns = np.arange(lengths.max() + 1)
    inside = columns < lengths
    padded = np.where(columns == lengths, EOS, BLANK)
    padded[inside] = sentences.tokens[(sentences.ends[rows, None] - lengths + columns)[inside]]
    return padded
