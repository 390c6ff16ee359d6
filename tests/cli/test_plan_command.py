"""`ubep plan`: its cost model, its options and what it prints."""

import json
from pathlib import Path

import numpy as np
import pytest

from ubep._cli import main
from ubep._cli.plan import tokens, traffic

# A row takes 10 us between servers and 1 us inside, after latencies of 2 and 0.5.
LINKS = "--row-bytes 1000 --network-gbps 0.8 --fabric-gbps 8 --network-latency-us 2 --fabric-latency-us 0.5"


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0):
        try:
            code = main(["plan", *arguments.split()])
        except SystemExit as stop:
            code = stop.code
        assert code == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else json.loads(out) if "--json" in arguments else " ".join(out.split())

    return run


def save_flows(ranks, flows):
    matrix = np.zeros((ranks, ranks), np.int32)
    for pair, rows in flows.items():
        matrix[pair] = rows
    np.save("m.npy", matrix)


def test_one_stage_worked_by_hand(plan):
    save_flows(4, {(0, 2): 8, (1, 2): 4, (0, 1): 5, (3, 3): 99})
    assert plan(f"m.npy --ranks-per-server 2 {LINKS} --json")["modelled_us"] == {
        "lower_bound": 60,
        # Two rows change lanes, six cross on each, which hides the local five, and rank 3 hands its six on.
        "fast": 2.5 + 62 + 6.5,
        "spread_out": 42 + 82,
        "direct": 122,
    }
    text = plan(f"m.npy --ranks-per-server 2 {LINKS}")
    assert "1 6 2 12 62.0 6.5 1 stage, 6 rows long in all" in text
    assert "Lower bound 60.0 1.000x FAST 71.0 1.183x SpreadOut 124.0 2.067x Direct, ideal 122.0" in text


def test_a_pipeline_that_waits_for_the_fabric_worked_by_hand(plan):
    save_flows(6, {(0, 2): 40, (0, 4): 2, (0, 1): 300})
    results = plan(f"m.npy --ranks-per-server 2 {LINKS} --json")
    assert [(s["network_us"], s["redistribution_us"]) for s in results["stages"]] == [(202, 20.5), (12, 1.5)]
    assert results["modelled_us"] == {
        "lower_bound": 210,
        # Two tiles are balanced. Local traffic outlasts stage 1, whose redistribution outlasts stage 2.
        "fast": (20.5 + 1.5) + 300.5 + 20.5 + 1.5,
        "spread_out": 300.5 + 402 + 22,
        "direct": 422,
    }


def test_planning_is_added_to_fast_alone(plan):
    without, added = plan("--json"), plan("--json --with-planning")
    assert without["planning_us"] is None
    assert added["planning_us"] > 0
    fast = without["modelled_us"]["fast"] + added["planning_us"]
    assert added["modelled_us"] == without["modelled_us"] | {"fast": fast}


def test_zipf_traffic_follows_its_law_and_its_seed():
    matrix = traffic.generate(300, 9999, 0.8, seed=1)
    sizes = np.arange(1, 10_000)
    assert not matrix.diagonal().any()
    assert matrix.sum() / (300 * 299) == pytest.approx(np.average(sizes, weights=sizes**-0.8), rel=0.02)
    assert (matrix == traffic.generate(300, 9999, 0.8, seed=1)).all()
    assert (matrix != traffic.generate(300, 9999, 0.8, seed=2)).any()


def test_a_long_list_of_stages_ends_in_their_sum(plan):
    stages = plan("--servers 12 --json")["stages"]
    assert f"24-{len(stages)} {sum(stage['length'] for stage in stages[23:]):,} " in plan("--servers 12")


@pytest.mark.parametrize(
    ("arguments", "printed", "drawn"),
    [
        ("--traffic zipf", "Zipf 0.8 traffic", "redistribution"),
        ("--servers 1 --ranks-per-server 1", "there are no stages", "0 stages"),
    ],
)
def test_the_plot(plan, tmp_path, arguments, printed, drawn):
    assert printed in plan(f"{arguments} --plot plan.svg")
    picture = (tmp_path / "plan.svg").read_text()
    assert all(text in picture for text in ("SpreadOut", "lower bound", drawn))


