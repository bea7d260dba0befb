"""Grows an ONNX graph node by node, with ONNX Runtime as the judge of what is valid and of what it computes.

Every graph has two runs, and a size is a pair with its value in each. It is symbolic if the two differ. Each node is
also run on operands disturbed by a little more than rounding, which shows how far a right answer may stray.
"""

import os
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the fuzzers import this without pytest
import onnxruntime as ort

OPSET = 20
MAX_ELEMENTS = 200_000
MAX_MAGNITUDE = 1e4


class RejectedError(Exception):
    """The node is invalid, or its result is too large or not finite."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    runs: tuple[np.ndarray, ...]
    disturbed: tuple[np.ndarray, ...]
    is_exact: bool  # bit for bit in any right implementation, so that it may be compared or rounded

    @property
    def dtype(self):
        return self.runs[0].dtype

    @property
    def shape(self):
        return list(zip(*(run.shape for run in self.runs), strict=True))

    @property
    def rank(self):
        return self.runs[0].ndim

    def tolerance(self, run):
        if self.is_exact:
            return 0
        want, disturbed = (x[run].astype(np.float64) for x in (self.runs, self.disturbed))
        floor = max(1e-4, 4 * np.finfo(self.dtype).eps.item()) * _largest(want) + 2e-6
        return floor + 20 * _largest(want - disturbed)

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class Grower:
    """One graph. That of a branch or a loop's body has an `outer`, whose inputs and weights it adds to."""

    def __init__(self, rng, outer=None):
        self.rng, self.nodes, self.results = rng, [], []
        self.values, self.inputs, self.weights = (outer.values, outer.inputs, outer.weights) if outer else ({}, {}, {})

    def declare(self, runs, disturbed=None, is_exact=True):
        value = Value(f"v{len(self.values)}", tuple(runs), tuple(disturbed or runs), is_exact)
        self.values[value.name] = value
        return value

    def fed(self, runs):
        value = self.declare(runs)
        # Mostly, equal sizes share a name. The compiler cannot assume that those with their own are equal.
        owner = value.name if self.rng.random() < 0.1 else "n"
        self.inputs[value.name] = value.info([a if a == b else f"{owner}_{a}_{b}" for a, b in value.shape])
        return value

    def stored(self, array):
        value = self.declare([np.asarray(array)] * 2)
        self.weights[value.name] = numpy_helper.from_array(value.runs[0], value.name)
        return value

    def add(self, operator, *operands, exact=False, outputs=1, roughness=None, **attributes):
        """Adds a node. `exact` says that it never rounds. Lists of integers among the operands are stored."""
        operands = [self.stored(np.array(x, np.int64)) if isinstance(x, list) else x for x in operands]
        names = [f"v{len(self.values) + n}" for n in range(outputs)]
        node = helper.make_node(operator, [x.name if x else "" for x in operands], names, **attributes)
        read = [self.values[name] for name in names_read([node])]
        exact = exact and all(x.is_exact for x in read)
        run = _runner(node, read)
        answers = [run([x.runs[n] for x in read]) for n in range(2)]
        if not all(map(_is_tame, answers[0] + answers[1])) or [*map(np.ndim, answers[0])] != [
            *map(np.ndim, answers[1])
        ]:
            raise RejectedError
        strays = answers
        if not exact:
            strays = [run([self._disturb(x.disturbed[n]) for x in read]) for n in range(2)]
            strays = [[self._disturb(y, roughness) for y in stray] for stray in strays]
            if not all(map(_is_tame, strays[0] + strays[1])):
                raise RejectedError
        results = [
            self.declare(runs, disturbed, exact or runs[0].dtype.kind != "f")
            for runs, disturbed in zip(zip(*answers, strict=True), zip(*strays, strict=True), strict=True)
        ]
        self.nodes.append(node)
        self.results += results
        return results[0] if outputs == 1 else results

    def subgraph(self, inputs, outputs):
        outputs = [self.add("Identity", value, exact=True) for value in outputs]
        return helper.make_graph(self.nodes, "inner", [x.info() for x in inputs], [y.info() for y in outputs])

    def model(self, outputs):
        """The model, and the feeds of each run."""
        read = names_read(self.nodes) + [y.name for y in outputs]
        inputs, weights = ([x for x in known.values() if x.name in read] for known in (self.inputs, self.weights))
        graph = helper.make_graph(self.nodes, "random", inputs, [y.info([None] * y.rank) for y in outputs], weights)
        return _model(graph), [{x.name: self.values[x.name].runs[n] for x in inputs} for n in range(2)]

    def _disturb(self, x, roughness=None):
        if x.dtype.kind != "f":
            return x
        step = _largest(x) * (roughness or max(1e-6, np.finfo(x.dtype).eps.item()))
        signs = np.random.default_rng(self.rng.getrandbits(32)).integers(0, 2, x.shape, np.int8) * 2 - 1
        return np.asarray(x + np.float32(step) * signs, x.dtype)


def names_read(nodes):
    """The names that the nodes, or their subgraphs, take from outside."""
    read = [name for node in nodes for name in node.input if name]
    for graph in (a.g for node in nodes for a in node.attribute if a.type == onnx.AttributeProto.GRAPH):
        read += [name for name in names_read(graph.node) if all(x.name != name for x in graph.input)]
    written = {name for node in nodes for name in node.output}
    return [name for name in dict.fromkeys(read) if name not in written]


def _model(graph):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def _runner(node, read):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = _model(helper.make_graph([node], "one", [x.info([None] * x.rank) for x in read], outputs))
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no other common base
        raise RejectedError from error

    def run(arrays):
        try:
            return session.run(None, {x.name: array for x, array in zip(read, arrays, strict=True)})
        except Exception as error:
            raise RejectedError from error

    return run


def _largest(x):
    return float(np.abs(x).max(initial=0))


def _is_tame(x):
    return x.size <= MAX_ELEMENTS and x.ndim <= 6 and _largest(x) <= MAX_MAGNITUDE
