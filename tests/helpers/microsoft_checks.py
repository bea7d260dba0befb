"""Checks one node of ONNX Runtime's own domain, on the interpreter and compiled."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted

import tilewright as tw


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(dtype, *shape, seed=0, reduced=False):
    """Over the whole range, or else over half of it, which ONNX Runtime's products on AVX2 need not to saturate."""
    low, high = np.iinfo(dtype).min >> reduced, np.iinfo(dtype).max >> reduced
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def node_model(operator, inputs, fed=(0,), outputs="y", dynamic_sizes=False, domain="com.microsoft", **attributes):
    """The model and its feeds. Inputs that are not `fed` are stored, and an output called _ is left out.

    ONNX Runtime cannot infer the type of an output called qk, so that one is declared.
    """
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {names[n]: arrays[names[n]] for n in fed if n < len(names) and names[n]}
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{axis}" for axis in range(x.ndim)] if dynamic_sizes else x.shape,
        )
        for name, x in feeds.items()
    ]
    results = [name.strip("_") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "main",
        ports,
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            if name == "qk"
            else helper.make_empty_tensor_value_info(name)
            for name in results
            if name
        ],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def check_node(operator, inputs, want=None, atol=2e-5, compiled=False, **options):
    """Interprets the node with fixed sizes, then interprets or compiles it with every size of its fed inputs symbolic.

    Without `want`, ONNX Runtime gives the answer. A few codes may be one off, where a value is close to a tie.
    """
    model, feeds = node_model(operator, inputs, **options)
    want = onnxruntime_answer(model, feeds) if want is None else want
    opened = node_model(operator, inputs, dynamic_sizes=True, **options)[0]
    for engine in (Interpreted(model), tw.compile(opened) if compiled else Interpreted(opened)):
        for got, wanted in zip(engine.run(feeds), want, strict=True):
            if wanted.dtype.itemsize == 1:
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                apart = abs(got.astype(int) - wanted)
                assert apart.max() <= 1
                assert apart.mean() <= 0.03
            else:
                assert_same(got, wanted, 1e-4, atol)
