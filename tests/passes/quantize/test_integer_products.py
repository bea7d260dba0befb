"""Products of integers are exact, on every instruction that can run them."""

import platform
import re

import numpy as np
import pytest
from compiled_graphs import RUNNABLE
from integer_products import codes, products
from reference import Interpreted, parse
from small_network import built, with_weights
from stand_ins import stand_in

import tilewright as tw
from tilewright import target, te
from tilewright.codegen.llvm.machine import features_of
from tilewright.ir.contraction import match_contraction
from tilewright.passes.winograd import integers, rewrite
from tilewright.runtime import host

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="this is not an x86-64 machine")


@pytest.mark.parametrize("processor", ["cpu", *(isa.baseline for isa in RUNNABLE[1:])])
def test_exact(processor):
    products().check(tw.compile(products().model(), target=processor).run(products().feeds))


@on_x86
@pytest.mark.parametrize("processor", ["cascadelake", "alderlake"])
def test_exact_with_vnni(monkeypatch, processor):
    stand_in(monkeypatch, processor)
    products().check(tw.compile(products().model(), target=processor).run(products().feeds))


def test_the_cases_reach_the_instructions_and_winograds_method():
    build = built(products().model(), "haswell")
    assert build.text("schedule").count(".dot(") >= 13 and build.text("graph").count(" >> ") >= 3


def test_exact_with_every_read_checked():
    products().check(tw.compile(products().model(), debug=True).run(products().feeds))


@on_x86
@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("weight", [127, -128])
def test_winograd_at_the_edge_of_its_range(monkeypatch, tile, weight):
    """The data's signs follow the rows of its transform, and the depths lie on each side of the largest that fits."""
    monkeypatch.setattr(rewrite, "_cycles", lambda shape, channels, size, *_: 1 + (size != tile))
    fits = (2**31 >> integers.integer_filter_transform(tile).shift) // (255 * 9 * abs(weight)) // 2 * 2
    for channels, is_used in ((fits, True), (fits + 2, False)):
        model = parse(f"(uint8[2,{channels},6,6] x) => (int32[2,16,4,4] y) {{ y = ConvInteger(x, w) }}")
        with_weights(model, w=np.int8(np.full((16, channels, 3, 3), weight) * (np.arange(16) > 0)[:, None, None, None]))
        x = np.full((2, channels, 6, 6), 255, np.uint8)
        x[1] *= np.uint8(np.outer(*[[1, 1, -1, -1, 1, 1]] * 2) > 0)
        compiled = tw.compile(model, target="x86-64")
        assert (f"int16[{tile + 2}, {tile + 2}, " in compiled.source("graph")) == is_used
        np.testing.assert_array_equal(compiled(x), Interpreted(model).run({"x": x})[0])


def quantized_network(limit=127):
    model = parse(
        """(float[1,16,6,6] x) => (float[1,24,6,6] y) <float step = {0.05}, uint8 zero = {120}, uint8 none = {0}> {
            q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
            f = DequantizeLinear<axis=0>(filters, scales)  c = Conv(d, f, bias)
            r = QuantizeLinear(c, step, zero)  e = DequantizeLinear(r, step, zero)  a = Relu(e)
            s = QuantizeLinear(a, step, none)  y = DequantizeLinear(s, step, none) }""",
        21,
    )
    rng = np.random.default_rng(0)
    scales, bias = np.float32(rng.uniform(1e-3, 1e-2, (2, 24)))
    return with_weights(model, filters=codes(rng, np.int8, 24, 16, 1, 1, limit=limit), scales=scales, bias=bias)


def test_quantized_floats_run_on_integers_and_are_requantized_in_the_same_kernel():
    x, model = np.float32(np.random.default_rng(1).normal(size=(1, 16, 6, 6)) * 3), tw.compile(quantized_network())
    steps = np.abs(model(x) - Interpreted(quantized_network()).run({"x": x})[0]) / 0.05
    assert steps.max() < 1.01 and (steps > 0.5).mean() < 0.01
    assert re.search(r"add= int32\(.*\n.* = min\(max\(round\([^/\n]*$", model.source("graph"), re.MULTILINE)


