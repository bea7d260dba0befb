"""Reads any table of the schema by reflection on its generated bindings, so that no field can pass unnoticed."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import flatbuffers
import tflite

# The enumeration that names the values of a field, whichever table has it.
_ENUMERATIONS = {
    "fused_activation_function": tflite.ActivationFunctionType,
    "kernel_type": tflite.LSTMKernelType,
    "mode": tflite.MirrorPadMode,
    "padding": tflite.Padding,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
}
_VTABLE_HEADER_BYTES = 4  # its own size and the table's
_SLOT_BYTES = 2


class _Layout(NamedTuple):
    slot_count: int
    accessors: Mapping[str, str]  # the method that reads each field
    empty: Any  # a table with every field at its default


@functools.cache
def names_of(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


def union_member(union: type, code: int, member: Any) -> Any:
    """Returns the member of a union as its own class, or None if the schema has no class of that code."""
    if code not in names_of(union):
        return None
    table = getattr(tflite, names_of(union)[code])()
    table.Init(member.Bytes, member.Pos)
    return table


def changed_fields(table: Any) -> dict[str, Any]:
    """Returns the fields that differ from their defaults, with enumerations by name and vectors as lists."""
    layout = _layout_of(type(table).__name__)
    fields = {}
    for name, accessor in layout.accessors.items():
        value = _read(table, accessor)
        if value == _read(layout.empty, accessor):
            continue
        if name in _ENUMERATIONS and isinstance(value, int):
            value = names_of(_ENUMERATIONS[name]).get(value, value)
        fields[name] = value
    return fields | {f"field {slot} of {type(table).__name__}": "set" for slot in newer_slots(table)}


def newer_slots(table: Any) -> list[int]:
    """Returns the numbers of the fields that are set in a table, but came after our version of the schema."""
    raw = table._tab
    vtable = raw.Pos - raw.Get(flatbuffers.number_types.SOffsetTFlags, raw.Pos)
    slot_count = (raw.Get(flatbuffers.number_types.VOffsetTFlags, vtable) - _VTABLE_HEADER_BYTES) // _SLOT_BYTES
    newer = range(_layout_of(type(table).__name__).slot_count, slot_count)
    return [slot for slot in newer if raw.Offset(_VTABLE_HEADER_BYTES + slot * _SLOT_BYTES)]


def vector(table: Any, field: str) -> list[Any]:
    """Returns a vector of numbers, which is empty if it is absent."""
    return getattr(table, f"{field}AsNumpy")().tolist() if getattr(table, f"{field}Length")() else []


def children(table: Any, field: str) -> list[Any]:
    """Returns a vector of tables."""
    return [getattr(table, field)(n) for n in range(getattr(table, f"{field}Length")())]


def _read(table: Any, accessor: str) -> Any:
    return vector(table, accessor) if hasattr(table, f"{accessor}AsNumpy") else getattr(table, accessor)()


@functools.cache
def _layout_of(table_name: str) -> _Layout:
    """The bindings have a function `NameAddField` for each field of a table `Name`."""
    module, prefix = importlib.import_module(f"tflite.{table_name}"), f"{table_name}Add"
    accessors = [name.removeprefix(prefix) for name in vars(module) if name.startswith(prefix)]
    builder = flatbuffers.Builder(0)
    getattr(module, f"{table_name}Start")(builder)
    slot_count = len(builder.current_vtable)
    builder.Finish(builder.EndObject())
    by_field = {re.sub("(?<=.)(?=[A-Z])", "_", accessor).lower(): accessor for accessor in accessors}
    return _Layout(slot_count, by_field, getattr(module, table_name).GetRootAs(builder.Output()))
