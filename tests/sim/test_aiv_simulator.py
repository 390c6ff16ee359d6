"""The vector core's simulator rejects each kind of bad kernel, delays writes, and computes as torch does."""

import functools
import os
import re
import signal
import subprocess
import tempfile

import numpy as np
import pytest
import torch
from harness import toolchain
from harness.probes import outcomes, rows, run
from harness.rounds import Setup, assert_same_bits, assert_same_numbers, dispatch, together

import ubep
from builder import libraries, make

ACCESSES = {
    "s_reads": "GetValue",
    "s_writes": "SetValue",
    "v_reads": "Abs",
    "v_writes": "Duplicate",
    "mte2_writes": "DataCopy",
    "mte3_reads": "DataCopy",
}


def race(first, second):
    (earlier, did), (later, does) = first.upper().split("_"), second.upper().split("_")
    remedy = f"PipeBarrier<PIPE_{later}>" if earlier == later else f"the event {earlier}_{later}"
    return (
        f"{ACCESSES[second]} @ {does.lower()} UB + 0, which {ACCESSES[first]} @ {did.lower()}; "
        f"order them with {remedy}"
    )


def conflict(first, second):
    return "writes" in first + second and not (first.startswith("s_") and second.startswith("s_"))


# An @ stands for a source line.
RULES = {
    **{f"{a}_then_{b}": race(a, b) for a in ACCESSES for b in ACCESSES if conflict(a, b)},
    "event_in_the_wrong_direction": race("v_writes", "mte3_reads"),
    "event_set_too_early": race("v_writes", "mte3_reads"),
    "event_awaited_too_late": race("v_writes", "mte3_reads"),
    "broken_chain_of_events": race("mte2_writes", "mte3_reads"),
    "broken_chain_back_to_v": race("v_writes", "v_reads"),
    "issue_follows_only_what_s_awaited": race("mte2_writes", "mte3_reads"),
    "barrier_of_another_pipe": race("s_writes", "v_reads"),
    "race_in_the_last_granule": "GetValue @ reads UB + 256, which Duplicate @ writes",
    "race_in_a_strided_copy": "GetValue @ reads UB + 64, which DataCopy @ writes",
    "flag_set_twice": "SetFlag<V_S> @ sets id 1, which is still set by SetFlag<V_S> @",
    "flag_never_set": "WaitFlag<V_S> @ is a deadlock: it waits for id 2, which nothing has set",
    "flag_id_too_high": "SetFlag<V_S> @ has id 6; use 0 to 5",
    "flag_left_set_by_a_timeout": "SetFlag<MTE3_V> @ leaves id 3 set at the end of the kernel",
    "no_init": "PipeBarrier<PIPE_ALL> @ comes before InitSocState",
    "no_last_barrier": "Duplicate @ is the kernel's last call; end it with PipeBarrier<PIPE_ALL>",
    "too_many_blocks": "a launch has 49 blocks; use 1 to 48",
    "tensor_past_ub": "LocalTensor @ ends at 188420, past the 184 KiB of UB",
    "tensor_misaligned": "LocalTensor @ starts at 16, which is not a multiple of 32",
    "view_misaligned": "Duplicate @ has an operand at UB + 16, which is not a multiple of 32",
    "vector_past_tensor": "Duplicate @ needs 996 bytes at UB + 32, past the end of its tensor at UB + 1024",
    "scalar_past_tensor": "GetValue @ touches UB + 1024, past the end of its tensor",
    "copy_past_tensor": "DataCopy @ needs 1056 bytes at UB + 0, past the end of its tensor",
    "copy_misaligned_in_ub": "DataCopyPad @ has an operand at UB + 4",
    "copy_misaligned_in_gm": "DataCopy @ has a global address that is not aligned for float",
    "copy_of_part_of_a_granule": "DataCopy @ copies 48 bytes; use a multiple of 32",
    "copy_of_part_of_an_element": "DataCopyPad @ has blockLen 6; use whole elements",
    "copy_with_a_reserved_field": "DataCopyPad @ has rsv 1; use 0",
    "copy_onto_itself": "DataCopy @ has a source and a destination that overlap",
    "too_many_bursts": "DataCopyPad @ has blockCount 4096; use at most 4095",
    "too_much_padding": "DataCopyPad @ pads with 36 bytes; use at most 32",
    "uninitialised_for_s": "GetValue @ reads UB + 8192, which is uninitialised",
    "uninitialised_for_v": "Abs @ reads UB + 8192, which is uninitialised",
    "uninitialised_byte_for_mte3": "DataCopyPad @ reads UB + 8195, which is uninitialised",
    "uninitialised_padding": "GetValue @ reads UB + 12, which is uninitialised",
    "uninitialised_filler": "GetValue @ reads UB + 16, which is uninitialised",
    "left_by_the_last_launch": "GetValue @ reads UB + 8192, which is uninitialised",
    "partial_overlap": "Add @ has a source at UB + 32 that overlaps its destination at UB + 0",
    "negative_count": "Adds @ has a negative count",
    "add_of_bf16": "Add @ does not take bfloat16_t; use float or int32_t",
    "abs_of_int32": "Abs @ does not take int32_t; use float",
    "duplicate_of_bytes": "Duplicate @ does not take uint8_t; use a type of 16 or 32 bits",
    "widening_in_place": "Cast @ has a source at UB + 0 that overlaps its destination",
    "narrowing_without_rounding": "Cast @ cannot go from float to bfloat16_t with CAST_NONE; use CAST_RINT",
    "widening_with_rounding": "Cast @ cannot go from bfloat16_t to float with CAST_RINT; use CAST_NONE",
    "order_of_int32": "CompareScalar @ compares int32_t, which has only CMPMODE::EQ",
    "compare_of_part_of_a_repeat": "CompareScalar @ compares 384 bytes; use a multiple of 256",
    "gather_past_its_table": "Gather @ has byte offset 1024 for element 0; use a multiple of 4 below 1024",
    "gather_misaligned": "Gather @ has byte offset 2 for element 0",
    "gather_in_place": "Gather @ has a source at UB + 0 that overlaps its destination",
    "gather_of_uninitialised": "Gather @ reads UB + 8192, which is uninitialised",
    "load_outside_memory": "DataCopy @ reads 32 bytes at constants + 16356, past its end at 16384",
    "store_past_the_end": "DataCopy @ writes 128 bytes at memory + 16288, past its end at 16384",
    "store_to_an_input": "DataCopy @ writes 32 bytes at constants + 0, which is read-only",
    "store_to_null": "DataCopy @ writes 32 bytes at address 0, outside the device's memory",
    "two_stores_to_one_place": "writes memory + 32, which DataCopy @ writes; order them with PipeBarrier",
    "store_into_a_strided_store": "DataCopy @ writes memory + 64, which DataCopy @ writes",
    "store_over_a_load": "writes memory + 0, which DataCopy @ reads; order them with the event MTE2_MTE3",
    "cores_wait_for_each_other": "deadlock: every worker polls, and none has a deadline\n"
    "core 0 polls memory + 0 (DataCopy @)\ncore 1 polls memory + 512 (DataCopy @)\ncore 2 has ended\n",
}
SITE = re.compile(r"(\w+)(\S*) at (tests/\S+):(\d+)")
ROUNDINGS = {
    "RINT": torch.round,
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "ROUND": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "TRUNC": torch.trunc,
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    sources = ["tests/native/aiv_rules.cpp", "tests/native/aiv_probe.cpp"]
    objects = make.compile_units(libraries.simulator("aiv"))
    target = tmp_path_factory.mktemp("aiv") / "probe"
    return functools.partial(run, toolchain.build(target, "-O0", "-Isim/aiv", *sources, *objects))


def without_lines(message):
    """Each line that a message names must have that call on it."""
    for call, _, file, line in SITE.findall(message):
        assert call in (toolchain.ROOT / file).read_text().splitlines()[int(line) - 1], message
    return SITE.sub(r"\1\2 @", message)


@pytest.mark.parametrize("rule", RULES)
def test_a_bad_kernel_is_rejected_and_its_twin_passes(probe, rule):
    assert RULES[rule] in without_lines(outcomes(probe)[rule, "bad"])
    assert outcomes(probe)[rule, "good"] == ""


def test_every_bad_kernel_has_its_expected_error(probe):
    assert {name for name, _ in outcomes(probe)} == set(RULES)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("Cast(ub<int8_t>(), ub(), RoundMode::CAST_RINT, 8)", "no Cast between these types"),
        ("PipeBarrier<PIPE_S>()", "the scalar pipe has no barrier"),
        ("ReduceMax(ub(), ub(), ub(), 8)", "ReduceMax"),
        ("DataCopy(gm(), gm(), 8)", "no matching function"),
    ],
)
def test_calls_outside_the_subset_do_not_compile(tmp_path, capfd, call, error):
    source = tmp_path / "kernel.cpp"
    source.write_text(f'#include "tests/native/aiv_kernels.h"\nvoid kernel() {{ {call}; }}\n')
    with pytest.raises(subprocess.CalledProcessError):
        toolchain.build(tmp_path / "kernel", "-Isim/aiv", "-fsyntax-only", source)
    assert error in capfd.readouterr().err


