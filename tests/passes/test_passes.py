"""What each graph pass does to the structure of a graph."""

import numpy as np
import onnx
import pytest
from onnx_cases import assert_same
from reference import Interpreted, parse
from small_models import noise

import tilewright as tw
from tilewright.driver.build import Build
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import walk
from tilewright.ir.kernel import Kernel
from tilewright.ir.reducer import SUM
from tilewright.passes.simplify import FREE_GROWTH, simplify
from tilewright.runtime.targets import parse_target


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def imported(model):
    return import_model(model, TensorReader(None), Request())


def built(model):
    return Build(imported(model), parse_target("haswell", 2))


def definitions(graph, kind):
    return [node.definition for node in graph.nodes if isinstance(node.definition, kind)]


def stages(model):
    """The computes that remain after all the passes, however they are grouped."""
    return [compute for kernel in definitions(built(model).graph, Kernel) for _, compute in kernel.stages]


def weights(graph):
    return [node.output.array for node in graph.nodes if node.outputs and node.outputs[0].array is not None]


def operations(compute):
    return {e.op for e in walk(compute.body)}


def assert_keeps_meaning(model, **feeds):
    assert_same(tw.compile(model).run(feeds), Interpreted(model).run(feeds), atol=1e-4)


def test_constants_are_folded():
    a, b = noise(9, 20), noise(20, 7)
    text = "(float[7,9] x) => (float[] y) { p = MatMul(a, b) t = Transpose(p) r = Relu(t) y = Add(x, r) }"
    graph = simplify(imported(with_weights(text, a=a, b=b)).graph)
    assert len(definitions(graph, Compute)) == 1
    assert_same(weights(graph), [np.maximum(a @ b, 0).T], atol=1e-5)


@pytest.mark.parametrize(("side", "folds"), [(100, True), (2000, False)])
def test_folding_does_not_make_large_weights_from_small_ones(side, folds):
    model = with_weights("() => (float[] y) { y = Add(a, b) }", a=noise(side, 1), b=noise(side))
    assert (side * side <= FREE_GROWTH) == folds
    assert [x.size for x in weights(built(model).graph)] == ([side * side] if folds else [side, side])


def test_a_uniform_weight_becomes_an_immediate():
    model = with_weights("(float[500] x) => (float[] y) { y = Mul(x, w) }", w=np.full(500, 3, np.float32))
    assert weights(built(model).graph) == []


def test_a_failure_is_not_folded_but_left_to_the_run():
    text = "() => (int32[] y) { y = Div(a, b) }"
    model = tw.compile(with_weights(text, a=np.ones(100, np.int32), b=np.arange(100, dtype=np.int32)))
    with pytest.raises(tw.InputError, match="Div"):
        model.run({})


def test_shape_arithmetic_vanishes():
    text = """(float[n,m,12] x) => (float[] y) { s = Shape(x) a = Gather(s, first) b = Gather(s, second)
        rows = Mul(a, b) row = Unsqueeze(rows, axes) shape = Concat<axis=0>(row, rest)
        r = Reshape<allowzero=1>(x, shape) y = Relu(r) }"""
    model = with_weights(text, first=np.int64(0), second=np.int64(1), axes=np.int64([0]), rest=np.int64([3, -1]))
    graph = built(model).graph
    assert len(stages(model)) == 1
    assert {t.dtype.name for node in graph.nodes for t in node.outputs} == {"float32"}
    n, m, _ = graph.inputs[0].shape
    assert graph.outputs[0].shape == (n * m, 3, 4)


def test_common_subexpressions_are_shared():
    text = """(float[8,8] x) => (float[] y, float[] z) { a = MatMul(x, x) b = MatMul(x, x) y = Tanh(a) z = Tanh(b) }"""
    graph = simplify(imported(parse(text)).graph)
    assert len(definitions(graph, Compute)) == 2
    assert graph.outputs[0] is graph.outputs[1]


def test_dead_code_goes_with_its_weights():
    text = """(float[4,30] x) => (float[] y) { unused = MatMul(x, w) measured = MatMul(x, w) s = Shape(measured)
        f = Cast<to=1>(s) y = Add(f, f) }"""
    graph = built(with_weights(text, w=noise(30, 50))).graph
    assert definitions(graph, Kernel) == []
    assert_same(weights(graph), [np.float32([8, 100])])


