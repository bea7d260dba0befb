"""Compiles a decoder of Llama 2 7B's sizes with seeded 4-bit weights, and generates from it.

    python benchmarks/large_decoder.py [--layers N] [--threads N]

It writes a file of 4 GB to a temporary folder, and prints the seconds to compile, the peak memory and the rate.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from memory import peak_megabytes
from onnx import helper

import tilewright as tw

WIDTH, HIDDEN, VOCABULARY, HEADS, BLOCK, POSITIONS = 4096, 11008, 32000, 32, 32, 4096
HEAD_SIZE = WIDTH // HEADS
NEW_TOKENS = 8


class Writer:
    """Appends each weight to the data file at once, so that this process's peak memory is the compiler's."""

    def __init__(self, data):
        self.data, self.nodes, self.weights = data, [], []
        self.rng = np.random.default_rng(0)

    def weight(self, array):
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=f"w{len(self.weights)}", dims=array.shape, data_type=element)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "data", "offset": self.data.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self.data)
        self.weights.append(tensor)
        return tensor.name

    def node(self, operator, *inputs, more=(), **attributes):
        domain, _, name = operator.rpartition("::")
        self.nodes.append(helper.make_node(name, inputs, [f"v{len(self.nodes)}", *more], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def four_bits(self, rows, depth):
        codes = self.rng.integers(0, 2**64, rows * depth // 16, np.uint64).view(np.uint8).reshape(rows, -1)
        scales = (self.rng.random((rows, depth // BLOCK), np.float32) - 0.5) / depth**0.5
        return codes, scales

    def product(self, x, depth, columns):
        codes, scales = self.four_bits(columns, depth)
        weights = self.weight(codes.reshape(columns, -1, BLOCK // 2)), self.weight(scales)
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.node("com.microsoft::MatMulNBits", x, *weights, **sizes)

    def norm(self, x):
        return self.node("SimplifiedLayerNormalization", x, self.weight(np.ones(WIDTH, np.float32)))


def write_decoder(folder, layers):
    with (folder / "data").open("wb") as data:
        w = Writer(data)
        angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2)).astype(np.float32)
        rotations = w.weight(np.cos(angles)), w.weight(np.sin(angles))
        codes, scales = map(w.weight, w.four_bits(VOCABULARY, WIDTH))
        x = w.node("com.microsoft::GatherBlockQuantized", codes, "ids", scales, bits=4, block_size=BLOCK)
        for n in range(layers):
            past, present = ([f"{when}.{n}.{part}" for part in ("key", "value")] for when in ("past", "present"))
            inputs = [w.product(w.norm(x), WIDTH, 3 * WIDTH), "", "", *past, "last", "total", *rotations]
            heads = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1}
            attended = w.node("com.microsoft::GroupQueryAttention", *inputs, more=present, **heads)
            x = w.node("Add", x, w.product(attended, WIDTH, WIDTH))
            normal = w.norm(x)
            gate, up = (w.product(normal, WIDTH, HIDDEN) for _ in range(2))
            hidden = w.node("Mul", w.node("Mul", gate, w.node("Sigmoid", gate)), up)
            x = w.node("Add", x, w.product(hidden, HIDDEN, WIDTH))
        logits = w.product(w.norm(x), WIDTH, VOCABULARY)

    def caches(when):
        names = (f"{when}.{n}.{part}" for n in range(layers) for part in ("key", "value"))
        return [value(name, onnx.TensorProto.FLOAT, [1, HEADS, when, HEAD_SIZE]) for name in names]

    value = helper.make_tensor_value_info
    inputs = [value("ids", onnx.TensorProto.INT64, [1, "tokens"])]
    inputs += [value("last", onnx.TensorProto.INT32, [1]), value("total", onnx.TensorProto.INT32, []), *caches("past")]
    outputs = [value(logits, onnx.TensorProto.FLOAT, None), *caches("present")]
    graph = helper.make_graph(w.nodes, "decoder", inputs, outputs, w.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), folder / "model.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    os.environ["TILEWRIGHT_CACHE_MB"] = "0"
    with tempfile.TemporaryDirectory() as name:
        write_decoder(folder := Path(name), options.layers)
        megabytes, start = (folder / "data").stat().st_size >> 20, time.perf_counter()
        model = tw.compile(folder / "model.onnx", state={"past.*": "present.*"}, threads=options.threads)
        seconds = time.perf_counter() - start

    state, token, times = model.new_state(), 1, []
    for position in range(NEW_TOKENS):
        start = time.perf_counter()
        logits = model(np.int64([[token]]), np.int32([position]), np.array(position + 1, np.int32), state=state)
        times.append(time.perf_counter() - start)
        assert np.isfinite(logits).all()
        token = logits.argmax()
    peak = peak_megabytes()
    print(
        f"{megabytes} MB of weights: {seconds:.0f} s, a peak of {peak} MB, {1 / np.median(times):.1f} tokens a second"
    )


if __name__ == "__main__":
    main()