def test_the_three_crossings_worked_by_hand(plan):
    # Rank 0 has both tokens. Experts 4 and 5 are on rank 2, and 6 is on rank 3.
    np.save("ids.npy", [[4, 5, 6], [0, 4, -1], *[[-1] * 3] * 6])
    command = f"--routing ids.npy --experts 8 --servers 2 --ranks-per-server 2 --tokens 2 {LINKS}"
    ways = plan(f"{command} --json")["crossings"]
    assert [way["network_bytes"] for way in ways.values()] == [4000, 3000, 2000]
    # Ranks 2 and 3 take a token in each, and each hands it to the other.
    assert ways["per_fabric"]["fan_out_us"] == 1.5
    assert ways["per_fabric"]["modelled_us"] == {
        "lower_bound": 10,
        "fast": 1.5 + 12 + 1.5,
        "direct": 22 + 1.5,
    }
    assert "Busiest server, network kB 4.0 3.0 2.0 Lower bound, modelled us 20.0 15.0 10.0" in plan(command)


@pytest.mark.parametrize(("servers", "lanes", "experts"), [(3, 2, 20), (4, 4, 11), (1, 4, 12), (5, 1, 12)])
def test_bytes_match_a_count_token_by_token(plan, servers, lanes, experts):
    ranks = servers * lanes
    ids = np.random.default_rng(0).integers(-1, experts, (2, ranks * 7, 4))
    np.savez("ids.npz", expert_ids=ids)
    sizes = f"--servers {servers} --ranks-per-server {lanes} --experts {experts} --tokens 7 --hidden 5"
    ways = plan(f"--routing ids.npz --layer 1 {sizes} --json")["crossings"]
    sent = {name: np.zeros((servers, servers), int) for name in ways}
    home = [rank for rank, held in enumerate(np.array_split(range(experts), ranks)) for _ in held]
    home = home if experts >= ranks else [expert * ranks // experts for expert in range(experts)]
    for token, chosen in enumerate(ids[1]):
        homes = [home[expert] for expert in chosen if expert >= 0]
        for name, reached in (
            ("per_slot", [rank // lanes for rank in homes]),
            ("per_rank", [rank // lanes for rank in set(homes)]),
            ("per_fabric", {rank // lanes for rank in homes}),
        ):
            for server in reached:
                sent[name][token // 7 // lanes, server] += 10 * (server != token // 7 // lanes)
    for name, way in ways.items():
        assert way["network_bytes"] == sent[name].sum()
        assert way["busiest_server_bytes"] == max(*sent[name].sum(0), *sent[name].sum(1))


def test_a_preset_on_40_servers(plan):
    text = plan("--preset qwen3-235b --servers 40 --tokens 16 --plot plan.svg")
    assert "40 servers of 8 ranks Modelled for rows of 8,192 bytes" in text
    assert "top-8 of 128 experts, 1 on a rank, with 192 idle ranks" in text
    assert "Once per fabric" in Path("plan.svg").read_text()


def test_drawn_routing_is_uniform_and_repeats_no_expert():
    ids = np.sort(tokens._drawn(12, (10, 3000, 8), seed=0))
    assert np.diff(ids).all()
    assert np.bincount(ids.ravel()) == pytest.approx([20_000] * 12, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.csv", "none.csv: No such file"),
        ("m.npy", "give --ranks-per-server as one of 1, 2, 4"),
        ("m.npy --ranks-per-server 3", "4 ranks, which 3 does not divide"),
        ("m.npy --servers 2", "--servers is for generated traffic"),
        ("--exponent 1", "add --traffic zipf"),
        ("--servers 200", "at most 1024 ranks"),
        ("--network-gbps nan", "'nan' will not do"),
        ("m.npy --preset kimi-k2", "for expert ids write --routing m.npy"),
        ("--preset kimi-k2 --traffic zipf", "--preset is for routing and --traffic for generated"),
        ("--preset kimi-k2 --layer 1", "add --routing FILE"),
        ("--preset kimi-k2 --routing recorded", "most of kimi-k2's 384 idle"),
        ("--preset kimi-k2 --servers 128 --tokens 9999", "use at most 2048"),
        ("--preset gpt-oss --routing recorded", "--preset gpt-oss set this"),
        ("--routing none.csv", "none.csv: No such file"),
        ("--routing recorded --layer 4", "give 0 to 3"),
        ("--routing recorded --experts 16", "fewer than the file's 32"),
        ("--routing recorded --seed 1", "--seed is for uniform routing"),
        ("--plot plan.doc", "must end in one of"),
    ],
)
def test_bad_options_are_refused(plan, arguments, message):
    save_flows(4, {})
    assert message in plan(arguments, status=2)
