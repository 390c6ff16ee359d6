"""Seeded inputs for all ranks, and a round trip checked against the reference."""

import collections
import contextlib
import dataclasses
import os
from unittest import mock

import torch

import ubep
from ubep import reference
from ubep.backends import _choice
from ubep.backends._registry import BACKENDS as NATIVE
from ubep.backends._registry import COLLECTIVE

PROTOCOLS = ["tff", "dc", "sp", "bsp"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# A view, since some tests change the native ones.
BACKENDS = collections.ChainMap(NATIVE, {"collective": COLLECTIVE})


def ranks_per_fabric():
    """Set by pytest's --ranks-per-fabric, through the environment so that the ranks see it too."""
    return int(os.environ.get("UBEP_TEST_RANKS_PER_FABRIC", 0))


def is_fixed():
    """On that route all ranks pass the same `max_tokens`, and another fabric's fault shows a call later."""
    return os.environ.get("UBEP_TEST_ROUTE") == "fixed"


@contextlib.contextmanager
def on_fabrics(group, size):
    """Buffers made inside detect a fabric for each `size` ranks. Gives the route that tests them most."""
    if not size:
        yield "auto"
        return
    describe = _choice.describe
    with mock.patch.object(
        _choice, "describe", lambda *given: describe(*given)._replace(fabric=group.rank // size)
    ):
        yield os.environ.get("UBEP_TEST_ROUTE") or ("auto" if group.size % size else "fast")


def quants(backend):
    return [None, *BACKENDS[backend].profile.quants]


@dataclasses.dataclass
class Setup:
    """A buffer's settings. Three workers are the fewest that have a leader and two senders."""

    num_experts: int
    hidden: int = 8
    top_k: int = 2
    max_tokens: int = 4
    dtype: torch.dtype = torch.bfloat16
    workers: int | None = 3
    timeout: float = 60.0
    mapper: str = "auto"
    topology: ubep.Topology | None = None
    capacity: int | None = None
    roles: tuple | str = "auto"
    route: str | None = None
    placement: list | None = None

    def buffer(self, group, backend, protocol, **plan_fields):
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        make_plan = _choice.make_plan
        changed = lambda *arguments: dataclasses.replace(make_plan(*arguments), **plan_fields)  # noqa: E731
        size = 0 if self.topology else ranks_per_fabric()
        with mock.patch.object(_choice, "make_plan", changed), on_fabrics(group, size) as route:
            device = BACKENDS[backend].device_type
            settings["route"] = self.route or route
            return ubep.Buffer(group, backend=backend, protocol=protocol, device=device, **settings)

    @staticmethod
    def is_quick(backend):
        """Calls take microseconds, as they do neither in a simulator nor over Gloo."""
        return not (backend.endswith("sim") or backend == "collective" or ranks_per_fabric())

    def inputs(self, tokens, seed=0):
        """Random rows and distinct ids, for as many tokens on each rank as `tokens` lists."""
        random = torch.Generator().manual_seed(seed)
        return Inputs(
            self.num_experts,
            [torch.randn(count, self.hidden, generator=random).to(self.dtype) for count in tokens],
            [
                torch.rand(count, self.num_experts, generator=random).argsort()[:, : self.top_k]
                for count in tokens
            ],
            [torch.randn(count, self.top_k, generator=random) for count in tokens],
            [None] * len(tokens),
        )


@dataclasses.dataclass
class Inputs:
    """Every rank's arguments, so that each can work out what it should get."""

    num_experts: int
    xs: list
    ids: list
    weights: list
    masks: list


def topology_of(ep):
    """If it spans several fabrics."""
    return ep._engine.topology


def on_device(ep, *tensors):
    return [None if tensor is None else tensor.to(ep._device) for tensor in tensors]


def assert_same_bits(got, expected):
    got = got.cpu()
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    as_int = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    if not got.view(as_int).equal(expected.view(as_int)):  # far quicker, but does not say where
        torch.testing.assert_close(got.view(as_int), expected.view(as_int), rtol=0, atol=0)


def assert_same_numbers(got, expected):
    """Bit for bit, except that any NaN equals any other."""
    got = got.cpu()
    assert_same_bits(got.isnan(), expected.isnan())
    assert_same_bits(got.nan_to_num(0, torch.inf, -torch.inf), expected.nan_to_num(0, torch.inf, -torch.inf))


def expert_rows(rows, scales, experts, dtype):
    """Expert e multiplies by e + 1, so a row that took a wrong turn changes the sum."""
    values = rows.float()
    if scales is not None:
        if scales.dtype == torch.int32:
            scales = 2.0 ** (scales.view(torch.uint8) - 127.0)
        values = (
            values
            * (scales[:, None] if scales.dim() == 1 else scales.repeat_interleave(128, 1))[:, : rows.shape[1]]
        )
    return (values * (experts[:, None] + 1)).to(dtype)


def dispatch(ep, group, inputs, quant=None):
    rank = group.rank
    got = ep.dispatch(*on_device(ep, inputs.xs[rank], inputs.ids[rank], inputs.masks[rank]), quant=quant)
    ep.synchronize()
    check_dispatch(got, group, inputs, quant)
    return got


def check_dispatch(got, group, inputs, quant=None):
    expected = reference.dispatch(inputs.xs, inputs.ids, inputs.num_experts, group.rank, inputs.masks, quant)
    assert_same_bits(got.counts, expected.counts)
    assert_same_bits(got.x[: len(expected.x)], expected.x)
    if quant is None:
        assert got.scales is None
    else:
        assert len(got.scales) == len(got.x)
        assert_same_numbers(got.scales[: len(expected.x)], expected.scales)


def combine(ep, group, inputs, got, quant=None, identity=False):
    """Run the experts and combine. With `identity` they return the bits that they were given."""
    rank = group.rank
    x, ids, mask = inputs.xs[rank], inputs.ids[rank].long(), inputs.masks[rank]
    live = ids >= 0 if mask is None else (ids >= 0) & (mask if mask.dim() == 2 else mask[:, None])
    sent = x.repeat_interleave(ids.shape[1], 0)
    if identity:
        outputs, returned = got.x, sent
    else:
        counts = got.counts.cpu()
        experts = rank * len(counts) + torch.repeat_interleave(counts)
        scales = None if quant is None else got.scales[: len(experts)].cpu()
        outputs = torch.full(got.x.shape, torch.nan, dtype=x.dtype)
        outputs[: len(experts)] = expert_rows(got.x[: len(experts)].cpu(), scales, experts, x.dtype)
        arrived = (sent, None) if quant is None else reference.quantize(sent, quant)
        returned = expert_rows(*arrived, ids.flatten(), x.dtype)
    outputs, weights = on_device(ep, outputs, inputs.weights[rank])
    out = ep.combine(outputs, got.handle, weights)
    ep.synchronize()
    assert_same_numbers(
        out, reference.combine(returned.view(*ids.shape, x.shape[1]), live, inputs.weights[rank])
    )
    return out


def round_trip(ep, group, inputs, quant=None, identity=False):
    return combine(ep, group, inputs, dispatch(ep, group, inputs, quant), quant, identity)


@contextlib.contextmanager
def together(group, buffer):
    """No rank closes its buffer before all have finished with theirs, so none is blamed for leaving."""
    with buffer:
        yield buffer
        group.all_gather(None)
