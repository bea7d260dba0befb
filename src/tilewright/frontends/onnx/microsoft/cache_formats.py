"""How GroupQueryAttention's cache holds keys or values: as they are, or quantised with fixed scales."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import FLOAT8_E4M3FN, FLOAT32, INT8, UINT8, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.bit_fields import unpack_fields
from tilewright.operators.conversion import saturated
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.views import reshape

_NIBBLE_BITS = 4
_NIBBLE_OFFSET = 8  # four bits hold -8 to 7, plus this
_STORED_TYPES = {8: (INT8, FLOAT8_E4M3FN), _NIBBLE_BITS: (UINT8,)}  # by `kv_cache_bit_width`


@dataclass(frozen=True)
class CacheFormat:
    real: DType
    stored: DType
    scale: Tensor | None = None  # broadcasts to the cache's real values

    def encoded(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        scaled = elementwise(scalar.div, cast(x, FLOAT32), self.scale)
        if self.stored.is_integer:
            scaled = elementwise(scalar.round_even, scaled)
        if self.stored is not UINT8:
            return elementwise(lambda v: saturated(v, self.stored), scaled)

        def nibble(*i: Expr) -> Expr:
            return scalar.cast(scalar.clamp(scaled[i] + _NIBBLE_OFFSET, 0, 2 * _NIBBLE_OFFSET - 1), UINT8)

        *others, features = x.shape
        require(scalar.eq(features % 2, 0), "a cache of four bits needs an even number of features, not {}", features)
        return compute(
            (*others, features // 2),
            lambda b, h, s, f: nibble(b, h, s, 2 * f) | nibble(b, h, s, 2 * f + 1) << _NIBBLE_BITS,
        )

    def decoded(self, cache: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        if self.stored is UINT8:
            nibbles = unpack_fields(cache, _NIBBLE_BITS, 2 * cache.shape[3])
            cache = elementwise(lambda v: scalar.cast(v, FLOAT32) - _NIBBLE_OFFSET, nibbles)
        return cast(elementwise(scalar.mul, cast(cache, FLOAT32), self.scale), self.real)


def cache_format(call: OnnxCall, attribute: str, new: Tensor, past: Tensor | None, scale: Tensor | None) -> CacheFormat:
    """The format that a `k_quant_type` or `v_quant_type` asks for, given the new keys or values in heads."""
    kind, bits = call.attribute(attribute, "NONE"), call.attribute("kv_cache_bit_width", 0)
    if kind == "NONE":
        if past is not None and past.dtype is not new.dtype:
            raise ModelError(f"the cache holds {past.dtype} and the data is {new.dtype}, but {attribute} is 'NONE'")
        return CacheFormat(new.dtype, new.dtype)
    if kind not in ("PER_TENSOR", "PER_CHANNEL"):
        raise UnsupportedError(f"the attribute {attribute}={kind!r} is not supported")
    if past is None or scale is None:
        raise ModelError(f"{attribute}={kind!r} needs a cache and its scales")
    if past.dtype not in _STORED_TYPES.get(bits, ()):
        raise UnsupportedError(f"a cache of {past.dtype} with kv_cache_bit_width={bits} is not supported")
    shape = (new.shape[1], 1, new.shape[3]) if kind == "PER_CHANNEL" else ()
    return CacheFormat(new.dtype, past.dtype, reshape(cast(scale, FLOAT32), shape))
