"""Leaves a model's large weights where they lie in its file, since protobuf would copy each of them twice."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import onnx

MIN_BYTES = 1 << 16
IN_PLACE = "\0"  # the location of such a weight, which no file can have

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_MAX_VARINT_BYTES = 10
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def without_weights(file: BinaryIO) -> bytes:
    """The model, with each large initializer as external data at `IN_PLACE`. Raises ValueError if it is malformed."""

    def replaced(start: int, end: int, number: int, replacement: Callable[[int, int], bytes]) -> bytes:
        parts, copied = [], start
        for field, first, payload, last in _delimited_fields(file, start, end):
            if field == number and last - payload >= MIN_BYTES:
                parts += [_read(file, copied, first), replacement(payload, last)]
                copied = last
        return b"".join([*parts, _read(file, copied, end)])

    def reference(start: int, end: int) -> bytes:
        entries = {"location": IN_PLACE, "offset": str(start), "length": str(end - start)}
        pairs = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
        return onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=pairs).SerializeToString()

    def tensor(start: int, end: int) -> bytes:
        slim = onnx.TensorProto.FromString(replaced(start, end, _RAW_DATA, reference))
        if any(entry.value == IN_PLACE for entry in slim.external_data):
            slim.data_location = onnx.TensorProto.EXTERNAL  # the file may say otherwise further on
        return _field(_INITIALIZER, slim.SerializeToString())

    def graph(start: int, end: int) -> bytes:
        return _field(_GRAPH, replaced(start, end, _INITIALIZER, tensor))

    return replaced(0, file.seek(0, os.SEEK_END), _GRAPH, graph)


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _delimited_fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each field that has a length, where it starts, where its payload does, and where it ends."""
    while at < end:
        first = at
        tag, at = _varint(file, at)
        if tag & 7 == _LENGTH_DELIMITED:
            length, payload = _varint(file, at)
            if (at := payload + length) <= end:
                yield tag >> 3, first, payload, at
        elif tag & 7 == _VARINT:
            at = _varint(file, at)[1]
        else:
            at += _FIXED_BYTES.get(tag & 7, end)
    if at > end:
        raise ValueError("a field runs past the end of its message")


def _varint(file: BinaryIO, at: int) -> tuple[int, int]:
    value = 0
    for n, byte in enumerate(_read(file, at, at + _MAX_VARINT_BYTES)):
        value |= (byte & 127) << 7 * n
        if byte < 128:
            return value, at + n + 1
    raise ValueError("a number is cut short")


def _field(number: int, payload: bytes) -> bytes:
    header, length = [number << 3 | _LENGTH_DELIMITED], len(payload)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + payload
