"""ubep's ops against CANN's own. Only `run_suite.py ascend` with the real torch_npu collects this."""

import socket
import sys

import pytest
import torch
import torch.distributed as dist
from cann_cases import CASES, SHARED_CASES, assert_same_results, make_case, round_trip, serving
from cann_contract import Contract

from ubep import cann

__test__ = "ascend" in sys.argv[1:] and hasattr(sys.modules.get("torch_npu"), "npu_moe_distribute_combine_v2")

# The sizes of group that CANN documents for v1 on A3.
V1_RANKS = (8, 16, 32, 64, 128, 144, 256, 288)


def hccl_name(group):
    """Start torch.distributed on the group's ranks."""
    store = None
    if group.rank == 0:
        store = dist.TCPStore(socket.gethostname(), 0, group.size, is_master=True, wait_for_workers=False)
    host, port = group.all_gather(store and (store.host, store.port))[0]
    store = store or dist.TCPStore(host, port, group.size)
    dist.init_process_group("hccl", store=store, rank=group.rank, world_size=group.size)
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(group.rank)


@pytest.mark.ranks("all")
def test_every_option_gives_what_cann_gives(group, backend):
    import torch_npu

    shared = {f"shared ranks, {name}": case for name, case in SHARED_CASES.items() if group.size > 2}
    # Releases of CANN differ on the alphas' shape, and the current one documents the other.
    cases = {name: case for name, case in (CASES | shared).items() if not case.get("flat_alphas")}
    communicator, differences = hccl_name(group), []
    with serving(group, backend) as (names, device):
        for seed, (case, options) in enumerate(cases.items()):
            if options.get("v1") and group.size not in V1_RANKS:
                continue
            contract = Contract(make_case(group.size, 7168, options, seed))
            ours = round_trip(cann, contract, names, device)
            theirs = round_trip(torch_npu, contract, names | {"group_ep": communicator}, device)
            try:
                assert_same_results(ours, theirs, case)
            except AssertionError as error:  # the other cases are worth knowing too
                differences.append(str(error))
    dist.destroy_process_group()
    assert not differences, "\n".join(differences)
