import random

import numpy as np
import pytest

from transept.core.data.tokenizers import BLANK, BOS, EOS, ByteTokenizer
from transept.mt.data.batching import BatchPlan, collate
from transept.mt.data.corpus import in_memory
from transept.mt.data.tokenized import tokenize

BYTES = [ByteTokenizer(4)] * 2


@pytest.mark.parametrize("seed", range(8))
def test_every_epoch_holds_every_pair_once_within_the_budget(seed):
    rng = random.Random(seed)
    texts = [("s" * rng.randint(1, 30), "t" * rng.randint(1, 30)) for _ in range(rng.randint(1, 400))]
    pairs, budget = tokenize(in_memory(texts, "x"), BYTES, 64), rng.randint(20, 300)
    plan = BatchPlan(pairs, budget, seed)
    epochs = [[plan.shuffled(epoch, index).tolist() for index in range(len(plan))] for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2] and (epochs[0] != epochs[1] or len(plan) < 4)
    assert sorted(row for rows in epochs[1] for row in rows) == list(range(len(texts)))
    for rows in epochs[1]:
        batch = collate(pairs, BYTES, np.array(rows))
        source, _, shifted = batch.inputs
        assert len(rows) == 1 or max(source.numel(), shifted.numel()) <= budget
        assert [BYTES[0].decode(row) for row in source.tolist()] == [texts[row][0] for row in rows]
        assert batch.targets.tolist() == [t for row in rows for t in [*BYTES[0].encode([texts[row][1]])[0], EOS]]
        assert shifted.flatten()[batch.scored].tolist() == [
            t for row in rows for t in [BOS, *BYTES[0].encode([texts[row][1]])[0]]
        ]
        assert BLANK not in batch.targets
