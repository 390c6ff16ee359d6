"""What is particular to processes that share a host's memory."""

import gc
import os
import signal
import threading
from pathlib import Path

import pytest
from launch import launch
from rounds import Setup, dispatch, round_trip, together

import ubep

SETUP = Setup(num_experts=4)


@pytest.mark.ranks(2)
def test_a_rank_that_left_is_named_long_before_the_timeout(group):
    with SETUP.buffer(group, "cpu", "tff") as ep:
        if group.rank == 0:
            with pytest.raises(ubep.CommError, match="rank 1 has exited or closed its buffer"):
                dispatch(ep, group, SETUP.inputs([4, 4]))


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_and_fails_the_buffer_everywhere(group):
    inputs = SETUP.inputs([4, 4])
    with together(group, SETUP.buffer(group, "cpu", "tff")) as ep:
        if group.rank == 0:
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                dispatch(ep, group, inputs)
            signal.signal(signal.SIGINT, previous)
        group.all_gather(None)
        with pytest.raises(ubep.CommError, match=r"rank 0 failed in dispatch 1.*interrupted"):
            dispatch(ep, group, inputs)


@pytest.mark.ranks(2)
def test_a_signal_handler_may_close_the_buffer_during_a_wait(group):
    def leave(*_):
        ep.close()
        raise SystemExit

    with together(group, SETUP.buffer(group, "cpu", "tff")) as ep:
        if group.rank == 0:
            previous = signal.signal(signal.SIGUSR1, leave)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            with pytest.raises(SystemExit):
                dispatch(ep, group, SETUP.inputs([4, 4]))
            signal.signal(signal.SIGUSR1, previous)


@pytest.mark.ranks(2)
def test_closed_and_dropped_buffers_free_their_windows(group):
    def windows():
        return Path("/proc/self/maps").read_text().count("ubep-window")

    gc.collect()
    before = windows()
    for close in (True, False):
        ep = SETUP.buffer(group, "cpu", "sp")
        round_trip(ep, group, SETUP.inputs([4, 4]))
        assert windows() == before + 2
        if close:
            ep.close()
        else:
            del ep
        assert windows() == before


def test_a_rank_that_exits_under_mpirun_without_closing_is_named():
    program = """
import torch, ubep
group = ubep.init()
ep = ubep.Buffer(group, num_experts=2, hidden=8, top_k=1, max_tokens=1, timeout=60)
if group.rank == 0:
    ep.dispatch(torch.zeros(0, 8, dtype=torch.bfloat16), torch.zeros(0, 1, dtype=torch.int64))
"""
    done = launch("mpirun", 2, "-c", program)
    assert done.returncode != 0
    assert "rank 1 has exited or closed its buffer" in done.stderr
