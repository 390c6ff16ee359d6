"""A thread that logs a buffer's failure, because a replayed graph runs no Python that could raise it.

The error word lies in host memory, so reading it waits for no device. The thread never takes an engine's
lock, which would make a call fail as concurrent. Instead a buffer is forgotten before it is closed.
"""

import atexit
import functools
import os
import threading
import time

from ubep._buffer import Buffer
from ubep.backends._abi import ffi
from ubep.backends._native import NativeEngine
from ubep.cann._log import logger

PERIOD = 0.5  # seconds

_lock = threading.Lock()
_watched: list[Buffer] = []
_thread: threading.Thread | None = None


def watch(buffer: Buffer) -> None:
    global _thread
    _stop_at_exit()
    with _lock:
        _watched.append(buffer)
        if _thread is None:
            _thread = threading.Thread(target=_patrol, name="ubep watchdog", daemon=True)
            _thread.start()


def forget(buffer: Buffer) -> None:
    """Take a last look. On return the thread is not reading this buffer, and never will."""
    with _lock:
        _report_failures()
        if buffer in _watched:
            _watched.remove(buffer)


def _patrol() -> None:
    global _thread
    while True:
        time.sleep(PERIOD)
        with _lock:
            _report_failures()
            if not _watched:
                _thread = None
                return


def _report_failures() -> None:
    for buffer in list(_watched):
        engine = buffer._engine
        assert isinstance(engine, NativeEngine)
        fault = engine._library.ubep_find_fault(engine._buffer)
        if fault != ffi.NULL:
            _watched.remove(buffer)
            logger().error("ubep's results are invalid from here on: %s", engine._explain(fault))


@functools.cache
def _stop_at_exit() -> None:
    """Registered after the handlers that close buffers at exit, and so run before them."""

    @atexit.register
    def forget_all() -> None:
        with _lock:
            _report_failures()
            _watched.clear()


def _reset() -> None:
    """A forked child has neither the thread nor the device."""
    global _lock, _thread
    _lock, _thread = threading.Lock(), None
    _watched.clear()


os.register_at_fork(after_in_child=_reset)
