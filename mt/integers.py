"""Storing a translation model as integers."""

from pathlib import Path

from transept.core.checkpoint.format import Checkpoint
from transept.core.checkpoint.inference import write_integers
from transept.mt.model import build_model


def quantize(
    model: str | Path, output: str | Path, *, weight_bits: int | None = None, activation_bits: int | None = None
) -> None:
    """Write the model as integers: by default int8, or at the widths that it was trained for."""
    write_integers(Checkpoint.load(model, "mt"), build_model, output, weight_bits, activation_bits)
