"""The roofs of a roofline: what compiled code reaches here when only arithmetic, or only memory, limits it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from tilewright.api.model import compile

ROWS, DEPTH, COLUMNS = 192, 256, 512  # of the matrix product, with those rows for each thread
STREAM_SHAPE = (1 << 14, 1 << 12)  # 256 MiB, which few caches hold


@dataclass(frozen=True)
class Ceilings:
    gflops: float
    gbytes_per_second: float


def measure_ceilings(target: str, threads: int) -> Ceilings:
    def seconds(graph: str, x: np.ndarray, weights: np.ndarray) -> float:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        return (
            compile(model.SerializeToString(), {"x": x.shape}, target=target, threads=threads).benchmark({"x": x}).p10
        )

    rows, weights = np.ones((ROWS * threads, DEPTH), np.float32), np.ones((DEPTH, COLUMNS), np.float32)
    product = seconds("(float[m,k] x) => (float[m,n] y) { y = MatMul(x, w) }", rows, weights)
    stream = np.ones(STREAM_SHAPE, np.float32)
    reading = seconds("(float[m,k] x) => (float[m,1] y) { y = ReduceSum(x, w) }", stream, np.array([1], np.int64))
    return Ceilings(2e-9 * rows.size * COLUMNS / product, 1e-9 * stream.nbytes / reading)
