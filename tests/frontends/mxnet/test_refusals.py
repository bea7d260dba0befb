"""Damaged files and wrong requests get errors that name the cause."""

import contextlib
import json
import random
import struct
import tracemalloc

import pytest

import tilewright as tw

HEADER = struct.pack("<3Q", 0x112, 0, 1)
V2 = struct.pack("<I", 0xF993FAC9)
ON_CPU = struct.pack("<2i", 1, 0)


def shape(*sizes):
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)


@pytest.mark.parametrize("name", ["legacy", "v3", "sparse"])
def test_parameters_cut_short_anywhere(checkpoint, name):
    saved = checkpoint(name)
    data = saved.params.read_bytes()
    for length in [*range(0, len(data), 13), len(data) - 1]:
        saved.params.write_bytes(data[:length])
        with pytest.raises(tw.ModelError, match=f"{name}-0000.params is cut short"):
            saved.graph()


@pytest.mark.parametrize("name", ["legacy", "sparse"])
def test_damaged_parameters_raise_only_our_errors(checkpoint, name):
    saved, rng, refused = checkpoint(name), random.Random(0), 0
    data = saved.params.read_bytes()
    for _ in range(150):
        at = rng.randrange(len(data))
        saved.params.write_bytes(data[:at] + bytes([rng.choice([0, 1, 2, 127, 255])]) + data[at + 1 :])
        try:
            saved.graph()
        except tw.Error as error:
            refused += 1
            assert name in str(error)
    assert refused


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (HEADER + V2 + bytes(4) + shape(1 << 15, 1 << 15) + ON_CPU + bytes(40), tw.ModelError, "4,294,967,296 more"),
        (HEADER + V2 + bytes(4) + shape(1 << 62, 1 << 62) + ON_CPU + bytes(40), tw.ModelError, "has the shape"),
        (HEADER + struct.pack("<I", 1 << 30) + bytes(40), tw.ModelError, "has a rank of"),
        (HEADER[:16] + struct.pack("<Q", 1 << 60) + bytes(40), tw.ModelError, "cut short"),
        (HEADER + bytes(4) + struct.pack("<2Q", 1, 1 << 40), tw.ModelError, "the list of names needs"),
        (HEADER + bytes(4) + bytes(8), tw.ModelError, "with no names"),
        (HEADER + V2 + bytes(4) + shape(1) + ON_CPU + struct.pack("<i", 99), tw.ModelError, "element type 99"),
        (
            HEADER + V2 + struct.pack("<i", 1) + shape(0, 4) + shape(1 << 40, 4) + ON_CPU + bytes(8) + shape(0),
            tw.UnsupportedError,
            "too large to make dense",
        ),
        (b"version https://git-lfs", tw.ModelError, "not a file of MXNet parameters"),
        (b"PK\3\4" + bytes(40), tw.UnsupportedError, "MXNet 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_file_declares_is_not_allocated(checkpoint, data, error, message):
    saved = checkpoint("v2")
    saved.params.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=f"v2-0000.params .*{message}"):
            saved.graph()
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ('{"nodes": [{"op": "null", ', "cut short"),
        ("[1, 2]", "no list named 'nodes'"),
        ('{"nodes": [], "heads": []}', "no outputs"),
        ('{"nodes": [{"op": "relu", "name": "a", "inputs": [[0, 0]]}], "heads": [[0, 0]]}', "earlier node"),
    ],
)
def test_damaged_symbols(checkpoint, text, message):
    saved = checkpoint("v2")
    saved.symbol.write_text(text)
    with pytest.raises(tw.ModelError, match=f"v2-symbol.json .*{message}"):
        saved.graph()


@pytest.mark.parametrize("name", ["pools", "shapes", "parts", "indexing", "products", "convolutions", "resampling"])
def test_a_wrong_attribute_raises_only_our_errors(checkpoint, name):
    saved, rng = checkpoint(name), random.Random(0)
    text = saved.symbol.read_text()
    for _ in range(25):
        symbol = json.loads(text)
        number, node = rng.choice([(n, node) for n, node in enumerate(symbol["nodes"]) if node.get("attrs")])
        node["attrs"][rng.choice(list(node["attrs"]))] = rng.choice(["0", "-7", "()", "(0, 0)", "None", "x", "99"])
        saved.symbol.write_text(json.dumps(symbol | {"heads": [[number, 0]]}))
        with contextlib.suppress(tw.Error):
            assert saved.graph().outputs


def test_every_missing_operator_is_listed(checkpoint):
    saved = checkpoint("v2")
    saved.edit_nodes(lambda nodes: (nodes["conv"].update(op="Correlation"), nodes["fc"].update(op="Custom")))
    with pytest.raises(tw.UnsupportedError, match=r"Correlation \(node 'conv'\), Custom \(node 'fc'\)"):
        saved.graph()


@pytest.mark.parametrize(
    ("node", "attributes", "error", "message"),
    [
        ("conv", {"pad_mode": "wrap"}, tw.UnsupportedError, "pad_mode=wrap"),
        ("conv", {"layout": "CHWN"}, tw.UnsupportedError, "layout=CHWN"),
        ("conv", {"stride": "two"}, tw.ModelError, "'stride' must be a list of integers, but is 'two'"),
        ("conv", {"num_filter": "5"}, tw.ModelError, "num_filter must agree, but are 4 and 5"),
        ("bn", {"output_mean_var": "True"}, tw.UnsupportedError, "output_mean_var"),
    ],
)
def test_an_attribute_is_never_ignored(checkpoint, node, attributes, error, message):
    saved = checkpoint("v2")
    saved.edit_nodes(lambda nodes: nodes[node].setdefault("attrs", {}).update(attributes))
    with pytest.raises(error, match=f"node '{node}': .*{message}"):
        saved.graph()


def test_parameters_of_another_model(checkpoint):
    saved = checkpoint("v2")
    saved.params.write_bytes(checkpoint("arcface").params.read_bytes())
    with pytest.raises(tw.ModelError, match=r"v2-0000.params lacks the weights 'conv_weight'.* 3 more.*another model"):
        saved.graph()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": None}, tw.InputError, "give one for 'data'"),
        ({"shapes": {"image": (1, 3, 8, 8)}}, tw.InputError, r"'image', but the model's inputs are \['data'\]"),
        ({"shapes": {"data": (1, 3, 16, 16)}}, tw.ModelError, "node 'fc'.* 196 and 36"),
        ({"outputs": ["fc9_output"]}, tw.InputError, "no values named 'fc9_output'"),
        ({"epoch": "0"}, tw.InputError, "epoch must be a whole number"),
    ],
)
def test_wrong_requests(checkpoint, options, error, message):
    with pytest.raises(error, match=message):
        checkpoint("v2").graph(**options)


def test_no_such_checkpoint(tmp_path):
    with pytest.raises(tw.ModelError, match=r"cannot read .*absent-symbol.json"):
        tw.from_mxnet(tmp_path / "absent")