def test_a_chain_of_elementwise_nodes_stores_only_its_result():
    text = "(float[40,50] x) => (float[] y) { a = Tanh(x) b = Neg(a) c = Sigmoid(a) d = Mul(b, c) y = Add(d, x) }"
    assert len(stages(parse(text))) == 1


def normalized_convolution(outputs):
    text = f"(float[1,4,9,9] x) => ({outputs}) {{ c = Conv(x, w, bias) y = BatchNormalization(c, g, b, mean, v) }}"
    g, b, mean, bias, v = noise(5, 12)
    return with_weights(text, w=noise(12, 4, 2, 2), bias=bias, g=g, b=b, mean=mean, v=v * v + 1)


def test_batch_norm_is_folded_into_the_weights():
    model = normalized_convolution("float[] y")
    assert sorted(x.size for x in weights(built(model).graph)) == [12, 12 * 4 * 2 * 2]
    assert not any({"mul", "div"} & operations(stage) for stage in stages(model) if not stage.reducer)
    assert_keeps_meaning(model, x=noise(1, 4, 9, 9))


def test_batch_norm_leaves_weights_alone_if_the_plain_result_is_needed():
    assert_keeps_meaning(normalized_convolution("float[] y, float[] c"), x=noise(1, 4, 9, 9))


def test_transposes_cancel():
    text = """(float[3,5,70] x) => (float[] y) { a = Transpose<perm=[2,0,1]>(x) b = Tanh(a)
        y = Transpose<perm=[1,2,0]>(b) }"""
    assert stages(parse(text)) == stages(parse("(float[3,5,70] x) => (float[] y) { y = Tanh(x) }"))


def test_a_transpose_becomes_the_strides_of_a_product():
    text = "(float[20,30] a, float[20,40] b) => (float[] y) { t = Transpose(a) y = MatMul(t, b) }"
    assert [stage.reducer for stage in stages(parse(text))] == [SUM]


def convolutions(count):
    layers = " ".join(f"c{n} = Conv(x{n}, w{n}) x{n + 1} = Relu(c{n})" for n in range(count))
    filters = {f"w{n}": noise(count, 8, 8, 2, 2)[n] / 4 for n in range(count)}
    return with_weights(f"(float[1,8,12,12] x0) => (float[] x{count}) {{ {layers} }}", **filters)


def test_no_copy_changes_the_layout_between_convolutions():
    model = convolutions(4)
    found = stages(model)
    sums = [n for n, stage in enumerate(found) if stage.reducer]
    assert len(sums) == 4
    assert [operations(stage) >= {"max"} for stage in found[sums[0] : sums[-1]] if not stage.reducer] == [True] * 3
    assert all(found[n].shape[-1] == 8 for n in sums)
    assert_keeps_meaning(model, x0=noise(1, 8, 12, 12))


def test_decomposed_gelu_is_the_epilogue_of_a_product():
    text = """(float[50,64] x) => (float[] y) <float root = {1.41421356}, float one = {1}, float half = {0.5}> {
        p = MatMul(x, w) h = Add(p, b) d = Div(h, root) e = Erf(d) s = Add(e, one) m = Mul(h, s) y = Mul(m, half) }"""
    (kernel,) = definitions(built(with_weights(text, w=noise(64, 96), b=noise(96))).graph, Kernel)
    (_, product), (_, epilogue) = kernel.stages
    assert (product.reducer, epilogue.reducer) == (SUM, None)
    assert "erf" in operations(epilogue)


def layers(count):
    """Each layer is an output, so that the cost model cannot group them unevenly."""
    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(p{n})" for n in range(count))
    outputs = ", ".join(f"float[] x{n + 1}" for n in range(count))
    matrices = {f"w{n}": w for n, w in enumerate(noise(count, 32, 32))}
    return with_weights(f"(float[16,32] x0) => ({outputs}) {{ {nodes} }}", **matrices)


