"""Checks a small ONNX model against an expected answer, in each of the ways that the compiler can come to it."""

import functools

import numpy as np
import onnx
import pytest
from onnx_cases import assert_same
from reference import Interpreted, parse

import tilewright as tw

ENGINES = [Interpreted, tw.compile]


def stored(model, feeds):
    """The model with its tensor inputs turned into weights, so that constant folding computes the answer."""
    folded = onnx.ModelProto.FromString(model.SerializeToString())
    for info in list(folded.graph.input):
        if info.type.HasField("tensor_type") and info.name in feeds:
            folded.graph.input.remove(info)
            if all(tensor.name != info.name for tensor in folded.graph.initializer):
                folded.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(feeds[info.name]), info.name))
            else:
                return model, feeds
    return folded, {info.name: feeds[info.name] for info in folded.graph.input if info.name in feeds}


def with_dynamic_sizes(model):
    """The model with every size of its float inputs left to run time."""
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    for info in opened.graph.input:
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                dim.dim_param = f"{info.name}_{axis}"
    return opened


def onnxruntime_answer(model, feeds):
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@functools.lru_cache(maxsize=8)
def _prepared(engine, data):
    """Cases that differ only in their feeds share a model, and so do variants that change nothing."""
    return engine(onnx.ModelProto.FromString(data))


def check(text, feeds, want=None, opset=18, rtol=1e-4, atol=1e-5, dynamic_sizes=True):
    """Checks a model, in ONNX's text form, as written, with its inputs stored, and with its sizes symbolic.

    Without `want`, ONNX Runtime gives the answer.
    """
    model = parse(text, opset) if isinstance(text, str) else text
    want = onnxruntime_answer(model, feeds) if want is None else want
    variants = [(model, feeds), stored(model, feeds), *([(with_dynamic_sizes(model), feeds)] if dynamic_sizes else [])]
    for engine in ENGINES:
        for variant, given in variants:
            assert_same(_prepared(engine, variant.SerializeToString()).run(given), list(want), rtol, atol)


def check_refused(text, feeds, error, match, opset=18):
    """Checks that compiling or running a model raises `error`."""
    for engine in ENGINES:
        with pytest.raises(error, match=match):
            engine(parse(text, opset) if isinstance(text, str) else text).run(feeds)
