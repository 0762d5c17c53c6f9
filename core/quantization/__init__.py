"""Quantization, applied to a plain model from outside."""
