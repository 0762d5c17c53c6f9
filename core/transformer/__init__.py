"""The model's configuration, its layers and reversible blocks."""
