"""Presets, as commented TOML."""
