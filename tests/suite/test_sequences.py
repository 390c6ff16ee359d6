"""Any sequence of calls, mistakes, faults and new buffers gives the right results or the right error."""

import time

import pytest
import torch
from harness.rounds import PROTOCOLS, Setup, check_dispatch, combine, dispatch, is_fixed, on_device, quants
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from test_properties import SEEDED, random_inputs

import ubep

RANKS = 3
SETUP = Setup(num_experts=6, hidden=300, top_k=3, max_tokens=6, workers=2, capacity=54)
SLEEPER = st.integers(-RANKS, RANKS - 1)


class Rank:
    """One rank's side of the machine. Each method is a step."""

    current = None

    def __init__(self, group, backend):
        self.group, self.backend, self.ep, self.calls = group, backend, None, []

    def open(self, protocol):
        self.close()
        self.ep = SETUP.buffer(self.group, self.backend, protocol)

    def close(self):
        if self.ep is not None:
            self.group.all_gather(None)
            self.ep.close()
        for got, inputs, quant in self.calls:
            check_dispatch(got, self.group, inputs, quant)
        self.ep, self.calls = None, []

    def dispatch(self, tokens, quant, seed, sleeper):
        inputs = random_inputs(SETUP, tokens, seed)
        time.sleep(0.003 * (sleeper == self.group.rank))
        self.calls.append((dispatch(self.ep, self.group, inputs, quant), inputs, quant))

    def combine(self, index, sleeper):
        got, inputs, quant = self.calls[index % len(self.calls)]
        time.sleep(0.003 * (sleeper == self.group.rank))
        combine(self.ep, self.group, inputs, got, quant)

    def pass_too_many_tokens(self, rank):
        inputs = SETUP.inputs([7])
        if rank == self.group.rank:
            with pytest.raises(ValueError, match="7 tokens but max_tokens=6"):
                self.ep.dispatch(*on_device(self.ep, inputs.xs[0], inputs.ids[0]))

    def pass_a_bad_id(self, rank, named):
        x, ids = torch.zeros(1, 300, dtype=SETUP.dtype), torch.full((1, 3), 6 * (rank == self.group.rank))
        with pytest.raises(ubep.CommError, match=f"rank {named} failed .* expert id 6"):  # noqa: PT012
            for _ in range(1 + is_fixed()):
                self.ep.dispatch(*on_device(self.ep, x, ids))
                self.ep.synchronize()


def take_step(group, backend, name, arguments):
    if name == "start":
        Rank.current = Rank(group, backend)
    else:
        getattr(Rank.current, name)(*arguments)


def test_any_sequence_of_calls(ranks, backend):
    size = min(RANKS, ranks.size)

    def step(name, *arguments):
        ranks.run(size, take_step, backend=backend, name=name, arguments=arguments)

    class Machine(RuleBasedStateMachine):
        @initialize(protocol=st.sampled_from(PROTOCOLS))
        def start(self, protocol):
            step("start")
            self.open(protocol)

        def open(self, protocol):
            step("open", protocol)
            self.dispatches, self.finder = 0, None

        @precondition(lambda self: self.finder is not None)
        @rule(protocol=st.sampled_from(PROTOCOLS))
        def make_a_new_buffer(self, protocol):
            self.open(protocol)

        @precondition(lambda self: self.finder is None)
        @rule(
            tokens=st.lists(st.integers(0, 6), min_size=size, max_size=size),
            quant=st.sampled_from(quants(backend)),
            seed=st.integers(0, 2**32),
            sleeper=SLEEPER,
        )
        def dispatch(self, tokens, quant, seed, sleeper):
            step("dispatch", tokens, quant, seed, sleeper)
            self.dispatches += 1

        @precondition(lambda self: self.finder is None and self.dispatches > 0)
        @rule(index=st.integers(0, 99), sleeper=SLEEPER)
        def combine(self, index, sleeper):
            step("combine", index, sleeper)

        @rule(rank=st.integers(0, size - 1))
        def pass_too_many_tokens(self, rank):
            step("pass_too_many_tokens", rank)

        @precondition(lambda self: self.dispatches > 2)
        @rule(rank=st.integers(0, size - 1))
        def pass_a_bad_id(self, rank):
            self.finder = rank if self.finder is None else self.finder
            step("pass_a_bad_id", rank, self.finder)

        def teardown(self):
            step("close")

    run_state_machine_as_test(Machine, settings=settings(SEEDED, max_examples=8, stateful_step_count=25))
