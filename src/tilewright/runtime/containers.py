"""Sequences, maps, optionals and strings on their way into and out of a graph of plain tensors (see `Port`)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable


def dynamic_shape(name: str, feed: Any) -> tuple[str, ...]:
    """A shape with the rank of a feed, and every size dynamic."""
    if isinstance(feed, list | tuple):
        feed = feed[0] if feed else None
    return tuple(f"{name}.{axis}" for axis in range(1 if feed is None else len(getattr(feed, "shape", ()))))


def pack(port: Port, feed: Any, as_array: Callable[[Port, Any], np.ndarray]) -> list[np.ndarray]:
    """The tensors that carry a feed. An absent optional is zeros, with every dynamic size zero."""
    assert port.shape is not None
    if port.key_dtype is not None:
        if not isinstance(feed, Mapping):
            raise InputError(f"the input {port.name!r} is a map and must be a dict, not {type(feed).__name__}")
        keys_port = replace(port, name=f"{port.name}.keys", dtype=port.key_dtype)
        return [as_array(keys_port, list(feed)), as_array(port, list(feed.values()))]
    present = [np.asarray(feed is not None)] if port.optional else []
    if port.optional and feed is None and not port.sequence:
        return [*present, np.zeros([size if isinstance(size, int) else 0 for size in port.shape], port.dtype.numpy)]
    if not port.sequence:
        return [*present, as_array(port, feed)]
    if not isinstance(feed, list | tuple) and not (port.optional and feed is None):
        raise InputError(f"the input {port.name!r} is a sequence and must be a list, not {type(feed).__name__}")
    items = [as_array(port, item) for item in feed or ()]
    for item in items:
        if item.ndim != len(port.shape) or any(
            isinstance(size, int) and size != found for size, found in zip(port.shape, item.shape, strict=True)
        ):
            raise InputError(
                f"each item of the input {port.name!r} must have shape {list(port.shape)}, "
                f"but one has shape {list(item.shape)}"
            )
    elements = np.concatenate([item.ravel() for item in items]) if items else np.zeros(0, port.dtype.numpy)
    return [*present, elements, np.array([item.shape for item in items], np.int64).reshape(len(items), len(port.shape))]


def unpack(port: Port, tensors: Iterator[np.ndarray], strings: StringTable) -> Any:
    """An output, from the next few tensors."""
    if port.key_dtype is not None:
        keys, values = (
            (strings.decode(next(tensors)) if dtype is STRING else next(tensors))
            for dtype in (port.key_dtype, port.dtype)
        )
        return _dicts(keys.tolist(), values)
    present = bool(next(tensors)) if port.optional else True
    elements = next(tensors)
    shapes = [[size for size in row if size >= 0] for row in next(tensors).tolist()] if port.sequence else []
    if not present:
        return None
    if port.dtype is STRING:
        elements = strings.decode(elements)
    if not port.sequence:
        return elements
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64)
    return [elements[end - math.prod(shape) : end].reshape(shape) for end, shape in zip(ends, shapes, strict=True)]


def _dicts(keys: list[Any], values: np.ndarray) -> Any:
    if values.ndim == 1:
        return dict(zip(keys, values.tolist(), strict=True))
    return [dict(zip(keys, row, strict=True)) for row in values.tolist()]