@pytest.mark.parametrize("tear", ["0", "1"])
@pytest.mark.parametrize("between", ["barrier", "drain", "chain"])
def test_a_flag_ordered_after_a_row_never_overtakes_it(probe, between, tear):
    assert rows(probe, "message", between, tear=tear) == ["nnnnnnnn"] * 200


@pytest.mark.parametrize("between", ["nothing", "reuse", "early-event"])
def test_any_other_flag_often_does_and_whole_blocks_land_in_any_order(probe, between):
    seen = rows(probe, "message", between)
    assert sum("o" in row for row in seen) > 100
    assert any("on" in row and "no" in row for row in seen)
    assert not any("t" in row for row in seen)


def test_tearing_breaks_blocks_up(probe):
    assert sum("t" in row for row in rows(probe, "message", "nothing", tear="1")) > 100


def test_a_core_reads_its_own_store_only_after_an_event(probe):
    assert rows(probe, "read-back", "event") == ["nnnnnnnn"] * 200
    assert rows(probe, "read-back", "nothing").count("oooooooo") > 100


def test_one_load_may_see_a_flag_and_miss_what_landed_before_it(probe):
    assert {row[-1] for row in rows(probe, "one-load")} == {"n", "o"}


@pytest.mark.parametrize("tear", [0, 1])
def test_another_process_sees_torn_blocks_only_under_tearing(probe, tear):
    seen = rows(probe, "processes", tear=tear)
    assert seen[-1] == "nnnnnnnn"
    assert any("t" in row for row in seen) == bool(tear)


