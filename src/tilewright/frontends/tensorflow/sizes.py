"""Does a model's arithmetic on sizes in int64.

TensorFlow does it in int32, where it may wrap around, so that nothing could prove `tf.shape(x)[0]` to be the batch.
"""

from __future__ import annotations

import onnx
from onnx.helper import make_node

_INT32, _INT64 = onnx.TensorProto.INT32, onnx.TensorProto.INT64
_ON_FIRST_INPUT = ("Identity", "Slice", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Split", "ReduceProd")
_ON_ALL_INPUTS = ("Concat", "Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Range")


def widen_sizes(graph: onnx.GraphProto) -> None:
    """Each int32 value that follows from sizes and constants alone becomes a cast of an int64 twin."""
    constants = {tensor.name for tensor in graph.initializer if tensor.data_type in (_INT32, _INT64)}
    sizes: set[str] = set()  # in int64
    twins: dict[str, str] = {}
    nodes: list[onnx.NodeProto] = []

    def wide(name: str) -> str:
        if name not in twins:
            twins[name] = f"{name}/int64"
            nodes.append(make_node("Cast", [name], [twins[name]], to=_INT64))
        return twins[name]

    for node in graph.node:
        nodes.append(node)
        count = len(node.input) if node.op_type in _ON_ALL_INPUTS else int(node.op_type in (*_ON_FIRST_INPUT, "Cast"))
        data = set(node.input[:count])
        if node.op_type in ("Shape", "Size"):
            sizes.update(node.output)
        elif not data or not all(name in constants or name in sizes or name in twins for name in data):
            continue
        elif data <= constants:
            constants.update(node.output if _cast_type(node) in (None, _INT32, _INT64) else ())
        elif node.op_type == "Cast":
            source = node.input[0] = twins.get(node.input[0], node.input[0])
            if _cast_type(node) == _INT32:
                twins[node.output[0]] = source
            elif _cast_type(node) == _INT64:
                sizes.update(node.output)
        elif data & sizes:
            sizes.update(node.output)
        else:
            nodes.pop()  # to follow the casts of its constants
            node.input[:count] = [wide(name) for name in node.input[:count]]
            renamed = {name: f"{name}/int64" for name in node.output}
            twins.update(renamed)
            node.output[:] = renamed.values()
            nodes += [node, *(make_node("Cast", [twin], [name], to=_INT32) for name, twin in renamed.items())]
    del graph.node[:]
    graph.node.extend(nodes)


def _cast_type(node: onnx.NodeProto) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)
