"""The profiler's exception. It is not a UserError, because `profiling` may not import `core`."""


class TraceError(ValueError):
    """A trace, or the tool that makes one, cannot be used. The message names the cause."""
