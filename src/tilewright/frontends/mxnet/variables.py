"""Tells a symbol's inputs from its weights, which the file does not, and finds the shapes and types of the inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright.errors import InputError, ModelError
from tilewright.frontends.interface import Shapes, with_shapes
from tilewright.frontends.mxnet.call import MxnetCall
from tilewright.frontends.mxnet.symbol import Symbol, SymbolNode
from tilewright.ir.dtypes import FLOAT32, DType, dtype_of
from tilewright.ir.program import Port

_WEIGHT_ENDINGS = ("weight", "bias", "gamma", "beta", "_mean", "_var", "parameters")
_TYPED_BY_WEIGHTS = ("Convolution", "Deconvolution", "FullyConnected")
_MAX_LISTED = 5


def input_ports(
    symbol: Symbol, nodes: Sequence[SymbolNode], arrays: Mapping[str, np.ndarray], shapes: Shapes, params: Path
) -> list[Port]:
    """The variables among `nodes` that are not stored, or that the user gives a shape."""
    variables = {node.name: node for node in nodes if node.is_variable}
    fed = [node for name, node in variables.items() if name in shapes or name not in arrays]
    if all(re.fullmatch("data[0-9]+", node.name) for node in fed):  # Gluon numbers them as a block takes them
        fed.sort(key=lambda node: int(node.name.removeprefix("data")))
    if absent := [node.name for node in fed if node.name not in shapes and node.name.endswith(_WEIGHT_ENDINGS)]:
        spare = [name for name in arrays if name not in variables]
        advice = f"; it holds {_listed(spare)}, so it is another model's, or from save_parameters rather than export"
        raise ModelError(
            f"{params} lacks the weights {_listed(absent)}{advice if len(spare) > len(arrays) / 2 else ''}"
        )
    # A label needs no shape, but scripts written for MXNet give it one.
    idle = {node.name for node in symbol.nodes if node.is_variable} - set(variables)
    implied = _implied_types(nodes, arrays)
    ports = [_declared(node, implied.get(node.name, FLOAT32), symbol.numpy_shapes) for node in fed]
    ports = with_shapes(ports, {name: shape for name, shape in shapes.items() if name not in idle})
    if unknown := [port.name for port in ports if port.shape is None]:
        raise InputError(
            f"an MXNet checkpoint does not hold the shapes of its inputs: give one for {_listed(unknown)}, "
            f"as in shapes={{{unknown[0]!r}: (1, 3, 224, 224)}} or --shape {unknown[0]}=1,3,224,224"
        )
    return ports


def _declared(node: SymbolNode, dtype: DType, numpy_shapes: bool) -> Port:
    notes, least = MxnetCall(node.operator, node.attributes), 0 if numpy_shapes else 1
    try:
        sizes, dtype = notes.integers("__shape__", ()), notes.dtype("__dtype__", dtype)
    except ModelError as error:
        raise ModelError(f"the input {node.name!r}: {error}") from None
    shape = tuple(size if size >= least else f"{node.name}.{axis}" for axis, size in enumerate(sizes))
    return Port(node.name, dtype, shape or None)


def _implied_types(nodes: Sequence[SymbolNode], arrays: Mapping[str, np.ndarray]) -> dict[str, DType]:
    """An input that goes straight into a layer has the type of that layer's weights, as MXNet would infer."""
    pairs = (node.inputs[:2] for node in nodes if node.operator in _TYPED_BY_WEIGHTS and len(node.inputs) > 1)
    return {data.name: dtype_of(arrays[weights.name]) for data, weights in pairs if weights.name in arrays}


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more
