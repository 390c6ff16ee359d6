"""Which ranks serve a buffer and which experts they hold. Both may change while it lives."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import DistError

from ubep import _log
from ubep._bootstrap import addresses
from ubep._bootstrap.notices import Card, Notices
from ubep._bootstrap.processes import name_ranks
from ubep._bootstrap.rescue import Meeting, Rescue
from ubep._bootstrap.store import StoreChannel
from ubep._checks import whole_number
from ubep._errors import CommError, is_loss
from ubep._group import Group
from ubep._settings import require_same_table
from ubep.backends._choice import Settings, make_engine
from ubep.backends._engine import Engine
from ubep.backends._registry import NO_PROTOCOL
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import check_table
from ubep.scheduler._topology import fabrics, part_of

_RETRIES = 2  # with the same ranks


class Stats(NamedTuple):
    """One rank's, as int64 on the CPU."""

    rows: Tensor  # by expert: those that this rank has received
    waits: Tensor  # by rank: the microseconds that it has waited for each


Stats.__module__ = "ubep"


class Service:
    """Making one is collective. Ranks keep the numbers of the first group."""

    def __init__(self, group: Group, settings: Settings, engine: Engine, table: Ints | None) -> None:
        self.group, self.engine, self.settings = group, engine, settings
        self.rank, self.size, self.members = group.rank, group.size, list(range(group.size))
        self._num_ids = engine.plan.num_ids
        slots = np.split(np.arange(engine.plan.shapes.num_experts), engine.plan.first_expert[1:-1])
        self.held: list[Ints] = slots if table is None else list(table)  # by rank, the expert in each slot
        self._stats = np.zeros(self._num_ids + 1, np.int64), np.zeros(self.size, np.int64)
        self._counted: Any = 0, 0  # the part of the engine's that is in those
        self._notices = _listen(group, settings.timeout)
        self._rescue = Rescue(group.rank, group.processes, self._notices)
        engine.judge = _Judge(self._rescue, self.rank, self.members)
        if table is not None:
            engine.place(np.concatenate(self.held))

    def set_placement(self, given: Any) -> None:
        def check() -> Ints:
            table = check_table(given, self._num_ids, self.size, len(self.held[self.rank]))
            self.engine.check_can_place()
            return table

        try:
            tables = self.group.on_every_rank(check, self.settings.timeout)
        except BaseException as error:
            if self.group.out_of_step is None or self.engine.has_failed:
                raise
            # Some ranks may have taken the table.
            cause = error if isinstance(error, CommError) else CommError("set_placement was interrupted")
            failure = self.engine.fail(cause)
            raise (failure if cause is error else error) from None
        require_same_table(tables, self.members)
        self._count()
        self.held = list(tables[0])
        self.engine.place(np.concatenate([self.held[rank] for rank in self.members]))

    def stats(self, reset: bool) -> Stats:
        self._count()
        rows, waits = self._stats
        stats = Stats(torch.from_numpy(rows[:-1].copy()), torch.from_numpy(waits.copy()))
        if reset:
            rows[:] = waits[:] = 0
        return stats

    def _count(self) -> None:
        """Turn what the engine has counted by slot into rows by expert, while the slots still hold those."""
        rows, waits = counted = self.engine.read_stats()
        np.add.at(self._stats[0], self.held[self.rank], rows - self._counted[0])
        self._stats[1][self.members] += waits - self._counted[1]
        self._counted = counted

    def exclude(self, ranks: Iterable[int]) -> list[int]:
        """Returns all that are excluded by now."""
        named = self._check_ranks(ranks)
        self.engine.check_open()
        if self.rank in named and not self.engine.has_failed:  # it leaves in good order
            self.engine.abandon(_excluded(self.rank))
            return sorted(named | self._left_out())
        excluded, old = named | self._left_out(), self.engine
        with contextlib.suppress(CommError):
            if not old.has_failed:
                old.interrupt()  # a call that a device has queued may be waiting for a lost rank
                self._count()
        before, tried = self.members, list[list[int]]()
        while (meeting := self._meet(excluded)) is not None:
            old.abandon()
            try:
                self._serve_with(meeting, old)
            except (CommError, DistError):  # the next meeting shows who else is lost
                if tried.count(meeting.members) == _RETRIES:
                    raise
                tried.append(meeting.members)
                continue
            if unnamed := sorted(excluded.intersection(before) - named):
                _log.logger().warning("rank %d has also excluded %s", self.rank, name_ranks(unnamed))
            return sorted(excluded)
        old.abandon(error := _excluded(self.rank))
        raise error

    def survivors(self, ranks: Iterable[int]) -> Group:
        """A group of all but these ranks, in order. The buffer stays as it is."""
        if (meeting := self._meet(named := self._check_ranks(ranks))) is None:
            raise _excluded(self.rank)
        self._rescue.settle()
        if unnamed := sorted(named.difference(ranks)):
            raise CommError(f"{name_ranks(unnamed)} did not come; leave those out too", ranks=unnamed)
        return self._group_of(meeting)

    def close(self) -> None:
        self.engine.close()
        self._notices.close()

    def _left_out(self) -> set[int]:
        return set(range(self.size)).difference(self.members)

    def _check_ranks(self, ranks: Iterable[int]) -> set[int]:
        if not isinstance(ranks, Iterable):
            raise TypeError(f"ranks={ranks!r} must be a list of ranks, such as CommError.ranks")
        return {whole_number("an excluded rank", rank, 0, self.size - 1) for rank in ranks}

    def _meet(self, excluded: set[int]) -> Meeting | None:
        if not self._notices.cards[self.rank].port:
            raise RuntimeError(
                "the ranks could not reach each other's sockets at set-up, so the survivors cannot meet; "
                "open the hosts' ports to each other, and set GLOO_SOCKET_IFNAME to their interface"
            )
        return None if self.rank in excluded else self._rescue.meet(excluded, self.settings.timeout)

    def _group_of(self, meeting: Meeting) -> Group:
        return Group(StoreChannel(meeting.store, meeting.members.index(self.rank), len(meeting.members)))

    def _serve_with(self, meeting: Meeting, old: Engine) -> None:
        """In new windows, so that whatever a lost rank may yet write goes where nobody reads."""
        group, members, settings = self._group_of(meeting), meeting.members, self.settings
        firsts = (0, *itertools.accumulate(len(self.held[rank]) for rank in members))
        shapes = dataclasses.replace(
            settings.shapes, num_experts=firsts[-1], first_expert=firsts, num_ids=self._num_ids
        )
        topology = old.topology and part_of(old.topology, [self.members.index(rank) for rank in members])
        is_even = topology is None or len({*map(len, fabrics(topology))}) == 1
        settings = dataclasses.replace(
            settings,
            shapes=shapes,
            backend=old.backend.name,
            protocol="auto" if old.protocol == NO_PROTOCOL else old.protocol,
            topology=topology or (settings.topology and part_of(settings.topology, members)),
            route="auto" if settings.route == "fast" and not is_even else settings.route,
        )
        processes = group.processes
        processes.also_gone = lambda: [members.index(rank) for rank in self._rescue.lost_since(members)]
        # A loss in `set_placement` may have left the ranks with different tables. Each knows what it holds.
        rows = group.on_every_rank(lambda: self.held[self.rank], settings.timeout)
        engine = make_engine(group, settings)
        for rank, row in zip(members, rows, strict=True):
            self.held[rank] = row
        processes.also_gone, processes.outer_ranks = list, members
        self._rescue.settle()
        engine.remedy, engine.judge = old.remedy, _Judge(self._rescue, self.rank, members)
        engine.place(np.concatenate([self.held[rank] for rank in members]))
        self.group, self.engine, self.members, self._counted = group, engine, members, (0, 0)


def _listen(group: Group, timeout: float) -> Notices:
    is_one_host = len(set(group.on_every_rank(addresses.network, timeout))) == 1
    notices = Notices(group.rank, is_one_host)
    notices.cards = group.on_every_rank(lambda: notices.card, timeout)
    can_reach = all(card.port for card in notices.cards)
    if not (can_reach and (is_one_host or all(group.on_every_rank(notices.reach_every_host, timeout)))):
        notices.cards = [Card()] * group.size
    return notices


def _excluded(rank: int) -> CommError:
    text = f"rank {rank} has been excluded, and the others serve without it; close this buffer"
    return CommError(text, ranks=[rank], phase="exclude")


@dataclasses.dataclass
class _Judge:
    """Gives every survivor's error the same ranks. It does not keep the buffer alive."""

    rescue: Rescue
    rank: int
    members: list[int]

    def __call__(self, error: CommError) -> CommError:
        if self.rescue.is_excluded():
            return _excluded(self.rank)
        if not is_loss(error) or (ranks := self.rescue.verdict(self.members, error.ranks)) == error.ranks:
            return error
        error.args, error.ranks = (f"{error}. Together the ranks find {name_ranks(ranks)} lost",), ranks
        return error
