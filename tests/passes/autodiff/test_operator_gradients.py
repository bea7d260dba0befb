"""The gradient of every operator against finite differences, on ONNX's own cases recast in float64.

The reference interpreter runs them all, and the first case of each operator is compiled too.
"""

import functools
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx_cases import cases, plain

import tilewright as tw
from tilewright.ir.interpret import Interpreter
from tilewright.ir.random import with_state_fed
from tilewright.ir.strings import StringTable

MAX_CASES, MAX_ELEMENTS = 8, 20_000
# The positions of float inputs that set sizes or modes, and so stay as the case has them.
SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,), "OneHot": (0, 1)}
IN_FLOAT32 = {"CausalConvWithState", "LinearAttention"}  # as ONNX defines them, whatever their inputs
# A range's floats set its size, and the cases of Cast are all NaN and infinities.
EXCUSED = re.compile(r"expanded|test_cast_|test_range|test_melweight")


def is_real_valued(value):
    return value.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.DOUBLE)


@functools.cache
def by_operator():
    found = {}
    for name, case in sorted(cases().items()):
        graph = case.model.graph
        is_plain = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        is_real = any(map(is_real_valued, graph.input)) and any(map(is_real_valued, graph.output))
        if is_plain and is_real and len(graph.node) == 1 and not EXCUSED.search(name):
            size = sum(plain(x).size for side in case.data_sets[0] for x in side)
            if 0 < size <= MAX_ELEMENTS:
                found.setdefault(graph.node[0].op_type, []).append(case)
    return {operator: some[:: -(-len(some) // MAX_CASES)] for operator, some in found.items()}


def widen(graph):
    for value in filter(is_real_valued, (*graph.input, *graph.output, *graph.value_info)):
        value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                widen(attribute.g)
            elif attribute.t.data_type == TensorProto.FLOAT:
                attribute.t.CopyFrom(numpy_helper.from_array(np.float64(numpy_helper.to_array(attribute.t))))
            elif attribute.name in ("to", "dtype", "stash_type", "output_dtype") and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE


def problem(case, rng):
    """The case's graph, with only its differentiable inputs left to feed, and values for them away from any corner."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), feeds = model.graph.node, {}
    settings = [name for n, name in enumerate(node.input) if n in SETTINGS.get(node.op_type, ())]
    for value, array in zip(list(model.graph.input), plain(list(case.data_sets[0][0])), strict=True):
        if is_real_valued(value) and value.name not in settings:
            nudged = array * (1 - rng.uniform(0.01, 0.05, array.shape)) + rng.uniform(0.001, 0.005, array.shape)
            feeds[value.name] = np.asarray(nudged)
        else:
            model.graph.input.remove(value)
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    widen(model.graph)
    return tw.from_onnx(model), feeds


def interpreted(graph):
    def run(feeds):
        inputs, fed = [feeds[value.name] for value in graph.inputs], with_state_fed(graph._program.graph)
        state = [np.zeros(t.shape, t.dtype.numpy) for t in fed.inputs[len(inputs) :]]  # if it draws random numbers
        return Interpreter(StringTable()).run(fed, inputs + state)

    return run


@pytest.mark.parametrize("operator", by_operator())
def test_against_finite_differences(operator):
    checked, (step, tolerance) = 0, (2e-3, 2e-3) if operator in IN_FLOAT32 else (1e-6, 1e-5)
    for case in by_operator()[operator]:
        graph, feeds = problem(case, rng := np.random.default_rng(0))
        direction = {name: rng.normal(size=x.shape) for name, x in feeds.items()}
        ahead, behind = (
            interpreted(graph)({name: np.asarray(x + change * direction[name]) for name, x in feeds.items()})
            for change in (step, -step)
        )
        for output, after, before in zip(graph.outputs, ahead, behind, strict=True):
            if output.dtype == np.float64 and np.isfinite([after, before]).all():
                weights = np.asarray(rng.normal(size=after.shape))
                gradient = tw.grad(graph, output.name, wrt=list(feeds), cotangent="weights of the sum")
                run = interpreted(gradient) if checked else tw.compile(gradient).run
                parts = run(feeds | {"weights of the sum": weights})
                got = sum((part * direction[name]).sum() for name, part in zip(feeds, parts, strict=True))
                want, noise = ((after - before) * weights).sum() / (2 * step), 1e-8 * (10 + np.abs(after).sum())
                assert got == pytest.approx(want, rel=tolerance, abs=noise), f"{output.name} of {case.name}"
                checked += 1
    assert checked
