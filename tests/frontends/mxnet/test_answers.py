"""Checkpoints that MXNet wrote give the outputs that MXNet gave."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw

FAMILIES = [
    *("binary", "scalar", "unary", "activations", "norms", "convolutions", "pools", "resampling"),
    *("products", "shapes", "parts", "indexing", "reductions", "recurrent"),
]
FORMATS = ["legacy", "v1", "v2", "v3", "sparse", "unprefixed"]
MODELS = ["arcface", "bert", "resnet_v1", "resnet_v2", "densenet", "lstm", "doubles"]


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS, *MODELS])
def test_outputs_and_their_names_match(checkpoint, name):
    saved = checkpoint(name)
    saved.check(tw.compile(saved.graph()))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("resnet_v1", {"data": ("batch", 3, "height", "width")}),
        ("lstm", {"data": ("batch", "length")}),
        ("pools", {"x": ("batch", 4, "height", "width")}),
        ("shapes", {"x": ("batch", 4, "height", "width"), "a": (3, 4)}),
        ("parts", {"x": ("batch", 4, "height", "width"), "steps": ("length", "batch2", 12)}),
        ("indexing", {"steps": ("length", "batch", 12), "lengths": ("batch",)}),
        ("resampling", {"x": ("batch", 4, "height", "width"), "doubles": (1, 2, "rows", "columns")}),
    ],
)
def test_symbolic_sizes(checkpoint, name, shapes):
    saved = checkpoint(name)
    model = tw.compile(saved.graph(shapes=saved.shapes | shapes))
    assert {value.name: value.shape for value in model.inputs} == saved.shapes | shapes
    saved.check(model)


def test_one_compiled_bert_takes_other_lengths(checkpoint):
    saved = checkpoint("bert")
    shapes = {"data0": ("batch", "length"), "data1": ("batch", "length"), "data2": ("batch",)}
    model = tw.compile(saved.graph(shapes=shapes))
    assert {value.name: value.shape for value in model.inputs} == shapes
    saved.check(model)
    tokens, segments, lengths = saved.feeds.values()
    length = int(lengths[1])  # past which the second sequence is masked
    states, pooled = model(tokens[1:, :length], segments[1:, :length], lengths[1:])
    all_states, all_pooled = saved.outputs.values()
    np.testing.assert_allclose(states, all_states[1:, :length], atol=1e-5)
    np.testing.assert_allclose(pooled, all_pooled[1:], atol=1e-5)


def test_gluon_inputs_are_in_the_order_of_the_call(checkpoint):
    saved = checkpoint("bert")
    saved.edit_nodes(lambda nodes: (nodes["data0"].update(name="data1"), nodes["data1"].update(name="data0")))
    assert [value.name for value in saved.graph().inputs] == ["data0", "data1", "data2"]


def test_the_symbol_file_compiles_by_its_path(checkpoint):
    saved = checkpoint("legacy")
    saved.check(tw.compile(saved.symbol, shapes=saved.shapes))


def test_a_label_is_no_input_but_may_be_given_a_shape(checkpoint):
    saved = checkpoint("v2")
    graph = saved.graph(shapes=saved.shapes | {"softmax_label": (2,)})
    assert [value.name for value in graph.inputs] == ["data"]


def test_a_shape_that_the_symbol_declares_needs_no_repeating(checkpoint):
    saved = checkpoint("v2")
    saved.edit_nodes(lambda nodes: nodes["data"].update(attrs={"__shape__": "(0, 3L, 8L, 8L)"}))
    model = tw.compile(saved.graph(shapes=None))
    assert model.inputs[0].shape == ("data.0", 3, 8, 8)
    saved.check(model)


def test_outputs_cut_off_a_head_that_is_not_supported(checkpoint):
    saved = checkpoint("v2")
    inner = tw.compile(saved.graph(), outputs=["fc_output"])(**saved.feeds)
    saved.edit_nodes(lambda nodes: nodes["softmax"].update(op="Custom"))
    for name in ("fc_output", "fc"):
        logits = tw.compile(saved.graph(outputs=[name]))(**saved.feeds)
        np.testing.assert_array_equal(logits, inner)
    powers = np.exp(logits)
    np.testing.assert_allclose(powers / powers.sum(1, keepdims=True), saved.outputs["softmax_output"], atol=1e-6)


def test_weights_keep_their_names_and_have_gradients(checkpoint):
    saved = checkpoint("legacy")
    graph = saved.graph(outputs=["fc_output"])
    assert {"conv_weight", "bn_beta", "bn_moving_var", "fc_bias"} <= set(graph.weights)
    np.testing.assert_allclose(tw.compile(tw.grad(graph, wrt=["fc_bias"]))(**saved.feeds), np.full(5, 2))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_symbol_saved_again_on_windows(checkpoint, encoding):
    saved = checkpoint("v2")
    before = str(saved.graph())
    saved.symbol.write_text(saved.symbol.read_text(), encoding, newline="\r\n")
    assert str(saved.graph()) == before


def test_the_epoch_picks_the_file(checkpoint):
    saved = checkpoint("v2")
    saved.params.rename(f"{saved.prefix}-0012.params")
    assert "fc_weight" in tw.from_mxnet(saved.symbol, 12, saved.shapes).weights
    with pytest.raises(tw.ModelError, match=r"v2-0000.params does not exist.*v2-0012.params"):
        saved.graph()


def test_tasks_extract_on_a_small_stack(checkpoint):
    saved, usual = checkpoint("arcface"), threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            tasks = pool.submit(lambda: tw.tasks(saved.graph())).result()
    finally:
        threading.stack_size(usual)
    assert sum(task.flops * task.count for task in tasks) > 2 * 2 * 12 * 12 * 4 * 27  # the first convolution alone
