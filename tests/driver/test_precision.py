"""The option `precision`, and the report of what it costs."""

import platform

import ml_dtypes
import numpy as np
import pytest
from reference import parse
from small_network import built, with_weights
from stand_ins import stand_in

import tilewright as tw
from tilewright import te
from tilewright.runtime.targets import parse_target

pytestmark = pytest.mark.long

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


FIRST, SECOND, TOKENS = normal(50, 64) / 7, normal(64, 19) / 8, normal(2, 9, 50)
FILTERS = {"stem": normal(16, 3, 3, 3) / 5, "wide": normal(24, 16, 3, 3) / 12, "narrow": normal(8, 24, 1, 1) / 5}
IMAGES = [{"x": normal(1, 3, 12, 12)} for _ in range(9)]


def products(second=SECOND):
    model = parse("""(float[batch,9,50] x) => (float[batch,9,19] y) {
        [first] h = MatMul(x, a)  r = Relu(h)  [second] y = MatMul(r, b) }""")
    return with_weights(model, a=FIRST, b=second)


def convolutions():
    model = parse("""(float[1,3,12,12] x) => (float[1,8,10,10] y) {
        [stem] a = Conv(x, stem)  b = Relu(a)  [wide] c = Conv<pads=[1,1,1,1]>(b, wide)
        [narrow] y = Conv(c, narrow) }""")
    return with_weights(model, **FILTERS)


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def rounded(x):
    return np.float32(x.astype(ml_dtypes.bfloat16))


def test_bf16_rounds_weights_and_halves_them():
    model = tw.compile(products(), precision="bf16", target="x86-64" if platform.machine() == "x86_64" else "cpu")
    want = np.maximum(TOKENS @ rounded(FIRST), 0) @ rounded(SECOND)
    assert distance(model(TOKENS), want) < 1e-6 < distance(tw.compile(products())(TOKENS), want)
    assert "bfloat16[50, 64]" in model.source("graph")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not an x86-64 machine")
def test_bf16_with_its_instruction_rounds_the_data_too(monkeypatch):
    assert "vdpbf16ps" in tw.compile(products(), precision="bf16", target="znver4").source("asm")
    stand_in(monkeypatch, "znver4")
    model = tw.compile(products(), precision="bf16", target="znver4", outputs=["h"])
    assert distance(model(TOKENS), rounded(TOKENS) @ rounded(FIRST)) < 1e-6


@pytest.mark.parametrize(("processor", "slow"), [("cooperlake", "vdpbf16ps"), ("apple-m2", "bfmmla")])
def test_bf16_does_without_an_instruction_that_is_no_faster_than_float32(processor, slow):
    assert slow in map(str, parse_target(processor).intrinsics)
    assert slow not in tw.compile(products(), precision="bf16", target=processor).source("asm")


def test_int8_products_scale_each_row_as_it_comes():
    x = TOKENS * np.float32(10.0 ** np.arange(-4, 5))[:, None]
    x[1, 3] = 0
    got, want = tw.compile(products(), precision="int8")(x), tw.compile(products())(x)
    assert not got[1, 3].any()
    assert all(1e-4 < distance(got[0, n], want[0, n]) < 0.04 for n in range(9))
    x[0, 0, 0] = np.nan
    assert np.isnan(tw.compile(products(), precision="int8")(x)).any(2).sum() == 1


def test_int8_convolutions_take_calibration():
    want = tw.compile(convolutions()).run(IMAGES[0])[0]
    with pytest.warns(UserWarning, match="convolutions stay in float32"):
        uncalibrated = tw.compile(convolutions(), precision="int8")
    with pytest.warns(UserWarning):
        assert [layer.name for layer in uncalibrated.accuracy(IMAGES[0]).layers] == ["narrow"]
    model = tw.compile(convolutions(), precision="int8", calibration=IMAGES[1:])
    assert 1e-3 < distance(model.run(IMAGES[0])[0], want) < 0.03
    assert {layer.name for layer in model.accuracy().layers} == {"wide", "narrow"}


def test_calibration_takes_the_mean_error_out_of_rounded_weights():
    feeds = [{"x": 50 + normal(2, 9, 50) / 10} for _ in range(3)]
    feeds[0]["x"][..., 0] = feeds[1]["x"][..., 0] = feeds[2]["x"][..., 0] = 0
    models = (tw.compile(products(), precision="int8", calibration=c, outputs=["h"]) for c in (None, feeds[1:]))
    without, corrected = (
        np.abs((model.run(feeds[0])[0] - feeds[0]["x"] @ FIRST).mean((0, 1))).mean() for model in models
    )
    assert corrected < without / 3


@pytest.mark.parametrize(("loudness", "lowered"), [(1000, {"large"}), (0.001, {"large", "small"})])
def test_calibration_spares_a_cheap_layer_if_it_causes_much_of_the_error(loudness, lowered):
    source = parse("""(float[2,9,50] x) => (float[2,9,514] y) {
        [large] p = MatMul(x, a)  [small] q = MatMul(x, b)  y = Concat<axis=2>(p, q) }""")
    source = with_weights(source, a=np.tile(FIRST, 8), b=FIRST[:, :2] * np.float32(loudness))
    model = tw.compile(source, precision="int8", calibration=[{"x": TOKENS}])
    assert {layer.name for layer in model.accuracy().layers} == lowered
    assert (distance(model(TOKENS)[..., 512:], TOKENS @ FIRST[:, :2] * loudness) < 1e-5) == ("small" not in lowered)


