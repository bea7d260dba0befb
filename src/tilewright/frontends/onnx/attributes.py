"""Holds a node's attributes to the types that its operator's schema declares."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx

from tilewright.errors import ModelError


def check_attribute_types(operator: str, opset: int, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    declared = _attribute_types(operator, opset) if attributes else {}
    for name, attribute in attributes.items():
        if declared.get(name, attribute.type) != attribute.type:
            wanted, found = (
                onnx.AttributeProto.AttributeType.Name(kind).lower() for kind in (declared[name], attribute.type)
            )
            raise ModelError(f"the attribute {name!r} must be of type {wanted}, but is of type {found}")


@functools.lru_cache(maxsize=1024)
def _attribute_types(operator: str, opset: int) -> Mapping[str, Any]:
    if not onnx.defs.has(operator):  # a user's own
        return {}
    try:
        schema = onnx.defs.get_schema(operator, opset)
    except (onnx.defs.SchemaError, TypeError):
        schema = onnx.defs.get_schema(operator)  # the model claims an opset that lacks the operator
    declared: Mapping[str, Any] = schema.attributes
    return {name: attribute.type.value for name, attribute in declared.items()}
