"""Each operator gives what TensorFlow's own kernel gives. A family of cases shares one graph."""

import functools
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
from tensorflow_cases import FAMILIES

import tilewright as tw
from tilewright.frontends.interface import Request
from tilewright.frontends.tensorflow import importer
from tilewright.frontends.tensorflow.call import COMPLEX_HANDLERS, HANDLERS, PACKED_HANDLERS, handler_for
from tilewright.frontends.tensorflow.framework import Choice
from tilewright.ir.dtypes import STRING
from tilewright.ir.interpret import Interpreter
from tilewright.ir.program import Program
from tilewright.ir.strings import StringTable

CONTROL_FLOW = ("branches", "loops", "lists", "control_flow_of_tensorflow_1")
# These have no one right answer, or need variables. See `test_draws.py`, and the test of variables in `test_models.py`.
TESTED_ELSEWHERE = {
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle", "Multinomial"),
    *("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2"),
    *("ResourceGather", "ResourceGatherNd"),
}


class Family(NamedTuple):
    graph: Any
    feeds: dict[str, np.ndarray]
    answers: dict[str, np.ndarray]  # by the name of a tensor, which starts with its case's

    @property
    def shapes(self):
        return {name: x.shape for name, x in self.feeds.items()}


@pytest.fixture(scope="module")
def family(tf):
    @functools.cache
    def build(name):
        feeds, references = {}, {}
        with tf.Graph().as_default() as graph:
            for case in FAMILIES[name](tf):
                with tf.name_scope(case.name):
                    inputs = [_placeholder(tf, *given) for given in case.inputs]
                    feeds |= {tensor: given.array for tensor, given in zip(inputs, case.inputs, strict=True)}
                    results = tf.nest.flatten(case.function(*inputs))
                    expected = tf.nest.flatten(case.reference(*inputs)) if case.reference else results
                    references |= {tf.identity(y, "y").op.name: z for y, z in zip(results, expected, strict=True)}
            definition = graph.as_graph_def()
            settings = tf.compat.v1.ConfigProto(graph_options={"place_pruned_graph": True})
            settings.graph_options.rewrite_options.disable_meta_optimizer = True  # so that the kernels themselves run
            with tf.compat.v1.Session(config=settings) as session:
                answers = session.run(references, feeds)
        return Family(definition, {tensor.op.name: x for tensor, x in feeds.items()}, answers)

    return build


def _placeholder(tf, array, open_axes):
    shape = [None if axis in open_axes else size for axis, size in enumerate(array.shape)]
    return tf.compat.v1.placeholder(array.dtype, shape, "x")


class Imported(NamedTuple):
    program: Program
    handlers: set  # each operator, with each handler that it went to


@pytest.fixture(scope="module")
def imported(family):
    from tilewright.frontends.tensorflow.cutting import cut
    from tilewright.frontends.tensorflow.loaders import with_ends

    @functools.cache
    def translate(name, sizes):
        given, handlers = family(name), set()

        def noted_handler(operator, inputs):
            handlers.add((operator, handler_for(operator, inputs)))
            return handler_for(operator, inputs)

        choice = Choice(given.shapes if sizes == "fixed" else {}, list(given.feeds), list(given.answers))
        with mock.patch.object(importer, "handler_for", noted_handler):
            return Imported(importer.import_model(cut(with_ends(given.graph), choice), Request()), handlers)

    return translate


def assert_all_same(results, answers):
    faults = []
    for got, (name, want) in zip(results, answers.items(), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        if want.dtype.kind in "OS":
            want = np.array([text.decode() for text in want.flat], object).reshape(want.shape)
        try:
            assert (got.dtype, got.shape) == (want.dtype, want.shape), (
                f"{got.dtype}{got.shape} {want.dtype}{want.shape}"
            )
            if want.dtype.kind == "f":
                tolerance = max(2e-5, np.finfo(want.dtype).eps)
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(got, want)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("sizes", ["fixed", "dynamic"])
@pytest.mark.parametrize("name", FAMILIES)
def test_interpreted(family, imported, name, sizes):
    given, program = family(name), imported(name, sizes).program
    strings = StringTable(program.strings)
    inputs = [strings.encode(x) if x.dtype == object else x for x in given.feeds.values()]
    results = zip(program.outputs, Interpreter(strings).run(program.graph, inputs), strict=True)
    assert_all_same([strings.decode(y) if port.dtype is STRING else y for port, y in results], given.answers)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "sizes"), [(name, "dynamic" if name in CONTROL_FLOW else "fixed") for name in FAMILIES]
)
def test_compiled(family, name, sizes, tmp_path):
    given = family(name)
    (path := tmp_path / "graph.pb").write_bytes(given.graph.SerializeToString())
    model = tw.compile(path, given.shapes if sizes == "fixed" else {}, outputs=list(given.answers))
    assert_all_same(model.run({port.name: given.feeds[port.name] for port in model.inputs}), given.answers)


def test_every_handler_has_a_case(imported):
    used = set().union(*(imported(name, "fixed").handlers for name in FAMILIES))
    registered = {entry for table in (HANDLERS, COMPLEX_HANDLERS, PACKED_HANDLERS) for entry in table.items()}
    assert {operator for operator, _ in registered - used} == TESTED_ELSEWHERE
