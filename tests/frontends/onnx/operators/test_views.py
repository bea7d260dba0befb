import numpy as np
import pytest
from operator_checks import check, check_refused
from reference import parse

from tilewright.errors import InputError
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.definitions import Bind
from tilewright.ir.graph import Check

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_shape_arithmetic_vanishes():
    model = parse("""(float[b,n,12] x) => (float[] y)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {-1, 4}, int64[1] end = {9223372036854775807}>
        { s = Shape(x)  front = Slice(s, zero, two)  t = Concat<axis=0>(front, heads)  r = Reshape(x, t)
          y = Slice(r, zero, end) }""")
    program = import_model(model, TensorReader(None), Request())
    assert program.outputs[0].shape == ("b", "n", 3, 4)
    assert not any(isinstance(node.definition, Bind) for node in program.graph.nodes)
    checks = {node.definition.message for node in program.graph.nodes if isinstance(node.definition, Check)}
    assert checks == {"a tensor is too large to address"}


def shapes(text):
    return [port.shape for port in import_model(parse(text), TensorReader(None), Request()).outputs]


def test_one_fed_size_leaves_the_others_known():
    a, b = shapes("""(int64[1] n) => (float[] a, float[] b) <int64[1] width = {8}>
        { s = Concat<axis=0>(n, width)  t = Concat<axis=0>(width, n)
          a = ConstantOfShape(s)  b = ConstantOfShape(t) }""")
    assert a == b[::-1]
    assert a[1] == 8


def test_one_mask_selects_one_size():
    a, b = shapes("(bool[n] m, float[n] x) => (int64[] a, float[] b) { a = NonZero(m)  b = Compress(x, m) }")
    assert a[1:] == b


@pytest.mark.parametrize(
    ("start", "stop", "step"), [(-1, LOWEST, -2), (LOWEST, HIGHEST, 3), (HIGHEST, 1, LOWEST), (4, 2, 1)]
)
@pytest.mark.parametrize("length", [0, 7])
def test_slice_clamps(length, start, stop, step):
    x = counting(length)
    text = "(float[n] x, int64[1] a, int64[1] b, int64[1] c) => (float[m] y) { y = Slice(x, a, b, , c) }"
    check(text, {"x": x, "a": np.int64([start]), "b": np.int64([stop]), "c": np.int64([step])}, [x[start:stop:step]])


def test_attributes_of_old_opsets():
    text = """(float[2,1,6] x) => (float[] y, float[] z) { a = Squeeze<axes=[1]>(x)
        b = Slice<starts=[1], ends=[1000], axes=[1]>(a)  c = Unsqueeze<axes=[0]>(b)
        d = Pad<pads=[0,0,1,0,0,0], value=7.0>(c)  y, z = Split<axis=2, split=[2,4]>(d) }"""
    check(text, {"x": counting(2, 1, 6)}, opset=9)


def test_reshape_to_a_fed_shape():
    text = "(float[2,3,4] x, int64[3] s) => (float[] y) { y = Reshape(x, s) }"
    check(text, {"x": counting(2, 3, 4), "s": np.int64([0, -1, 2])})


def test_concat_of_many_parts():
    a, b = counting(2, 1), counting(2, 0)
    parts = ", ".join(["a", "b", "n"] * 100)
    text = f"(float[2,1] a, float[2,0] b) => (float[] y) {{ n = Concat<axis=1>(a, a)  y = Concat<axis=1>({parts}) }}"
    check(text, {"a": a, "b": b}, [np.tile(a, 300)])


def test_uneven_split():
    check("(float[7] x) => (float[] a, float[] b, float[] c) { a, b, c = Split<num_outputs=3>(x) }", {"x": counting(7)})


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_before_it_adds(mode):
    x = counting(3, 5)
    text = f'(float[3,5] x, int64[4] p) => (float[] y) {{ y = Pad<mode="{mode}">(x, p) }}'
    want = np.pad(x[:2, 1:], [(5, 0), (0, 2)], mode)
    check(text, {"x": x, "p": np.int64([5, -1, -1, 2])}, [want], opset=19)


def test_tile_of_nothing():
    text = "(float[0,2] x, int64[2] r) => (float[] y) { y = Tile(x, r) }"
    check(text, {"x": counting(0, 2), "r": np.int64([3, 2])}, [counting(0, 4)])


def test_range_up_to_a_size():
    text = """(float[5] x) => (float[] y) <float zero = {0}, float two = {2}>
        { n = Size(x)  f = Cast<to=1>(n)  y = Range(zero, f, two) }"""
    check(text, {"x": counting(5)})


def test_blocks_there_and_back():
    text = """(float[1,8,2,3] x) => (float[] y)
        { t = DepthToSpace<blocksize=2, mode="CRD">(x)  y = SpaceToDepth<blocksize=2>(t) }"""
    check(text, {"x": counting(1, 8, 2, 3)})


@pytest.mark.parametrize(
    ("node", "operand", "message"),
    [
        ("Reshape(x, p)", [4, -1], "cannot reshape 6 elements"),
        ("Reshape(x, p)", [-1, -1], "-1"),
        ("Expand(x, p)", [2, 2], "do not broadcast"),
        ("Tile(x, p)", [1, -1], "negative"),
        ("Slice(x, p, p, , p)", [0, 0], "step"),
        ('Pad<mode="edge">(x, p, , last)', [-3, 1], "empty axis"),
        ("ReverseSequence<batch_axis=0, time_axis=1>(x, p)", [1, 4], "length"),
    ],
)
def test_bad_operands(node, operand, message):
    text = f"(float[2,3] x, int64[2] p) => (float[] y) <int64[1] last = {{1}}> {{ y = {node} }}"
    check_refused(text, {"x": counting(2, 3), "p": np.int64(operand)}, InputError, message)
