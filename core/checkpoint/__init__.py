"""The checkpoint format, the run's folder, and loading a model for inference."""
