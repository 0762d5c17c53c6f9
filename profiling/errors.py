"""Profiling lies below `core`, so it has an error of its own."""


class TraceError(ValueError):
    """A trace, or the tool that makes one, cannot be used. The message names the cause."""
