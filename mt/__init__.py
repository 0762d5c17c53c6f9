"""Translation: `train` a model, open it as a `Translator`, `evaluate` it."""

from transept.mt.scoring import evaluate
from transept.mt.training import train
from transept.mt.translator import Hypothesis, Translator

__all__ = ["Hypothesis", "Translator", "evaluate", "train"]
