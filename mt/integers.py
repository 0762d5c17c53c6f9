"""Storing a translation model as integers."""

from transept.core.checkpoint.inference import quantizer
from transept.mt.model import build_model

quantize = quantizer("mt", build_model)
