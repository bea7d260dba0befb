"""The operators that skl2onnx writes for text, hashed features and distances, in the forms that it writes them."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32, STRING
from tilewright.ir.graph import Tensor
from tilewright.operators import text
from tilewright.operators.conversion import reinterpret
from tilewright.operators.elementwise import elementwise
from tilewright.operators.linalg import squared_distances
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import move_axis

ANY_CHARACTER = "(?s)."  # a line break too


@handles("Tokenizer", inputs=1, attributes="pad_value separators tokenexp", mark=0, mincharnum=1)
def tokenizer(call: OnnxCall) -> Tensor:
    require_rank(x := call[0], "the texts", 1, 2)
    separators, pattern = call.attribute("separators", []), call.attribute("tokenexp", "")
    padding = call.attribute("pad_value")
    if bool(separators) == bool(pattern):
        raise ModelError("exactly one of separators and tokenexp must be set")
    if separators == [""] or pattern == ".":
        return text.matches(x, ANY_CHARACTER, padding)
    return text.matches(x, pattern, padding) if pattern else text.between_matches(x, separators, padding)


@handles("MurmurHash3", inputs=1, attributes="positive seed")
def murmur_hash(call: OnnxCall) -> Tensor:
    if call[0].dtype is not STRING:
        raise UnsupportedError(f"only strings can be hashed, and not {call[0].dtype}")
    hashes = text.hashes(call[0], call.attribute("seed", 0))
    return hashes if call.attribute("positive", 1) else reinterpret(hashes, INT32)


@handles("CDist", inputs=2, attributes="metric")
def distances(call: OnnxCall) -> Tensor:
    metric = call.attribute("metric", "sqeuclidean")
    if metric not in ("euclidean", "sqeuclidean"):
        raise UnsupportedError(f"the metric {metric!r} is not supported")
    for points in call[0], call[1]:
        require_rank(points, "the points", 2, 2)
    squares = squared_distances(call[0], move_axis(call[1], 0, 1))
    return elementwise(scalar.sqrt, squares) if metric == "euclidean" else squares
