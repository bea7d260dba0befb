"""The names under which a saved model stores its description. They belong to the format, and not to the code.

A class or an attribute may be renamed freely, so long as this table follows. A new field needs a default, for the
files that lack it, and a new version of the format, for the readers that do not know it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.ir.program import Port
from tilewright.runtime.executable import DeviceCode, DeviceKernel, Executable, Site, StatePort, TensorKind, TextCall
from tilewright.runtime.text_functions import TEXT_FUNCTIONS

TAG = "$"  # the key that says what a JSON object stands for


class StoredClass(NamedTuple):
    kind: type
    attributes: Mapping[str, str]  # by the name of the stored field


def _stored(kind: type, fields: str, **renamed: str) -> StoredClass:
    """`fields` are stored under the names of their attributes. Each of `renamed` gives another field's attribute."""
    return StoredClass(kind, {name: name for name in fields.split()} | renamed)


STORED_CLASSES = {
    "Executable": _stored(
        Executable,
        "triple processor instruction_set threads inputs outputs output_tensors strings messages sites calls "
        "block_count objects weights tuned defaults external_data extensions device warnings draws seed states",
    ),
    "Port": _stored(Port, "name dtype shape sequence optional key_dtype"),
    "StatePort": _stored(StatePort, "name dtype shape moved_axis initial_offset"),
    "TensorKind": _stored(TensorKind, "dtype shape"),
    "Site": _stored(Site, "kernel nodes suspects first_message"),
    "TextCall": _stored(TextCall, "keywords inputs outputs", name="function"),
    "DeviceCode": _stored(DeviceCode, "api architecture prelude kernels binaries"),
    "DeviceKernel": _stored(DeviceKernel, "name source threads shared_bytes dynamic_bytes pointers sizes may_fail"),
}


def to_fields(value: object) -> dict[str, Any]:
    tag, stored = next(item for item in STORED_CLASSES.items() if type(value) is item[1].kind)
    return {TAG: tag} | {field: getattr(value, attribute) for field, attribute in stored.attributes.items()}


def from_fields(tag: str, fields: dict[str, Any]) -> Any:
    """Raises KeyError with the first name that the tables lack."""
    if tag == "TextCall":
        if fields.pop("module", None):  # version 1 stored the private name of a Python function, and its module
            fields["name"] = fields["name"].removeprefix("_")
        if fields["name"] not in TEXT_FUNCTIONS:
            raise KeyError(fields["name"])
    stored = STORED_CLASSES[tag]
    return stored.kind(**{stored.attributes[field]: value for field, value in fields.items()})
