"""Training a translation model from Python."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from transept.core.errors import UserError
from transept.core.settings.loading import load_settings
from transept.core.training.setup import Run, run_training
from transept.mt.data.corpus import in_memory
from transept.mt.task import TranslationTask


def train(
    pairs: Iterable[Any] | None = None,
    valid: Iterable[Any] | None = None,
    *,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Train on (source, target) `pairs` or a torchtext dataset; without them, on `datapath` or `dataset`.

    `settings` are the flags of `transept train` in snake_case, over the preset or TOML file `config`.
    """
    if pairs is None and valid is not None:
        raise UserError("Validation pairs need training pairs beside them.")
    if pairs is not None and (settings.get("datapath") or settings.get("dataset")):
        raise UserError("Give pairs, or a datapath or dataset, but not both.")
    listed = [
        None if given is None else list(in_memory(given, name).read())
        for given, name in ((pairs, "train"), (valid, "valid"))
    ]
    make_task = partial(TranslationTask, pairs=listed[0], valid_pairs=listed[1])
    return run_training(load_settings(config, **settings), {"mt": make_task})
