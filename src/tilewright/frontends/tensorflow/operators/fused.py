"""The products with a bias and an activation that TensorFlow's optimiser writes into a graph."""

from __future__ import annotations

from dataclasses import replace

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.dataflow import TfNode
from tilewright.frontends.tensorflow.values import TfValue

_PRODUCTS = {"_FusedConv2D": "Conv2D", "_FusedMatMul": "MatMul"}
_FUSIONS = [["BiasAdd"], *(["BiasAdd", activation] for activation in ("Relu", "Relu6", "Elu", "LeakyRelu"))]
_OWN_ATTRIBUTES = ("fused_ops", "num_args", "filter_format", "epsilon", "leakyrelu_alpha")


@handles(*_PRODUCTS)
def fused_product(call: TfCall) -> list[TfValue]:
    node, translate = call.node, call.context.translate
    _, *activations = call.choice("fused_ops", _FUSIONS)
    call.choice("filter_format", ["HWIO"], "HWIO")
    call.ignore(*node.attributes)  # as the product's own handler refuses those that it does not know
    attributes = {name: value for name, value in node.attributes.items() if name not in _OWN_ATTRIBUTES}
    y = translate(replace(node, operator=_PRODUCTS[node.operator], attributes=attributes), call.inputs[:2])
    layout = {"data_format": call.attribute("data_format", "NHWC")}
    y = translate(TfNode(node.name, "BiasAdd", attributes=layout), [*y, call[2]])
    for activation in activations:
        settings = {"alpha": call.attribute("leakyrelu_alpha")} if activation == "LeakyRelu" else {}
        y = translate(TfNode(node.name, activation, attributes=settings), y)
    return y
