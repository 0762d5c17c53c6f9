"""Translation: `train` a model, open it as a `Translator`, `evaluate` it, and ship it."""

from transept.mt.export import export_ctranslate2
from transept.mt.integers import quantize
from transept.mt.scoring import evaluate
from transept.mt.training import train
from transept.mt.translator import Hypothesis, Translator

__all__ = ["Hypothesis", "Translator", "evaluate", "export_ctranslate2", "quantize", "train"]
