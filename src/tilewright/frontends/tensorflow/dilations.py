"""Restores the dilated convolutions that TensorFlow writes in three steps:

    SpaceToBatchND(x, block, paddings) -> a convolution with no padding -> BatchToSpaceND(y, block, crops)

That is one convolution, dilated by the block, and padded by the paddings less the crops. Those two may depend on
dynamic sizes, so the convolution's node takes them as a third and a fourth input. Along a single axis, the convolution
also stands between an ExpandDims and a Squeeze.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_ROW_AXES = ([1], [-3])  # where a one-dimensional convolution puts its rows


def with_dilated_convolutions(function: Function) -> Function:
    nodes = dict(function.nodes)
    for node in function.steps:
        if node.operator == "BatchToSpaceND" and len(node.inputs) == 3 and not node.attributes:
            nodes.update((new.name, new) for new in _rewritten(node, function))
    return replace(function, nodes=nodes)


def _rewritten(last: TfNode, function: Function) -> list[TfNode]:
    """Returns the nodes to take the place of a BatchToSpaceND, or none if it does not end such a convolution."""

    def source(node: TfNode | None, *operators: str) -> TfNode | None:
        found = function.producer(node.inputs[0]) if node and node.inputs else None
        return found if found and found.operator in operators else None

    def second_input(node: TfNode) -> list[int] | None:
        found = function.producer(node.inputs[1]) if len(node.inputs) > 1 else None
        return None if found is None or found.stored is None else list(found.stored.flat)

    squeeze = source(last, "Squeeze")
    convolution = source(squeeze or last, *_CONVOLUTIONS)
    expand = source(convolution, "ExpandDims")
    first = source(expand or convolution, "SpaceToBatchND")
    block = second_input(last)
    if not (convolution and first and block) or second_input(first) != block or not _is_plain(convolution):
        return []
    if squeeze and expand and squeeze.attributes["squeeze_dims"] in _ROW_AXES and second_input(expand) in _ROW_AXES:
        block = [1, *block]
    elif squeeze or expand:
        return []
    if len(block) + 2 != len(convolution.attributes["strides"]) or len(first.inputs) != 3 or first.attributes:
        return []
    inputs = (first.inputs[0], convolution.inputs[1], first.inputs[2], last.inputs[2])
    attributes = {**convolution.attributes, "dilations": [1, *map(int, block), 1]}
    dilated = replace(convolution, name=last.name, inputs=inputs, attributes=attributes, proto=None)
    if squeeze is None or expand is None:
        return [dilated]
    rows = replace(expand, name=f"<{last.name}>/rows", inputs=(first.inputs[0], expand.inputs[1]))
    dilated = replace(dilated, name=f"<{last.name}>", inputs=(Edge(rows.name), *inputs[1:]))
    return [rows, dilated, replace(squeeze, name=last.name, inputs=(Edge(dilated.name),))]


def _is_plain(convolution: TfNode) -> bool:
    """Whether it has no padding, strides or dilation, and has its channels last."""
    settings = convolution.attributes
    steps = {*settings.get("strides", [0]), *settings["dilations"]}
    is_unpadded = settings.get("padding") == "VALID" and len(convolution.inputs) == 2
    return is_unpadded and steps == {1} and settings["data_format"].endswith("C")
