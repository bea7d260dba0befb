"""Flex operators: nodes of TensorFlow that the converter left as they were, under `SELECT_TF_OPS`.

TensorFlow's front end translates them. It needs TensorFlow to read a node and fill in its defaults, so these operators
are the only ones that do.
"""

from __future__ import annotations

from flatbuffers import flexbuffers

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tensorflow.call import is_supported
from tilewright.frontends.tensorflow.dataflow import TfNode
from tilewright.frontends.tensorflow.framework import failing_as, tensorflow_imported
from tilewright.frontends.tensorflow.values import TfValue
from tilewright.frontends.tflite.call import TfliteCall, TfliteValue
from tilewright.frontends.tflite.model import COMPLEX
from tilewright.frontends.tflite.resources import Handle
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.elementwise import elementwise

PREFIX = "Flex"


def is_flex(kind: str) -> bool:
    """Whether an operator is one of TensorFlow's that we can translate."""
    return kind.startswith(PREFIX) and is_supported(kind.removeprefix(PREFIX))


def flex(call: TfliteCall) -> list[TfValue]:
    results = call.context.tensorflow.translate(_node_of(call), [_for_tensorflow(value) for value in call.inputs])
    return [_packed(value) if isinstance(value, Complex) else value for value in results]


def _node_of(call: TfliteCall) -> TfNode:
    """The options are a list of two: the operator's name, and a serialised NodeDef."""
    with tensorflow_imported(), failing_as(ModelError, "its options are damaged"):
        import tensorflow as tf

        from tilewright.frontends.tensorflow.reader import read_nodes

        graph = tf.compat.v1.GraphDef()
        proto = graph.node.add()
        proto.ParseFromString(bytes(flexbuffers.GetRoot(call.operator.custom_options).AsVector[1].AsStringBytes))
        proto.name, proto.op = call.subgraph.label(call.operator), call.kind.removeprefix(PREFIX)
        return read_nodes(graph)[proto.name]


def _for_tensorflow(value: TfliteValue | None) -> TfValue:
    if value is None or isinstance(value, Handle):
        raise UnsupportedError("a Flex operator can take only tensors and lists")
    if isinstance(value, Tensor) and value.dtype is COMPLEX:
        return Complex(
            elementwise(lambda v: scalar.field(v, 0), value), elementwise(lambda v: scalar.field(v, 1), value)
        )
    return value


def _packed(value: Complex) -> Tensor:
    return elementwise(lambda real, imaginary: scalar.packed([real, imaginary]), value.real, value.imaginary)
