"""Any two features train together, or are refused before training."""

import itertools
import random

import pytest
import torch
from helpers import BACKENDS, stepper_for

from transept.core.errors import UserError

FEATURES = [
    {
        "automp": {"train_mode": "automp", "amp_dtype": "bf16"},
        "storage": {"train_mode": "automp", "amp_dtype": "storage"},
        "fp16": {"train_mode": "automp", "amp_dtype": "fp16"},
        "manmp": {"train_mode": "manmp", "activation_ranges": "average"},
        "manmp-bf16": {"train_mode": "manmp", "weight_bits": 8, "amp_dtype": "bf16"},
    },
    {"dense": {"d_head": 16}}
    | {name: BACKENDS[name] for name in ("strided", "lsh", "adaptive", "persistent", "relative0")},
    {"recompute": {"recompute": True}},
    {"chunks": {"ff_chunks": 2}},
    {"reversible": {"reversible": True}},
    {"static": {"static_shapes": True}},
    {"split": {"batch_split": 3}},
    {name: {"optimizer": name} for name in ("muon", "sgd", "adagrad", "adafactor")} | {"adam16": {"moment_bits": 16}},
]
OPTIONS = {name: options for feature in FEATURES for name, options in feature.items()}
PAIRS = [pair for features in itertools.combinations(FEATURES, 2) for pair in itertools.product(*features)]
REFUSED = {("recompute", "reversible"), ("persistent", "reversible")}


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_pair_trains_or_is_refused(pair):
    options = OPTIONS[pair[0]] | OPTIONS[pair[1]] | {"dropout": 0.1}
    both = "static" in pair or "chunks" in pair
    for task in ("mt", "lm") if both else [random.Random("+".join(pair)).choice(["mt", "lm"])]:
        if pair in REFUSED or (task == "mt" and "static" in pair and "attention" in options):
            with pytest.raises(UserError, match="Leave"):
                stepper_for(task=task, **options)
            continue
        stepper = stepper_for(task=task, **options)
        before = [parameter.clone() for parameter in stepper.optimizers.parameters]
        assert all(stepper.step(number, 1.0)[2].isfinite() for number in range(2))
        moved = [
            not torch.equal(*two) and two[1].isfinite().all() for two in zip(before, stepper.optimizers.parameters)
        ]
        assert sum(moved) > 0.9 * len(moved)
