"""Answers generated code when it calls Python for work on text (see `lower.steps.CallHost`)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.ir.dtypes import BY_NAME, STRING
from tilewright.ir.strings import StringTable
from tilewright.runtime.executable import TensorKind, TextCall
from tilewright.runtime.memory import bytes_at, frame_at
from tilewright.runtime.text_functions import TEXT_FUNCTIONS


class TextCalls:
    """Serves one run."""

    def __init__(self, calls: Sequence[TextCall], strings: StringTable) -> None:
        self._calls, self._strings = calls, strings
        self._results: list[np.ndarray] = []

    def __call__(self, number: int, address: int) -> None:
        call, is_second, frame = self._calls[number // 2], number % 2, frame_at(address)
        try:
            if is_second:
                for target, result in zip(_arrays(call.outputs, frame), self._results, strict=True):
                    target[...] = result
            else:
                self._compute(call, frame)
        except Error:
            raise
        except Exception as error:
            raise InputError(str(error)) from error

    def _compute(self, call: TextCall, frame: Any) -> None:
        inputs = [
            self._strings.decode(array) if kind.dtype == STRING.name else array
            for kind, array in zip(call.inputs, _arrays(call.inputs, frame), strict=True)
        ]
        found = TEXT_FUNCTIONS[call.function](*inputs, **call.keywords)
        self._results = [
            self._strings.encode(np.asarray(result, object)) if kind.dtype == STRING.name else np.asarray(result)
            for kind, result in zip(call.outputs, found, strict=True)
        ]
        first = sum(1 + len(kind.shape) for kind in call.inputs)
        for n, size in enumerate((size for result in self._results for size in result.shape), first):
            frame[n] = size


def _arrays(kinds: Sequence[TensorKind], frame: Any) -> list[np.ndarray]:
    """Views of the tensors whose addresses, and then sizes, are in the frame."""
    arrays, at = [], len(kinds)
    for n, kind in enumerate(kinds):
        shape, dtype = frame[at : at + len(kind.shape)], BY_NAME[kind.dtype]
        arrays.append(bytes_at(frame[n], math.prod(shape) * dtype.bytes).view(dtype.numpy).reshape(shape))
        at += len(kind.shape)
    return arrays
