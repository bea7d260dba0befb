"""Checks what a caller feeds, and brings it into the dense form that generated code reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable
from tilewright.runtime.dlpack import readable_array
from tilewright.runtime.numbers import typed_array


def check_names(feeds: Any, required: Collection[str], allowed: Collection[str]) -> None:
    if not isinstance(feeds, Mapping):
        example = f"{{{next(iter(required), 'x')!r}: array}}"
        raise InputError(f"the feeds must be a dict by name, such as {example}, not {type(feeds).__name__}")
    problems = [f"there is no input named {name!r}" for name in feeds if name not in allowed]
    problems += [f"the input {name!r} is missing" for name in required if name not in feeds]
    if problems:
        raise InputError(f"{'; '.join(problems)} (the model takes {', '.join(map(repr, required)) or 'nothing'})")


def dense_array(port: Port, feed: Any, strings: StringTable) -> np.ndarray:
    array = _as_array(port, feed)
    if port.dtype is STRING:
        if array.dtype.kind not in "OUST" or not all(isinstance(item, str | bytes) for item in array.flat):
            raise InputError(f"the input {port.name!r} must hold strings, but holds {array.dtype}")
        array = strings.encode(array)
    check_type(port, array.dtype, array.shape)
    return np.require(array, port.dtype.numpy, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


def check_type(port: Port, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if port.dtype is not STRING and dtype.name != port.dtype.numpy.name:
        raise InputError(f"the input {port.name!r} must be {port.dtype}, but is {dtype.name}")
    if port.shape is not None and len(shape) != len(port.shape):
        raise InputError(f"the input {port.name!r} must have shape {list(port.shape)}, but has shape {list(shape)}")


def check_sizes(port: Port, array: np.ndarray) -> None:
    """For feeds that are used before generated code, which checks their sizes itself, has seen them."""
    for size, found in zip(port.shape or (), array.shape, strict=False):
        if isinstance(size, int) and size != found:
            raise InputError(
                f"the input {port.name!r} must have shape {list(port.shape or ())}, but has shape {list(array.shape)}"
            )


def _as_array(port: Port, feed: Any) -> np.ndarray:
    try:
        if isinstance(feed, np.ndarray | np.generic):
            return np.asarray(feed)
        if hasattr(feed, "__dlpack__"):
            return readable_array(feed)
        return np.asarray(feed, object) if port.dtype is STRING else typed_array(feed, port.dtype)
    except OverflowError as error:
        raise InputError(f"the input {port.name!r} must be {port.dtype}, but {error}") from None
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"the input {port.name!r} cannot be read as an array: {error}") from None
