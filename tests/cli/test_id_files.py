"""Files of expert ids: each gives the clean file's ids, or a message that names the cause."""

import json
import re

import numpy as np
import pytest

from ubep._cli import ids

TOKENS = [[5, 2, 9], [7, 0, -1], [3, 11, 4], [8, 1, 6]]
LAYERS = [TOKENS, TOKENS[::-1]]


def lines(form, tokens=TOKENS):
    return "".join(form.format(*each, token=at, all=each) + "\n" for at, each in enumerate(tokens))


PLAIN = lines("{},{},{}")


def load(folder, name, content):
    path = folder / name
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif name.endswith(".json"):
        path.write_text(json.dumps(content))
    elif isinstance(content, dict):
        np.savez(path, **content)
    else:
        np.save(path, content)
    return ids.load(str(path)).expert_ids.tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.csv", PLAIN),
        ("r.csv", "\ufeff" + lines("{};{};{};\r") + ";;;\n"),
        ("r.tsv", lines("{}\t{}\t{}")),
        ("r.txt", "# e0 e1 e2\n" + lines("{:.18e} {:.18e} {:.18e}")),
        ("r.txt", lines("{all}")),
        ("r.csv", lines("{},0;{},0;{},0")),
        ("r.csv", "Routing\nExperts,12\n\nk1,k2,k3\n(id),(id),(id)\n" + PLAIN + "\nFrom the router\n"),
        ("r.csv", ",0,1,2\n" + lines("{token},{},{},{}")),
        ("r.csv", '"V1","V2","V3"\n' + lines('"{token}",{},{},{}')),
        ("r.csv", ",e0,e1,e2,Remarks\n" + lines(",{},{},{},none")),
        ("r.csv", "token,Expert 1,Expert 2,Expert 3\n" + lines("{token},{},{},{}") + "Total,23,14,18\n"),
        ("r.csv", "text,expert_0,expert_weight_0,expert_1,expert_2\n" + lines("the,{},0.5,{},{}")),
        ("r.csv", "token,experts,weights\n" + lines('{token},"{all}","[0.5, 0.3, 0.2]"')),
        ("r.csv", ",topk_ids\n" + lines("{token},[{} {} {}]")),
        ("r.csv", "".join("e0,e1,e2\n" + lines("{},{},{}", part) for part in (TOKENS[:2], TOKENS[2:]))),
        ("r.json", TOKENS),
        ("r.json", {"num_experts": 12, "selected_experts": TOKENS, "weights": []}),
        ("r.json", [{"token": at, "experts": each} for at, each in enumerate(TOKENS)]),
        ("r.jsonl", lines("{all}")),
        ("r.jsonl", lines('{{"expert_ids": {all}}}')),
        ("r.npy", np.asfortranarray(TOKENS, ">i2")),
        ("r.npy", np.array(TOKENS, np.float16)),
        ("r.npz", {"arr_0": TOKENS}),
        ("r.npz", {"topk_ids": TOKENS, "topk_weights": np.ones((4, 3))}),
    ],
)
def test_one_layer(tmp_path, name, content):
    assert load(tmp_path, name, content) == [TOKENS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.npy", LAYERS),
        ("r.npz", {"layers": [0, 7], "expert_ids": LAYERS, "notes": {"needs": "pickle"}}),
        ("r.npz", {"layer_10": LAYERS[1], "layer_2": LAYERS[0]}),
        ("r.json", {"expert_ids": LAYERS}),
        ("r.json", {"10": LAYERS[1], "2": LAYERS[0]}),
        ("r.json", [{"layer": at, "expert_ids": each} for at, each in enumerate(LAYERS)]),
        ("r.csv", "layer,e0,e1,e2\n" + lines("10,{},{},{}", LAYERS[1]) + lines("2,{},{},{}")),
    ],
)
def test_layers(tmp_path, name, content):
    assert load(tmp_path, name, content) == LAYERS


def test_top_1(tmp_path):
    assert load(tmp_path, "r.csv", "token,expert\n0,4\n1,4\n2,0\n") == [[[4], [4], [0]]]
    assert load(tmp_path, "r.csv", "4\n4\n0\n") == [[[4], [4], [0]]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.csv", "", "found no expert ids"),
        ("r.csv", PLAIN.encode("utf-16"), "not UTF-8"),
        ("r.csv", "0,1,2\n" + PLAIN, "line 1 (0,1,2) could be a token or the columns' numbers"),
        ("r.csv", lines("{token},{},{},{}"), "column 1 counts up"),
        ("r.csv", PLAIN + "1,2\n", "line 5: an empty cell"),
        ("r.csv", PLAIN + "1,2,3,4\n", "line 5 has 4 cells for 3 columns"),
        ("r.csv", PLAIN + "a,b,c\n", "line 5: 'a' is no expert id"),
        ("r.csv", lines("{},{},0.25"), "line 1: '0.25' is no expert id"),
        ("r.csv", 'experts\n"[1, 2]"\n"[1, 2]"\n"[3]"\n', "line 4 has 1 ids, but others have 2"),
        ("r.csv", "a,b,c\n" + PLAIN, "cannot tell which of ['a', 'b', 'c']"),
        ("r.csv", "token,expert\n0,4\n1,3\n0,2\n", "lines 2 and 4 are for the same token"),
        ("r.csv", "expert,load\n0,40\n1,30\n", "the column 'load' suggests that a line is not a token"),
        ("r.csv", "layer,e0,e1\n0,4,5\n,3,2\n", "some cells under 'layer' are empty"),
        ("r.json", "[[1, 2],]", "not JSON"),
        ("r.json", [[1, 2], [3]], "the lists differ in length"),
        ("r.json", [[1, True]], "true is no expert id"),
        ("r.json", {"a": TOKENS, "b": TOKENS}, "cannot tell which of ['a', 'b']"),
        ("r.npy", b"", "save plain integers"),
        ("r.npy", [1, 2], "shape [2]"),
        ("r.npy", np.ones((8, 100), int), "put the axes in the order"),
        ("r.npy", np.ones((500, 4, 8), int), "put the axes in the order"),
        ("r.npy", [[1, np.nan]], "the id at [0, 1] is nan"),
        ("r.npy", [[1, -100]], "the id at [0, 1] is -100"),
        ("r.npy", [[1, 2048]], "from 0 to 2047"),
        ("r.npy", np.eye(4, dtype=int), "as a mask does"),
        ("r.npy", [[-1, -1]], "every slot of layer 0 is -1"),
        ("r.npz", {"expert_ids": np.array(TOKENS, object)}, "save plain integers"),
        ("r.pt", b"PK", ".pt files are not read"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{re.escape(message)}"):
        load(tmp_path, name, content)
