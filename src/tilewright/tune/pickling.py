"""Pickles that may hold kernels, for the tuner's own processes. Nothing on disk is ever a pickle."""

from __future__ import annotations

import io
import pickle
from typing import Any

from tilewright.ir.dtypes import BY_NAME, INDEX, DType
from tilewright.ir.expr import Expr, intern


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Expressions and element types compare by identity, so they must arrive as the receiver's own."""
        if isinstance(value, Expr):
            return intern, (value.op, value.dtype, value.args, value.value, value.lo, value.hi)
        if isinstance(value, DType):
            return _dtype_named, (value.name,)
        return NotImplemented


def _dtype_named(name: str) -> DType:
    return INDEX if name == INDEX.name else BY_NAME[name]


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