def test_the_seed_decides_the_schedule(probe):
    first, again, other = (rows(probe, "message", "nothing", seed=seed) for seed in ("7", " 7\n", "900"))
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "value"),
    [*(("seed", bad) for bad in ("-1", "1.5", "x", str(2**64))), ("tear", "2"), ("tear", "yes")],
)
def test_a_bad_option_is_named(probe, name, value):
    with pytest.raises(RuntimeError, match=f"UBEP_SIM_{name.upper()} is '{value}'; use "):
        probe("rules", **{name: value})


def test_a_deadline_that_passes_leaves_a_report_of_the_waits(probe):
    report = without_lines(probe("deadline").decode())
    assert report == "core 0 polls memory + 0 (DataCopy @)\ncore 1 polls memory + 512 (DataCopy @)\n"


def through(probe, values, dtype, *arguments):
    result = probe(*arguments, data=values.contiguous().view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(bytearray(result), dtype=dtype)


def values_of(dtype):
    """Every value of a narrow type. Of float32, each tie of the narrow types with its neighbours."""
    if dtype.itemsize <= 2:
        return torch.arange(2**16).to(torch.int16).view(dtype)
    random = torch.Generator().manual_seed(0)
    if not dtype.is_floating_point:
        bits = torch.randint(256, (4096 * dtype.itemsize,), generator=random, dtype=torch.uint8).view(dtype)
        return bits >> torch.randint(8 * dtype.itemsize, (4096,), generator=random, dtype=dtype)
    halves = values_of(torch.float16).double()
    ties = torch.cat([values_of(torch.bfloat16).float().view(torch.int32) + 0x8000,
                      ((halves + halves.roll(1)) / 2).float().view(torch.int32),
                      torch.full((1024,), 65520.0).view(torch.int32)])  # fmt: skip
    return torch.cat([ties - 1, ties, ties + 1, halves.float().view(torch.int32)]).view(dtype)


def cast(probe, source, target, mode):
    values, dtype = values_of(getattr(torch, source)), getattr(torch, target)
    return values, through(
        probe, values, dtype, "cast", f"{source}-{target}", ["NONE", *ROUNDINGS].index(mode)
    )


@pytest.mark.parametrize(
    ("source", "target", "mode"),
    [
        ("bfloat16", "float32", "NONE"),
        ("float16", "float32", "NONE"),
        ("int8", "float16", "NONE"),
        ("int32", "float32", "NONE"),
        ("float32", "bfloat16", "RINT"),
        ("float32", "float16", "RINT"),
    ],
)
def test_casts_to_floats_round_to_even(probe, source, target, mode):
    values, got = cast(probe, source, target, mode)
    assert_same_numbers(got, values.to(got.dtype))


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(
    ("source", "target"), [("float32", "float32"), ("float32", "int32"), ("float16", "int8")]
)
def test_casts_to_whole_numbers_round_as_asked_and_saturate(probe, source, target, mode):
    values, got = cast(probe, source, target, mode)
    expected = ROUNDINGS[mode](values.double())
    if not got.is_floating_point():
        expected = expected.nan_to_num(0).clamp(torch.iinfo(got.dtype).min, torch.iinfo(got.dtype).max)
    assert_same_numbers(got, expected.to(got.dtype))


def test_int64_saturates(probe):
    values, got = cast(probe, "int64", "int32", "NONE")
    assert_same_bits(got, values.clamp(-(2**31), 2**31 - 1).int())


def operands(dtype):
    values = torch.randint(-9, 10, (1024,), generator=torch.Generator().manual_seed(0)).to(dtype)
    if dtype.is_floating_point:
        values[::7], values[::11] = torch.nan, torch.inf
        return values.where(values != 0, 0.1)
    return values.where(values != 0, 2**31 - 1)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_arithmetic(probe, dtype):
    values = operands(getattr(torch, dtype))
    a, b = values.chunk(2)
    expected = {
        "Add": a + b,
        "Mul": a * b,
        "Max": a.maximum(b),
        "Adds": a + 3,
        "Muls": a * 3,
        "Mins": a.clamp(max=3),
    }
    expected |= {"Abs": a.abs()} if dtype == "float32" else {"ShiftRight": a >> 3}
    for call, result in expected.items():
        assert_same_numbers(through(probe, values, values.dtype, dtype, call), result)


def test_gather_adds_its_base_to_byte_offsets(probe):
    table, picks = torch.arange(512) * 5, torch.arange(512) * 37 % 500
    got = through(probe, torch.cat([table, 4 * picks]).int(), torch.int32, "int32", "Gather")
    assert got.tolist() == table[picks + 2].tolist()


def test_compares_give_the_low_bit_first(probe):
    values = operands(torch.float32)
    for mode, test in enumerate([torch.lt, torch.gt, torch.eq, torch.le, torch.ge, torch.ne]):
        got = through(probe, values, torch.uint8, "compare", mode)
        assert got.tolist() == np.packbits(test(values, 3).numpy(), bitorder="little").tolist()


def test_a_timeout_prints_what_each_core_waited_for(group):
    setup = Setup(num_experts=2, timeout=0.3)
    with together(group, setup.buffer(group, "ascend-sim", "tff")) as ep, tempfile.TemporaryFile("w+") as log:
        if group.rank == 1:
            return
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with pytest.raises(ubep.CommError, match="it waited for rank 1"):
                dispatch(ep, group, setup.inputs([4, 4]))
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        _, *lines = log.read().splitlines()
    assert len(lines) == 3
    for core, line in enumerate(lines):
        assert re.match(rf"core {core} polls the window of rank 0 \+ \d+ \(DataCopyPad at ascend_c/", line)


def test_a_signal_ends_a_wait(group):
    setup = Setup(num_experts=2, timeout=1e9)
    with together(group, setup.buffer(group, "ascend-sim", "tff")) as ep:
        if group.rank == 1:
            return
        inputs = setup.inputs([4, 4])
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            dispatch(ep, group, inputs)
        signal.signal(signal.SIGALRM, handler)
        with pytest.raises(ubep.CommError, match="interrupted"):
            dispatch(ep, group, inputs)