@pytest.mark.parametrize(
    ("processor", "limit", "instruction", "extensions"),
    [
        ("cascadelake", 127, r"vpdpbusd.*%zmm", ("avx512vnni",)),
        ("alderlake", 127, r"\{vex\}\s+vpdpbusd.*%ymm", ("avxvnni",)),
        ("skylake-avx512", 127, r"vpmaddwd.*%zmm", ()),
        ("skylake-avx512", 64, r"vpmaddubsw.*%zmm", ()),
        ("haswell", 65, r"vpmaddwd.*%ymm", ()),
        ("haswell", 64, r"vpmaddubsw.*%ymm", ()),
        ("x86-64", 64, r"\spmaddwd", ()),
        ("sapphirerapids", 127, r"tdpbusd", ("amx-int8",)),
        ("neoverse-v1", 127, r"smmla", ("i8mm",)),
        ("apple-m2", 127, r"sdot", ("dotprod",)),
        ("neoverse-n1", 127, r"sdot", ("dotprod",)),
        ("cortex-a53", 127, r"smlal", ()),
    ],
)
def test_each_processor_gets_its_instruction(processor, limit, instruction, extensions):
    build = built(quantized_network(limit), processor)
    assert re.search(instruction, build.text("asm")) and features_of(build.modules) == extensions
    assert ("pmaddubsw" in build.text("asm")) == ("pmaddubsw" in instruction)


@on_x86
def test_only_code_that_uses_an_extension_needs_it(monkeypatch, tmp_path):
    if target.AVX2 not in RUNNABLE:
        pytest.skip("this processor lacks AVX2")
    monkeypatch.setattr(host, "host_extensions", tuple)
    x = np.ones((1, 16, 6, 6), np.float32)
    assert tw.compile(parse("(float[1,16,6,6] x) => (float[] y) { y = Neg(x) }"), target="alderlake")(x).max() == -1
    model = tw.compile(quantized_network(), target="alderlake")
    model.save(tmp_path / "one.twm")
    for use in (lambda: model(x), lambda: tw.load(tmp_path / "one.twm")):
        with pytest.raises(tw.ResourceError, match="lacks avxvnni"):
            use()
    model.save(tmp_path / "both.twm", ["alderlake", "haswell"])
    without = tw.compile(quantized_network(), target="haswell")
    np.testing.assert_array_equal(tw.load(tmp_path / "both.twm")(x), without(x))


@pytest.mark.parametrize(("depth", "count"), [(24, 2), (24, 4), (23, 2)])
def test_the_dot_step_by_hand(depth, count):
    """Only whole pairs have an instruction for these types, and any other marked loop is unrolled."""
    a, b = te.placeholder((5, depth), "int16", "a"), te.placeholder((depth, 12), "int16", "b")
    k = te.reduce_axis(depth)
    c = te.compute(
        (5, 12), lambda i, j: te.sum(te.cast(a[i, k], "int32") * te.cast(b[k, j], "int32"), axis=k), name="c"
    )
    s = te.Schedule(graph := te.graph([a, b], [c]))
    (i, j), (outer, steps) = s[c].axes, s[c].split(*s[c].reduce_axes, count)
    packed = s[c].cache_read(b)
    rows, neighbours = packed.split(packed.axes[0], count)
    packed.store_as(rows, packed.axes[1], neighbours)
    s[c].reorder(i, outer, steps, j)
    s[c].dot(steps)
    s[c].vectorize(j)
    with pytest.raises(tw.ScheduleError, match="not the loop of a sum"):
        s[c].dot(i)
    x, y = (codes(np.random.default_rng(0), np.int16, *t.shape) for t in (a, b))
    np.testing.assert_array_equal(tw.compile(graph, schedule=s)(x, y), np.int32(x) @ np.int32(y))
    assembly = tw.compile(graph, schedule=s, target="haswell").source("llvm")
    assert ("pmadd.wd" in assembly) == ((depth, count) == (24, 2))


