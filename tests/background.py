"""`Stream.query` for the doubles, whose work runs only while a thread synchronises."""

from concurrent import futures

from ubep import _waiting


class Background:
    def __init__(self, synchronize):
        self._synchronize, self._running = synchronize, None

    def query(self):
        self._running = running = self._running or _waiting.start(self._synchronize)
        if not futures.wait([running], 0.02).done:
            return False
        self._running = None
        running.result()
        return True
