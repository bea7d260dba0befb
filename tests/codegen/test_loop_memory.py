"""A loop changes what it carries in place, so an iteration costs what it changes, and no reader sees the difference."""

import numpy as np
import pytest
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted, parse
from small_models import noise

import tilewright as tw
from tilewright.codegen.host import steps
from tilewright.driver.build import Build
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.definitions import Loop
from tilewright.ir.expr import symbols_in
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import substitute
from tilewright.runtime.gpu.find import present
from tilewright.runtime.targets import parse_target

SEQUENCE, TENSOR = "seq(float[])", "float[]"
WIDTH, ROWS = 64, 32


def looping(kind, first, body, x=f"float[1,{WIDTH}]"):
    """A loop from `a` to `r` that starts with `first`, and stacks `out`."""
    return parse(f"""(int64 n, {x} x) => ({kind} y, float[] outs)
    <int64 two = {{2}}, int64 zero = {{0}}, int64 last = {{-1}}, int64[2] ones = {{1, 1}},
     int64[2] table = {{{ROWS}, {WIDTH}}}> {{
        first = {first}
        y, outs = Loop(n, , first) <body = b (int64 i, bool c, {kind} a) => (bool d, {kind} r, float[] out) {{
            d = Identity(c)  parity = Mod(i, two)  even = Equal(parity, zero)  {body} }}> }}""")


def on_even_steps(kind, node):
    return f"""If(even) <then_branch = t () => ({kind} u) {{ u = {node} }},
                         else_branch = e () => ({kind} v) {{ v = Identity(a) }}>"""


def on_sequence(body, x="float[1,m]"):
    return looping(SEQUENCE, "SequenceConstruct(x)", body, x)


READ = "p = SequenceAt(a, last)  q = Add(p, x)"
TWICE = f"""Loop(two, , a) <body = inner (int64 j, bool e, {SEQUENCE} s) => (bool f, {SEQUENCE} t) {{
    f = Identity(e)  t = SequenceInsert(s, q) }}>"""
IN_PLACE = {
    "old and new are read together": on_sequence(
        f"{READ}  r = SequenceInsert(a, q)  new = SequenceAt(r, last)  out = Mul(p, new)"
    ),
    "the old is read after a branch": on_sequence(
        f"{READ}  r = {on_even_steps(SEQUENCE, 'SequenceInsert(a, q)')}  out = Neg(p)"
    ),
    "a nested loop": on_sequence(f"{READ}  r = {TWICE}  out = Neg(p)"),
    "an erased item is read later": on_sequence(
        f"{READ}  s = SequenceErase(a)  t = SequenceInsert(s, x)  r = SequenceInsert(t, q)  out = Neg(p)",
        f"float[1,{WIDTH}]",
    ),
    "concat": looping(
        TENSOR, "Identity(x)", "p = Gather(a, last)  q = Add(p, x)  r = Concat<axis=0>(a, q, x) out = Neg(p)"
    ),
    "scatter in a branch": looping(
        TENSOR,
        "Expand(x, table)",
        f"""p = Gather(a, i)  q = Add(p, x)  at = Reshape(i, ones)
        r = {on_even_steps(TENSOR, "ScatterND(a, at, q)")}  out = Neg(p)""",
    ),
}
OTHERS = {
    "insertion in the middle": on_sequence(f"{READ}  r = SequenceInsert(a, q, i)  out = SequenceAt(r, parity)"),
    "two appends to one value": looping(
        TENSOR,
        "Identity(x)",
        """q = Neg(x)  s = Concat<axis=0>(a, x)  t = Concat<axis=0>(a, q)  out = Gather(s, last)
        r = If(even) <then_branch = t () => (float[] u) { u = Identity(s) },
                      else_branch = e () => (float[] v) { v = Identity(t) }>""",
    ),
    "a scatter of its own rows": looping(
        TENSOR,
        "Constant<value = float[3] {1, 2, 3}>()",
        "at = Constant<value_ints = [1, 2, 0]>()  r = ScatterElements(a, at, a)  out = Identity(a)",
    ),
}


def check_runs(model, engines):
    for count in (5, 1, 9):
        feeds = {"n": np.array(count), "x": noise(1, WIDTH)}
        want = onnxruntime_answer(model, feeds)
        for engine in engines:
            assert_same(engine.run(feeds), want)


@pytest.mark.parametrize("name", IN_PLACE | OTHERS)
def test_values(name):
    model = (IN_PLACE | OTHERS)[name]
    check_runs(model, [Interpreted(model), tw.compile(model)])


def test_values_on_a_gpu():
    try:
        present("opencl")
    except tw.ResourceError as error:
        pytest.skip(str(error))
    model = IN_PLACE["the old is read after a branch"]
    check_runs(model, [tw.compile(model, target="opencl")])


def steps_in(block):
    for step in block:
        yield step
        for part in ("body", "then", "otherwise"):
            yield from steps_in(getattr(step, part, ()))


def nodes_in(graph):
    for node in graph.nodes:
        yield node
        for region in node.definition.regions:
            yield from nodes_in(region)


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_iteration_neither_copies_nor_computes_all_that_it_carries(name):
    build = Build(import_model(IN_PLACE[name], TensorReader(None), Request()), parse_target("native", 1))
    (loop,) = [node.definition for node in build.graph.nodes if isinstance(node.definition, Loop)]
    (repeat,) = [step for step in build.host.steps if isinstance(step, steps.HostWhile)]
    lengths = set(symbols_in(kind.shape[0] for kind in loop.results[: loop.carried]))
    lengths.update(size for node in nodes_in(loop.body) if node.definition.regions for size in node.definition.binds)
    written = [step.size for step in steps_in(repeat.body) if isinstance(step, steps.Copy)]
    written += [node.output.size for node in nodes_in(loop.body) if isinstance(node.definition, Kernel)]
    sizes = {size: 1000 * WIDTH if size in lengths else WIDTH for size in symbols_in(written)}
    assert max(substitute(size, sizes).value for size in written) < ROWS * WIDTH


def test_the_gradient_of_a_loop_that_appends():
    text = """(double[1] x) => (double y) <int64 n = {3}, int64[1] last = {-1}> {
        powers = Loop(n, , x) <body = b (int64 i, bool c, double[] a) => (bool d, double[] r) {
            d = Identity(c)  p = Gather(a, last)  q = Mul(p, x)  r = Concat<axis=0>(a, q) }>
        y = ReduceSum<keepdims=0>(powers) }"""
    gradient = tw.compile(tw.grad(tw.from_onnx(parse(text)), "y", wrt=["x"]))
    assert_same(gradient.run({"x": np.array([2.0])}), [np.array([1.0 + 2 * 2 + 3 * 4 + 4 * 8])])


@pytest.mark.parametrize("width", ["1", "m"])
def test_a_sequence_too_long_for_memory_is_refused_before_it_is_counted(width):
    text = f"""(float[1,{width}] x, int64[2] shape) => (float[] y) {{
        e = Expand(x, shape)  s = SplitToSequence(e)  y = ConcatFromSequence<axis=0>(s) }}"""
    with pytest.raises(tw.ResourceError):
        tw.compile(parse(text)).run({"x": noise(1, 1), "shape": np.array([2**50, 1])})
