"""The one exception that ubep adds to Python's own."""

from collections.abc import Iterable


class CommError(RuntimeError):
    """A collective operation failed. A buffer that raised it stays failed until its `exclude`.

    `ranks` lists the ranks at fault, as far as they are known. `call` is the number of the dispatch or
    combine that failed, or None. `phase` is the step of that call, or what else was under way.
    """

    __module__ = "ubep"

    def __init__(
        self, *args: object, ranks: Iterable[int] = (), call: int | None = None, phase: str | None = None
    ) -> None:
        super().__init__(*args)
        self.ranks, self.call, self.phase = sorted(map(int, ranks)), call, phase


def as_loss(error: CommError) -> CommError:
    """Mark its ranks as dead or silent."""
    vars(error)["_is_loss"] = True
    return error


def is_loss(error: BaseException) -> bool:
    return "_is_loss" in vars(error)


def reworded(error: BaseException, text: str) -> Exception:
    """The same kind of error, as far as callers tell kinds apart, with its fields."""
    if isinstance(error, CommError):
        vars(same := CommError(text)).update(vars(error))
        return same
    return next((kind for kind in (TypeError, ValueError) if isinstance(error, kind)), RuntimeError)(text)
