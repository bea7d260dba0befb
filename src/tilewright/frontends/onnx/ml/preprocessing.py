"""The operators that prepare features: scaling, imputing, selecting and encoding."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.ml.domain import handles, keys_for, numbers, one_of
from tilewright.frontends.onnx.ml.scores import choice
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, STRING
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators import reduction
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.gathering import gather
from tilewright.operators.joining import concat
from tilewright.operators.lookup import positions_among
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import flatten_at, reshape


@handles("Scaler")
def scaler(call: OnnxCall) -> Tensor:
    x = cast(call[0], FLOAT64 if call[0].dtype is FLOAT64 else FLOAT32)
    offsets = constant(numbers(call, "offset", np.float32, default=0), x.dtype)
    scales = constant(numbers(call, "scale", np.float32, default=1), x.dtype)
    scaled = onto(lambda v, offset, scale: (v - offset) * scale, x, offsets, scales, what="the offset or the scale")
    return cast(scaled, FLOAT32)


@handles("Normalizer")
def normalizer(call: OnnxCall) -> Tensor:
    require_rank(x := cast(call[0], FLOAT32), "the input", 1, 2)
    match choice(call, "norm", ("MAX", "L1", "L2"), "MAX"):
        case "MAX":
            norms = reduction.reduce(MAXIMUM, x, [-1], keep=True)
        case "L1":
            norms = reduction.l1_norm(x, [-1], keep=True)
        case _:
            norms = reduction.l2_norm(x, [-1], keep=True)
    return elementwise(lambda v, norm: scalar.where(scalar.eq(norm, 0), v, v / norm), x, norms)


@handles("Binarizer")
def binarizer(call: OnnxCall) -> Tensor:
    threshold, compared = call.attribute("threshold", 0.0), call[0].dtype if call[0].dtype.is_float else FLOAT64
    return elementwise(lambda v: scalar.cast(scalar.cast(v, compared) > threshold, v.dtype), call[0])


@handles("Imputer")
def imputer(call: OnnxCall) -> Tensor:
    x = call[0]
    kind = "float" if x.dtype.is_float else "int64"
    missing = call.attribute(f"replaced_value_{kind}", 0)

    def imputed(v: Expr, replacement: Expr) -> Expr:
        return scalar.where(scalar.is_nan(v) if np.isnan(missing) else scalar.eq(v, missing), replacement, v)

    return onto(imputed, x, constant(call.attribute(f"imputed_value_{kind}s"), x.dtype), what="the imputed values")


@handles("ArrayFeatureExtractor")
def array_feature_extractor(call: OnnxCall) -> Tensor:
    require_rank(x := call[0], "the input", 1)
    rows = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return gather(rows, reshape(call[1], [call[1].size]), -1)


@handles("FeatureVectorizer")
def feature_vectorizer(call: OnnxCall) -> Tensor:
    def fitted(x: Tensor, width: int) -> Tensor:
        """Cuts the rows to a width, or pads them with zeros."""
        rows = cast(flatten_at(x, 1 if x.rank > 1 else 0), FLOAT32)
        return compute((rows.shape[0], width), lambda row, k: scalar.where(k < rows.shape[1], rows[row, k], 0))

    widths = numbers(call, "inputdimensions", np.int64, len(call.inputs)).tolist()
    return concat(list(map(fitted, call.tensors, widths)), 1)


@handles("OneHotEncoder")
def one_hot_encoder(call: OnnxCall) -> Tensor:
    x = call[0] if call[0].dtype is STRING else cast(call[0], INT64)
    categories = keys_for(call, x, one_of(call, cats_int64s=np.int64, cats_strings=object))
    positions = positions_among(x, categories)
    if not call.attribute("zeros", 1):
        unknown = scalar.fail("a value is not among the categories", INT32)
        positions = elementwise(lambda at: scalar.where(at < len(categories), at, unknown), positions)

    def is_hot(*i: Expr) -> Expr:
        return scalar.cast(scalar.eq(positions[i[:-1]], scalar.cast(i[-1], INT32)), FLOAT32)

    return compute((*x.shape, len(categories)), is_hot)


@handles("CategoryMapper")
def category_mapper(call: OnnxCall) -> Tensor:
    strings = one_of(call, cats_strings=object)
    return _either_way(call, strings, numbers(call, "cats_int64s", np.int64, len(strings)))


@handles("LabelEncoder")
def label_encoder(call: OnnxCall) -> Tensor:
    if "classes_strings" in call.attributes:  # opset 1
        strings = one_of(call, classes_strings=object)
        return _either_way(call, strings, np.arange(len(strings), dtype=np.int64))
    keys = one_of(call, keys_int64s=np.int64, keys_floats=np.float32, keys_strings=object, keys_tensor=None)
    values = one_of(call, values_int64s=np.int64, values_floats=np.float32, values_strings=object, values_tensor=None)
    if len(keys) != len(values):
        raise ModelError(f"there are {len(keys)} keys for {len(values)} values")
    return _translated(call, keys, values)


def _either_way(call: OnnxCall, strings: np.ndarray, integers: np.ndarray) -> Tensor:
    return _translated(call, strings, integers) if call[0].dtype is STRING else _translated(call, integers, strings)


def _translated(call: OnnxCall, keys: np.ndarray, values: np.ndarray) -> Tensor:
    if "default_tensor" in call.attributes:
        default = call.attribute("default_tensor").item()
    elif values.dtype == object:
        default = call.attribute("default_string", "_Unused")
    elif values.dtype.kind == "f":
        default = call.attribute("default_float", -0.0)
    else:
        default = call.attribute("default_int64", -1)
    table = call.context.stored(np.append(values, np.array([default], values.dtype)))
    return elementwise(lambda at: table[at], positions_among(call[0], keys_for(call, call[0], keys)))