def test_equal_layers_share_one_kernel():
    build = built(layers(6))
    assert len([site for site in build.host.sites if site.kernel]) == 6
    assert len(build.library.entries) == 1


@pytest.mark.parametrize("rows", ["64", "n"])
def test_the_plan_reuses_memory(rows):
    def plan(count):  # of running sums, which are never fused
        nodes = " ".join(f"x{n + 1} = CumSum(x{n}, axis)" for n in range(count))
        text = f"(float[{rows},256] x0) => (float[] x{count}) {{ {nodes} }}"
        memory = built(with_weights(text, axis=np.int64(1))).host.memory
        return memory.arena_bytes, memory.block_count

    assert plan(1) < plan(4) == plan(20)


def test_a_product_that_is_sliced_far_apart_is_not_repeated_for_each_head():
    text = """(float[32,768] x) => (float[12,32,64] y) <int64[3] heads = {32,12,64}, float half = {0.5}> {
        all = MatMul(x, w)  a, b, c = Split<axis=1, num_outputs=3>(all)
        q = Reshape(a, heads)  k = Reshape(b, heads)  v = Reshape(c, heads)  qq = Mul(q, half)  kk = Mul(k, half)
        scores = Einsum<equation="ihd,jhd->hij">(qq, kk)  p = Softmax(scores)
        y = Einsum<equation="hij,jhd->hid">(p, v) }"""
    build = built(with_weights(text, w=noise(768, 2304)))
    build.text("schedule")
    kernels = [entry.definition for entry in build.library.entries]
    assert [len(kernel.stages) for kernel in kernels if kernel.stages[0][0].shape == (32, 2304)] == [1]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("attributes", "passes"),
    [
        ("kernel_shape=[5,7,6], pads=[2,3,0,1,3,2]", [(6,), (7,), (5,)]),
        ("kernel_shape=[1,9,9], strides=[1,2,2], dilations=[1,1,2]", [(9,), (9,)]),
        ("kernel_shape=[1,3,3]", [(3, 3)]),
        ("kernel_shape=[1,6,6], strides=[1,6,6]", [(6, 6)]),
    ],
)
def test_a_large_window_that_overlaps_its_neighbours_is_taken_an_axis_at_a_time(pool, attributes, passes):
    model = parse(f"(float[1,2,12,30,40] x) => (float[] y) {{ y = {pool}<{attributes}>(x) }}", 19)
    assert [compute.reduce_shape for compute in stages(model) if compute.reducer and compute.loads] == passes
    feeds = {"x": noise(1, 2, 12, 30, 40)}
    feeds["x"][0, 1, 5, 6, 8] = np.nan
    assert_same(tw.compile(model).run(feeds), Interpreted(model).run(feeds), 1e-4, 1e-5)


def test_points_that_data_picks_are_read_with_their_channels_innermost():
    model = parse("(float[1,12,9,11] x, float[1,10,13,2] g) => (float[] y) { y = GridSample(x, g) }")
    assert (10, 13, 12) in [compute.shape for compute in stages(model)]
    feeds = {"x": noise(1, 12, 9, 11), "g": noise(1, 10, 13, 2)}
    assert_same(tw.compile(model).run(feeds), Interpreted(model).run(feeds), 1e-4, 1e-5)


def test_a_time_major_product_joins_its_steps_and_its_batch():
    """Otherwise a batch of one would leave each register tile a single row. This is how stacked LSTMs read."""
    weights = noise(256, 24)
    text = """(float[t,2,n,128] x) => (float[] y) <int64[3] flat = {0, 0, 256}> {
        pairs = Transpose<perm=[0,2,1,3]>(x)  rows = Reshape(pairs, flat)  y = MatMul(rows, w) }"""
    compiled = tw.compile(with_weights(text, w=weights), typical={"n": 1, "t": 50})
    assert "// n" in compiled.source("graph")
    for steps, batch in [(21, 1), (7, 3), (1, 19), (4, 0)]:
        x = noise(steps, 2, batch, 128)
        want = x.transpose(0, 2, 1, 3).reshape(steps, batch, 256) @ weights
        np.testing.assert_allclose(compiled(x), want, atol=1e-3)
