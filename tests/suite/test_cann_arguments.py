"""What ubep.cann's ops refuse. A refusal names the argument, launches nothing, and harms no later call."""

import inspect
from unittest import mock

import pytest
import torch
from cann_cases import SPECIAL, call, make_case, moved, op_names, serving

from ubep import cann
from ubep.backends.native._engine import NativeEngine

EVERYTHING = {"mask": "slots", "quant_mode": 2, "smooth": True, "waits": True, "addend": 2, **SPECIAL}
KINDS = [EVERYTHING, EVERYTHING | {"norm": True}, {"v1": True, "mask": "tokens"}]
RESERVED = ["activation_scale", "weight_scale", "group_list"]
BAD_VALUES = {
    "tp_world_size": [2, -1, 1.0],
    "tp_rank_id": [1],
    "expert_shard_type": [1],
    "shared_expert_num": [2, -1],
    "shared_expert_rank_num": [2, -1],
    "moe_expert_num": [0, 7, 4096, "8"],
    "quant_mode": [1, 3, 4, 5],
    "comm_quant_mode": [1, 4],
    "global_bs": [-2, 10, 13, 2**40],
    "expert_token_nums_type": [2],
    "comm_alg": ["ring"],
    "zero_expert_num": [-1, 2**31],
    "copy_expert_num": [-1, 2**31],
    "const_expert_num": [-1, 2**31],
    "y_dtype": [24, torch.float8_e4m3fn, torch.bfloat16],
    "x_dtype": [290],
    "scales_dtype": [293],
    "out_dtype": [1],
    "group_list_type": [1],
    "norm_eps": [-1.0, float("nan")],
    "ep_world_size": [3],
    "ep_rank_id": [2],
    "ori_x": [None],
    "const_expert_v": [None],
    **{name: [torch.zeros(8)] for name in RESERVED},
}


def spoiled(name, tensor):
    yield tensor.to(torch.int16)
    yield tensor.tolist()
    yield tensor[:-1]
    if name not in ("x", "expand_x"):  # these two say which device is meant
        yield tensor.to("meta")
    if name != "ep_send_counts":
        yield tensor[None, None]
    if name == "performance_info":
        yield tensor.repeat(2)[::2]


def bad_arguments(op, given):
    for name in inspect.signature(getattr(cann, f"npu_moe_distribute_{op}")).parameters:
        values = list(BAD_VALUES.get(name, ()))
        if (name == "quant_mode" and "scales" in given) or (name == "const_expert_num" and "combine" in op):
            values.append(0)  # which leaves tensors without a use
        if torch.is_tensor(given.get(name)):
            values += spoiled(name, given[name])
        if (op, name) == ("combine", "shared_expert_x"):
            values.append(given["x"])
        yield from ((name, value) for value in values)


def check_refusals(op, given):
    with mock.patch.object(NativeEngine, "run", side_effect=AssertionError("a bad argument was launched")):
        for name, value in bad_arguments(op, given):
            # Too few ids look like too many of something else.
            words = "expert_ids|shape|assist" if name == "expert_ids" else name
            with pytest.raises((TypeError, ValueError, NotImplementedError), match=words):
                call(cann, op, given | {name: value})


def test_every_bad_argument_is_refused_by_name(group, backend):
    with serving(group, backend) as (names, device):
        for options in KINDS:
            given = moved(make_case(2, 8, options)[group.rank], device) | names
            dispatch, combine = op_names(given)
            check_refusals(dispatch, given)
            rows, _, assist, _, sources, *_ = call(cann, dispatch, given)
            given |= {"assist_info_for_combine": assist, "expand_idx": assist, "ep_send_counts": sources}
            given["expand_x"] = given["x"].new_zeros(rows.shape)
            check_refusals(combine, given)
            call(cann, combine, given)


def test_a_rank_may_have_no_tokens_only_with_global_bs(group, backend):
    with serving(group, backend) as (names, device):
        for options in ({}, {"v1": True}, {"norm": True, **EVERYTHING, "shared_expert_rank_num": 1}):
            given = moved(make_case(2, 8, options)[group.rank], device) | names
            for name, value in given.items():
                if torch.is_tensor(value) and len(value) == 6 and group.rank == 1:
                    given[name] = value[:0]
            dispatch, combine = op_names(given)
            if group.rank == 1:
                with pytest.raises(ValueError, match="global_bs=0"):
                    call(cann, dispatch, given)
            given["global_bs"] = 12
            rows, _, assist, _, sources, *_ = call(cann, dispatch, given)
            given |= {"assist_info_for_combine": assist, "expand_idx": assist, "ep_send_counts": sources}
            out = call(cann, combine, given | {"expand_x": given["x"].new_zeros(rows.shape)})
            assert len(out[0] if options.get("norm") else out) == 6 * (1 - group.rank)
