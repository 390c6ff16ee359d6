"""A thread that looks after buffers on accelerators, where no Python runs while a kernel waits or fails.

It never takes an engine's lock, which would make a call fail as concurrent. Instead a buffer is forgotten
before it is freed.
"""

import os
import threading
import time
from collections.abc import Callable

PERIOD = 0.25  # seconds

_lock = threading.RLock()
# Each returns whether it has finished.
_looks: dict[object, list[Callable[[], bool]]] = {}
_thread: threading.Thread | None = None


def add(key: object, look: Callable[[], bool]) -> None:
    global _thread
    with _lock:
        _looks.setdefault(key, []).append(look)
        if _thread is None:
            _thread = threading.Thread(target=_watch, name="ubep watchdog", daemon=True)
            _thread.start()


def forget(key: object) -> None:
    """Take a last look. On return the thread is not in this key's looks, and never will be."""
    with _lock:
        for look in _looks.pop(key, []):
            look()


def forget_all() -> None:
    with _lock:
        for key in list(_looks):
            forget(key)


def _watch() -> None:
    global _thread
    while True:
        time.sleep(PERIOD)
        with _lock:
            for looks in _looks.values():
                looks[:] = [look for look in looks if not look()]
            if not any(_looks.values()):
                _thread = None
                return


def _reset() -> None:
    """A forked child has neither the thread nor the device."""
    global _lock, _thread
    _lock, _thread = threading.RLock(), None
    _looks.clear()


os.register_at_fork(after_in_child=_reset)
