"""Operators whose meaning shows only on shapes, or in gradients, that the recorded checkpoints lack."""

import json
import struct

import numpy as np

import tilewright as tw

X = np.random.default_rng(0).standard_normal((2, 5, 3, 4), np.float32)


def graph_of(operator, folder):
    nodes = [{"op": "null", "name": "x", "inputs": []}, {"op": operator, "name": "y", "inputs": [[0, 0, 0]]}]
    (folder / "net-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[1, 0, 0]]}))
    (folder / "net-0000.params").write_bytes(struct.pack("<4Q", 0x112, 0, 0, 0))
    return tw.from_mxnet(folder / "net", shapes={"x": X.shape})


def test_argmax_channel_takes_the_second_axis(tmp_path):
    np.testing.assert_array_equal(tw.compile(graph_of("argmax_channel", tmp_path))(X), X.argmax(axis=1))


def test_block_grad_stops_the_gradient(tmp_path):
    graph = graph_of("BlockGrad", tmp_path)
    np.testing.assert_array_equal(tw.compile(graph)(X), X)
    np.testing.assert_array_equal(tw.compile(tw.grad(graph, wrt=["x"]))(X), np.zeros_like(X))
