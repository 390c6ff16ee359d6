"""A fault as users see it."""

from typing import Any, NamedTuple

from ubep._bootstrap.processes import Processes, name_ranks
from ubep._errors import CommError, as_loss
from ubep._log import logger
from ubep.backends._abi import constants
from ubep.backends._signatures import in_words
from ubep.scheduler._plan import Plan

_OPERATIONS = {constants.UBEP_DISPATCH: "dispatch", constants.UBEP_COMBINE: "combine"}
_PHASES = {
    constants.UBEP_ROUTING: "routing",
    constants.UBEP_HEADERS: "headers",
    constants.UBEP_SUMS: "sums",
    constants.UBEP_BARRIER: "barrier",
    constants.UBEP_ROWS: "rows",
}

_LOSSES = (constants.UBEP_TIMEOUT, constants.UBEP_PEER_GONE)
# Only the host finds this one. got, expected: the peer's and the finder's bound.
UNEVEN_BOUNDS = -1


class Fault(NamedTuple):
    """As ubep_fault."""

    kind: int
    phase: int
    operation: int
    finder: int
    peer: int
    call: int
    got: int = 0
    expected: int = 0
    silent: tuple[int, ...] = ()

    @classmethod
    def read(cls, record: Any, ranks: int) -> "Fault":
        silent = tuple(rank for rank in range(ranks) if record.silent[rank // 32] >> rank % 32 & 1)
        return cls._make([*(getattr(record, name) for name in cls._fields[:-1]), silent])


def _cause(fault: Fault, plan: Plan) -> str:
    """Of a fault that the finder, or what it met in a header, is to blame for."""
    shapes = plan.shapes
    match fault.kind:
        case constants.UBEP_BAD_EXPERT:
            token, slot = divmod(fault.expected, shapes.top_k)
            return (
                f"token {token} has expert id {fault.got} in slot {slot}; "
                f"use 0 to {plan.num_ids - 1}, or -1 to skip a slot"
            )
        case constants.UBEP_OVER_CAPACITY if fault.operation == constants.UBEP_COMBINE:
            return f"its dispatch received {fault.got} rows but x has {fault.expected}; pass all of them"
        case constants.UBEP_OVER_CAPACITY:
            return f"{fault.got} rows were sent to it but its output holds {fault.expected}; raise capacity="
        case constants.UBEP_OVER_TOKENS:
            return (
                f"rank {fault.peer} has {fault.got} tokens, over this call's max_tokens={fault.expected}; "
                "pass a bound that holds on every rank"
            )
        case constants.UBEP_EXPERT_FULL:
            return (
                f"{fault.got} rows were sent to one of its experts but the padded layout holds "
                f"{fault.expected}; repeat no id within a token, or use layout='packed' with capacity="
            )
        case constants.UBEP_MISMATCH:
            return (
                f"its call {fault.call} is {in_words(fault.expected)}, but rank {fault.peer}'s is "
                f"{in_words(fault.got)}; all ranks must make the same calls in the same order"
            )
        case constants.UBEP_CORRUPT:
            return "the handle's routing has been overwritten"
        case constants.UBEP_TIMEOUT:
            return "one of its own workers did not run; use fewer workers"
    if fault.kind == UNEVEN_BOUNDS:
        return (
            f"its max_tokens is {fault.expected}, but rank {fault.peer}'s is {fault.got}; "
            "with route='fixed', pass the same on every rank"
        )
    return "it was interrupted"


def _awaited(fault: Fault, processes: Processes) -> list[int]:
    """A rank that it waits for may itself be waiting for a stopped one, in any library."""
    return processes.stopped() or list(fault.silent) or [fault.peer]


def blame(fault: Fault, plan: Plan, processes: Processes) -> tuple[list[int], str, str]:
    """The ranks at fault, what they did if the finder is not among them, and the cause."""
    peer, outer = fault.peer, fault._replace(peer=processes.outer(fault.peer))
    differs = in_words(fault.got) != in_words(fault.expected)
    match fault.kind:
        case constants.UBEP_TIMEOUT if peer != fault.finder or processes.stopped():
            ranks = _awaited(fault, processes)
            advice = "that process is stopped" if processes.stopped() else "for slow ranks, raise timeout="
            cause = f"it waited for {name_ranks([*map(processes.outer, ranks)])} until the timeout; {advice}"
            return ranks, f"stayed silent for {fault.got / 1e9:.1f} s", cause
        case constants.UBEP_PEER_GONE:
            return [peer], "is gone", f"rank {outer.peer} has exited or closed its buffer"
        case constants.UBEP_OVER_TOKENS:
            return [peer], "", _cause(outer, plan)
        case constants.UBEP_MISMATCH if differs:
            return [fault.finder, peer], "", _cause(outer, plan)
        case constants.UBEP_CORRUPT | constants.UBEP_MISMATCH if fault.phase != constants.UBEP_ROUTING:
            return [peer], "sent impossible data", f"what rank {outer.peer} sent is corrupt"
    return [fault.finder, *[peer] * (fault.kind == UNEVEN_BOUNDS)], "", _cause(outer, plan)


def failure(fault: Fault, cause: str, ranks: list[int], processes: Processes, lead: str = "") -> CommError:
    """With the ranks as users number them."""
    call, phase = f"{_OPERATIONS.get(fault.operation)} {fault.call}", _PHASES.get(fault.phase)
    text = f"{lead}rank {processes.outer(fault.finder)} failed in {call}, phase {phase}: {cause}"
    return CommError(text, ranks=map(processes.outer, ranks), call=fault.call, phase=phase)


def explain(fault: Fault, plan: Plan, processes: Processes) -> CommError:
    ranks, deed, cause = blame(fault, plan, processes)
    error = failure(fault, cause, ranks, processes, f"{processes.name(ranks)} {deed}, so " * bool(deed))
    return as_loss(error) if deed and fault.kind in _LOSSES else error


def warn_of_wait(wait: Fault, processes: Processes) -> None:
    """`wait` is the timeout that it would be by now."""
    logger().warning(
        "%s has waited %.0f s in %s %d, phase %s, for %s",
        processes.name([wait.finder]), wait.got / 1e9, _OPERATIONS.get(wait.operation), wait.call,
        _PHASES.get(wait.phase), processes.name(_awaited(wait, processes)),
    )  # fmt: skip
