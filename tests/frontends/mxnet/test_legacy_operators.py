"""Old operators whose meaning shows only on shapes that the recorded checkpoints lack."""

import json
import struct

import numpy as np

import tilewright as tw


def test_argmax_channel_takes_the_second_axis(tmp_path):
    nodes = [{"op": "null", "name": "x", "inputs": []}, {"op": "argmax_channel", "name": "y", "inputs": [[0, 0, 0]]}]
    (tmp_path / "net-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[1, 0, 0]]}))
    (tmp_path / "net-0000.params").write_bytes(struct.pack("<4Q", 0x112, 0, 0, 0))
    x = np.random.default_rng(0).standard_normal((2, 5, 3, 4), np.float32)
    model = tw.compile(tw.from_mxnet(tmp_path / "net", shapes={"x": x.shape}))
    np.testing.assert_array_equal(model(x), x.argmax(axis=1))
