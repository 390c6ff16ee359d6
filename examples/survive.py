"""Serve on after a rank is killed. It starts its own ranks, since mpirun and torchrun would end them all.

python examples/survive.py [--ranks 4] [--victim 0] [--servers 1] [--backend auto]
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time

import torch

import ubep

EXPERTS, HIDDEN, TOP_K, TOKENS = 8, 2048, 2, 32


def serve(options: argparse.Namespace) -> None:
    group = ubep.init()
    # Each expert is on two ranks, so the loss of one changes no result.
    table = (torch.arange(2 * EXPERTS) % EXPERTS).view(group.size, -1)
    topology = ubep.Topology.cluster(options.servers, group.size // options.servers)
    x, ids = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices
    with ubep.Buffer(
        group, EXPERTS, HIDDEN, TOP_K, TOKENS, backend=options.backend, placement=table, topology=topology
    ) as ep:

        def step() -> torch.Tensor:
            got = ep.dispatch(x, ids)
            return ep.combine(got.x, got.handle)

        before, killed_at = step(), group.all_gather(time.time())[options.victim]
        if group.rank == options.victim:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            step()
        except ubep.CommError as error:
            ep.exclude(error.ranks)
        assert step().equal(before)
        print(f"rank {group.rank} serves again after {time.time() - killed_at:.1f} s\n", end="", flush=True)


def launch(options: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environment = os.environ | meeting | {"WORLD_SIZE": str(options.ranks)}
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv], env=environment | {"RANK": str(rank)})
        for rank in range(options.ranks)
    ]
    sys.exit(any([each.wait() and rank != options.victim for rank, each in enumerate(ranks)]))  # noqa: C419


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8))
parser.add_argument("--victim", type=int, default=0)
parser.add_argument("--servers", type=int, default=1)
parser.add_argument("--backend", default="auto")
is_rank = any(name in os.environ for name in ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"))
(serve if is_rank else launch)(parser.parse_args())
