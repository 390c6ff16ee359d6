"""How a buffer's ranks agree on who is lost, and meet again without them.

The group's own channel may have gone with a rank, as a store does with rank 0, so this uses notices alone.
Ranks keep the numbers of the buffer's first group, and every notice names all that are excluded so far.
"""

import time
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ubep._bootstrap import addresses, waiting
from ubep._bootstrap.channels import SETUP_TIMEOUT
from ubep._bootstrap.notices import Notices
from ubep._bootstrap.processes import Processes

# Seconds: for ranks that were lost together to show; between two probes at first; and to reach a store.
_SETTLING = _PROBE_PERIOD = 0.5
_CONNECTING = 10.0
_FAILED, _VERDICT, _EXCLUDING = "failed", "verdict", "excluding"


class _Notice(NamedTuple):
    kind: str
    sender: int
    ranks: list[int]
    attempt: int  # at a meeting; in the other kinds, the last that succeeded
    store_port: int = 0


class Meeting(NamedTuple):
    members: list[int]
    store: Store


class Rescue:
    def __init__(self, rank: int, processes: Processes, notices: Notices) -> None:
        self._rank, self._processes, self._notices = rank, processes, notices
        self._attempt = self._settled = 0
        self._began = self._probed_at = 0.0
        self._server: TCPStore | None = None

    def is_excluded(self) -> bool:
        return any(each.kind == _EXCLUDING and self._rank in each.ranks for each in self._heard())

    def verdict(self, members: Collection[int], suspects: list[int]) -> list[int]:
        """The ranks at fault, as every survivor will find them. A rank that says it has failed is alive."""
        end, lost = time.monotonic() + _SETTLING, set[int]()
        if not self._news(_VERDICT):
            lost = self._tell(members, _FAILED, suspects, self._settled)
        while not (verdicts := self._news(_VERDICT)):
            told = (each for each in self._news(_FAILED) + self._news(_EXCLUDING) if each.sender in members)
            failed = {each.sender: each.ranks for each in told} | {self._rank: suspects}
            lost |= {*self._processes.dead(), *self._processes.stopped()}
            if (unheard := set(members) - lost - set(failed)) and time.monotonic() < end:
                time.sleep(0.01)
                continue
            lost = lost.union(self._notices.tell(unheard), *failed.values()).intersection(members)
            if ranks := sorted(lost - set(failed)) or suspects:
                self._tell(members, _VERDICT, ranks, self._settled)
            return ranks
        return verdicts[0].ranks

    def meet(self, excluded: set[int], timeout: float) -> Meeting | None:
        """Of the ranks that stay, or None if this one is excluded. `excluded` gains all that the others name.

        So it does those that die meanwhile, or stay away for too long. Call `settle`, or meet again.
        """
        self._attempt += 1
        ranks, told, self._began = range(len(self._notices.cards)), None, time.monotonic()
        while not self.is_excluded():
            latest = {each.sender: each for each in self._news(_EXCLUDING) if each.sender not in excluded}
            self._attempt = max([self._attempt, *(each.attempt for each in latest.values())])
            excluded.update(self._processes.dead(), *(each.ranks for each in latest.values()))
            staying, state = (
                [each for each in ranks if each not in excluded],
                (sorted(excluded), self._attempt),
            )
            port = self._serve() if staying[0] == self._rank else 0
            agree = {self._rank, *(rank for rank, each in latest.items() if each[2:4] == state)}
            if state != told:
                excluded |= self._tell(ranks, _EXCLUDING, *(told := state), port)
            elif missing := set(staying) - agree:
                excluded |= self._probe(staying, missing) | self._overdue(missing, timeout)
                time.sleep(0.005)
            elif (store := self._connect(staying, port or latest[staying[0]].store_port)) is not None:
                return Meeting(staying, store)
        return None

    def lost_since(self, members: list[int]) -> list[int]:
        """Those of a meeting that have died or been named since, which may be on any host."""
        named = (each.ranks for each in self._news(_EXCLUDING) if each.sender in members)
        return sorted(self._probe(members, members).union(*named).intersection(members))

    def settle(self) -> None:
        self._settled = self._attempt

    def _probe(self, members: list[int], unheard: Collection[int]) -> set[int]:
        """Ever more rarely, and only to and from the first rank: a stopped one holds only a few thousand."""
        if (now := time.monotonic()) - self._probed_at < max(_PROBE_PERIOD, (now - self._began) / 8):
            return set()
        self._probed_at = now
        return self._notices.tell(unheard if members[0] == self._rank else members[:1])

    def _overdue(self, missing: set[int], timeout: float) -> set[int]:
        """A live rank may yet have to wait out its own timeout, in a call or in a set-up."""
        waited = time.monotonic() - self._began
        if waited > max(2 * timeout, SETUP_TIMEOUT / 5):
            return missing
        return missing.intersection(self._processes.stopped()) if waited > timeout else set()

    def _serve(self) -> int:
        if self._server is None:
            listener = addresses.listen(address := self._notices.card.address)
            self._server = TCPStore(
                address, listener.getsockname()[1], is_master=True, wait_for_workers=False,
                timeout=timedelta(seconds=SETUP_TIMEOUT), master_listen_fd=listener.detach(),
            )  # fmt: skip
        return self._server.port

    def _connect(self, members: list[int], port: int) -> Store | None:
        """None if its server is lost first."""
        card = self._notices.cards[members[0]]

        def connect() -> Store:
            if members[0] == self._rank and self._server is not None:
                return self._server
            store = TCPStore(card.address, port, timeout=timedelta(seconds=_CONNECTING))
            store.set_timeout(timedelta(seconds=SETUP_TIMEOUT))
            return store

        def watch(_: float) -> None:
            if members[0] in self.lost_since(members):
                raise RuntimeError

        try:
            store = waiting.wait(waiting.start(connect), watch)
        except RuntimeError:
            self._attempt += 1
            return None
        return PrefixStore(f"{card.secret}/{self._attempt}/{hash(tuple(members))}", store)

    def _tell(self, ranks: Iterable[int], kind: str, named: list[int], *rest: int) -> set[int]:
        return self._notices.tell(ranks, _Notice(kind, self._rank, named, *rest))

    def _heard(self) -> list[_Notice]:
        return [_Notice(*each) for each in self._notices.heard()]

    def _news(self, kind: str) -> list[_Notice]:
        """Since the last meeting that succeeded here. It may have failed elsewhere."""
        first = self._settled + (kind == _EXCLUDING)
        return [each for each in self._heard() if each.kind == kind and each.attempt >= first]
