"""The one exception that ubep adds to Python's own."""


class CommError(RuntimeError):
    """A collective operation failed. A buffer that raised it stays failed; a new one works."""

    __module__ = "ubep"