def test_other_calibration_is_another_entry_of_the_cache():
    quiet, usual = ([{"x": IMAGES[0]["x"] * np.float32(scale)}] for scale in (0.01, 1))
    errors = [
        tw.compile(convolutions(), precision="int8", calibration=c).accuracy(usual).outputs["y"] for c in (quiet, usual)
    ]
    assert errors[0] > 0.5 > 0.03 > errors[1]


def test_accuracy_is_the_true_error_and_blames_the_right_layer():
    lopsided = SECOND.copy()
    lopsided[0] = 40  # a weight that makes its column's step coarse, on data that is always zero
    graph = products(lopsided)
    graph.graph.initializer[0].raw_data = np.where(np.arange(64) == 0, np.float32(0), FIRST).tobytes()
    model = tw.compile(graph, precision="int8")
    report = model.accuracy({"x": TOKENS})
    assert report.outputs == {"y": pytest.approx(distance(model(TOKENS), tw.compile(graph)(TOKENS)), rel=1e-3)}
    assert [layer.name for layer in report.layers] == ["second", "first"]
    assert report.layers[0].error == pytest.approx(report.outputs["y"], rel=0.05)
    assert "100% from MatMul node 'second'" in str(report)


def test_float32_lowers_nothing_on_any_processor():
    assert not built(products(), "sapphirerapids").executable().extensions


def test_a_lower_precision_tunes_and_saves(tmp_path):
    result = tw.tune(products(), {"x": TOKENS.shape}, precision="int8", trials=6, records=tmp_path / "records.jsonl")
    assert (result.trials, result.invalid) == (6, 0)
    result.compile().save(tmp_path / "model.twm")
    assert distance(tw.load(tmp_path / "model.twm")(TOKENS), tw.compile(products(), precision="int8")(TOKENS)) < 2e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int2"}, "one of f32, bf16, f16, int8, int4, not 'int2'"),
        ({"calibration": IMAGES}, "calibration is for the precision int8"),
        ({"precision": "int8", "calibration": []}, "one or more feeds"),
        ({"precision": "int8", "calibration": [IMAGES[0]["x"]]}, "each a dict"),
        ({"precision": "int8", "calibration": [{"image": IMAGES[0]["x"]}]}, "in the calibration feeds.*'image'"),
        ({"precision": "int8", "calibration": [{"x": IMAGES[0]["x"] * np.nan}]}, "no finite range.*'wide'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(convolutions(), **options)


def test_a_padded_pointwise_convolution_reads_no_step_outside_the_data():
    model = parse("(float[1,24,3,4] x) => (float[1,8,5,6] y) { y = Conv<pads=[1,1,1,1]>(x, w) }")
    with_weights(model, w=FILTERS["narrow"])
    x = normal(1, 24, 3, 4)
    got = tw.compile(model, precision="int8", debug=True)(x)
    assert distance(got, tw.compile(model)(x)) < 0.03 and not got[..., 0, :].any()


def test_a_window_that_does_not_overlap_the_next_is_calibrated_too():
    model = parse("(float[1,16,6,6] x) => (float[1,24,2,2] y) { y = Conv<strides=[3,3]>(x, w) }")
    with_weights(model, w=FILTERS["wide"])
    feeds = {"x": normal(1, 16, 6, 6)}
    lowered = tw.compile(model, precision="int8", calibration=iter([feeds]))
    assert "add= int32(" in lowered.source("graph") and lowered.accuracy().outputs["y"] < 0.03


@pytest.mark.parametrize(("channels", "dtype"), [(60, "float32"), (50, "float64"), (50, "int32")])
def test_sums_of_some_channels_or_in_other_types_are_left_alone(channels, dtype):
    w = tw.from_onnx(with_weights(parse("() => (float[50,64] y) { y = Identity(w) }"), w=FIRST * 20))()
    x, k = te.placeholder((3, channels), name="x"), te.reduce_axis(50)
    y = te.compute((3, 64), lambda i, j: te.sum(te.cast(x[i, k], dtype) * te.cast(w[k, j], dtype), axis=k))
    graph, feeds = te.graph([x], [y]), {"x": np.resize(TOKENS, (3, channels))}
    got = tw.compile(graph, precision="int8", calibration=[feeds]).run(feeds)[0]
    assert distance(got, feeds["x"][:, :50].astype(dtype) @ (FIRST * 20).astype(dtype)) < 1e-6


def test_calibration_and_accuracy_take_feeds_that_override_a_stored_default():
    source = parse("(float[2,9,50] x, float[50] gain) => (float[2,9,64] y) { h = Mul(x, gain)  y = MatMul(h, a) }")
    feeds = {"x": TOKENS, "gain": np.full(50, 3, np.float32)}
    source = with_weights(source, gain=np.ones(50, np.float32), a=FIRST)
    model = tw.compile(source, precision="int8", calibration=[feeds])
    assert 1e-4 < distance(model(TOKENS), TOKENS @ FIRST) < 0.03
    error = distance(model.run(feeds)[0], 3 * TOKENS @ FIRST)
    assert error < 0.03 and model.accuracy(feeds).outputs == {"y": pytest.approx(error, rel=1e-2)}
