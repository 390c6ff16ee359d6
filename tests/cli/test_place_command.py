"""`ubep place`: what it counts, prints and saves."""

import json
from pathlib import Path

import numpy as np
import pytest

from ubep._cli import main

# Contiguous placement parts every pair.
PAIRS = [[0, 4], [0, 4], [1, 5], [2, 6], [3, 7], [1, 5], [2, 6], [3, 7]]


@pytest.fixture
def place(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", PAIRS)

    def run(arguments, status=0):
        assert main(["place", *arguments.split()]) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else json.loads(out) if "--json" in arguments else " ".join(out.split())

    return run


def test_pairs_worked_by_hand(place):
    results = place("ids.npy --ranks 4 --ranks-per-server 2 --json --save table.npy")
    assert results["mean"] == {
        "before": {"load": 1, "ranks_per_token": 2, "crossings_per_token": 1},
        "after": {"load": 1, "ranks_per_token": 1, "crossings_per_token": 0.5},
    }
    assert np.load("table.npy").tolist() == results["layers"][0]["table"]
    text = place("ids.npy --ranks 4 --ranks-per-server 2 --plot place.svg")
    assert "0 1.000 -> 1.000 2.000 -> 1.000 1.000 -> 0.500" in text
    assert "Crossings per token" in Path("place.svg").read_text()


def test_held_out_tokens_are_not_planned_for(place):
    np.save("ids.npy", [[0, 2], [0, 1], [-1, -1], [1, 3], [2, 3]])
    mean = place("ids.npy --ranks 2 --hold-out --json")["mean"]
    assert (mean["before"]["ranks_per_token"], mean["after"]["ranks_per_token"]) == (1, 2)


def test_each_layer_gets_a_table(place):
    results = place("recorded --slots 5 --load-only --json --save tables.json")
    assert results["mean"]["before"]["load"] == pytest.approx(1.58, abs=0.005)
    assert results["mean"]["after"]["load"] <= 1.01
    assert np.shape(json.loads(Path("tables.json").read_text())) == (4, 8, 5)
    assert place("recorded --slots 5 --load-only --layer 2 --json")["layers"] == results["layers"][2:3]
    assert "mean 1.581 -> " in place("recorded --load-only")


@pytest.mark.parametrize(("ranks", "load"), [(3, 9 / 8), (12, 12 / 8)])
def test_experts_need_not_divide_among_the_ranks(place, ranks, load):
    assert place(f"ids.npy --ranks {ranks} --json")["mean"]["before"]["load"] == pytest.approx(load)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.npy", "none.npy: No such file"),
        ("ids.npy --ranks 2 --slots 3", "use at least 4 slots"),
        ("ids.npy --ranks-per-server 3", "does not divide --ranks 8"),
        ("ids.npy --layer 1", "the file has 1 layer"),
        ("ids.npy --experts 7", "fewer than the file's 8"),
        ("ids.npy --save table.txt", "must end in .npy or .json"),
        ("ids.npy --save ids.npy", "would overwrite the routing"),
        ("ids.npy --save no/table.npy", "there is no folder no"),
    ],
)
def test_bad_options_are_refused(place, arguments, message):
    assert message in place(arguments, status=2)