@pytest.mark.parametrize(("block", "is_narrow"), [(0, True), (32, True), (40, False)])
def test_float_data_reads_quantized_weights_as_bytes(block, is_narrow):
    attributes = f"axis=0, block_size={block}" if block else "axis=1"
    body = f"w = DequantizeLinear<{attributes}>(q, scale, zero)  y = MatMul(x, w)"
    model = parse(f"(float[n,96] x) => (float[n,21] y) {{ {body} }}", 21)
    rng, shape = np.random.default_rng(0), (-(-96 // block), 21) if block else (21,)
    q, zero = (np.uint8(rng.integers(16, size=size)) for size in ((96, 21), shape))
    compiled = tw.compile(with_weights(model, q=q, scale=np.float32(rng.random(shape)), zero=zero))
    assert ("float32[96, 21] = constant" not in compiled.source("graph")) == is_narrow
    for rows in (1, 13):
        x = np.float32(rng.normal(size=(rows, 96)))
        np.testing.assert_allclose(compiled(x), Interpreted(model).run({"x": x})[0], atol=1e-4)


def test_a_cast_that_changes_values_is_not_looked_through():
    w = codes(np.random.default_rng(0), np.int8, 20, 9)
    model = parse("(float[3,20] x) => (float[3,9] y) { u = Cast<to=12>(w)  v = Cast<to=1>(u)  y = MatMul(x, v) }")
    got = tw.compile(with_weights(model, w=w))(np.eye(3, 20, dtype=np.float32))
    np.testing.assert_array_equal(got, np.float32(w[:3].astype(np.uint32)))


def test_a_product_may_truncate_dequantized_operands():
    a, b, k = te.placeholder((3, 20), "int8", "a"), te.placeholder((20, 5), "int8", "b"), te.reduce_axis(20)
    p, q = (te.compute(t.shape, lambda i, j, t=t: te.cast(t[i, j], "float32") * 0.25) for t in (a, b))
    c = te.compute((3, 5), lambda i, j: te.sum(te.cast(p[i, k], "int32") * te.cast(q[k, j], "int32"), axis=k))
    x, y = (codes(np.random.default_rng(0), np.int8, *t.shape) for t in (a, b))
    np.testing.assert_array_equal(tw.compile(te.graph([a, b], [c]))(x, y), np.int32(x / 4) @ np.int32(y / 4))


def test_a_difference_of_requantized_bytes_wraps():
    model = parse("""(int8[3,20] x) => (float[3,9] y) <float s = {0.0625}, float z = {100}, uint8 zero = {100}> {
        a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  p = MatMul(a, b)  r = Round(p)
        shifted = Add(r, z)  code = Cast<to=2>(shifted)  d = Sub(code, zero)  y = Cast<to=1>(d) }""")
    rng = np.random.default_rng(0)
    model, x = with_weights(model, w=np.int8(rng.integers(-20, 20, (20, 9)))), codes(rng, np.int8, 3, 20)
    np.testing.assert_array_equal(tw.compile(model)(x), Interpreted(model).run({"x": x})[0])


@pytest.mark.parametrize("processor", ["haswell", "cascadelake", "neoverse-n1"])
@pytest.mark.parametrize("side", [1, 3])
def test_a_quantised_convolution_is_matched_as_a_contraction_few_times(side, processor):
    node = f"QLinearConv<pads={[side // 2] * 4}>(x, s, z, w, s, wz, s, z)"
    model = parse(
        f"(uint8[1,64,28,28] x) => (uint8[] y) <float s={{0.1}}, uint8 z={{3}}, int8 wz={{0}}> {{ y = {node} }}"
    )
    with_weights(model, w=codes(np.random.default_rng(0), np.int8, 64, 64, side, side))
    match_contraction.cache_clear()
    assert built(model, processor).schedules
    assert 1 <= match_contraction.cache_info().misses <= 5
