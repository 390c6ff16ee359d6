"""The engines of this process, which its exit and a fork both concern."""

import atexit
import os
import weakref
from typing import Protocol

FORKED = "this buffer belongs to the process that forked this one; make a new one"
CLOSED = "this buffer is closed; make a new one"
BUSY = "this buffer is in another call; give each thread its own buffer"


class _Engine(Protocol):
    _in_call: bool

    def close(self) -> None: ...

    def _disown(self) -> None:
        """The child shares the parent's windows but not its threads, so it must neither call nor destroy."""


engines: weakref.WeakSet[_Engine] = weakref.WeakSet()


def _disown_all() -> None:
    for engine in engines:
        engine._disown()


@atexit.register
def close_idle() -> None:
    """A rank that exits under MPI lingers in MPI_Finalize, so only closing shows that it has left."""
    for engine in engines:
        if not engine._in_call:
            engine.close()


os.register_at_fork(after_in_child=_disown_all)
