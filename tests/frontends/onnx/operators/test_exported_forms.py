"""Forms that exporters write and ONNX Runtime runs, though ONNX's own text does not describe them."""

import numpy as np
import pytest
from operator_checks import check, check_refused
from reference import parse
from small_models import model, noise

from tilewright.errors import InputError


def test_stft_of_a_signal_without_an_axis_for_its_parts():
    feeds = {"x": noise(2, 11), "step": np.array(3), "window": noise(4)}
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(feeds["x"], 4, axis=1)[:, ::3] * feeds["window"])
    want = np.stack([spectra.real, spectra.imag], -1).astype(np.float32)
    check(model("y = STFT(x, step, window)", feeds), feeds, [want], dynamic_sizes=False)


JOINED = "(float[a,b] x, float[c,d] z) => (float[e,f] y) { y = Concat <axis = 1> (x, z) }"


@pytest.mark.parametrize(
    ("first", "second", "joined"), [((1, 0), (3, 2), (3, 2)), ((3, 2), (5, 0), (3, 2)), ((1, 0), (3, 0), (1, 0))]
)
def test_an_empty_part_of_a_concat_may_have_other_sizes(first, second, joined):
    feeds = {"x": noise(*first), "z": noise(*second)}
    check(JOINED, feeds, [noise(*joined)], dynamic_sizes=False)
    check(model("y = Concat <axis = 1> (x, z)", feeds), feeds, [noise(*joined)], dynamic_sizes=False)


def test_parts_that_have_a_length_must_agree():
    check_refused(JOINED, {"x": noise(0, 1), "z": noise(3, 2)}, InputError, "along axis 0 must agree")


@pytest.mark.parametrize(
    ("node", "want"),
    [
        (
            """Loop(n, , x) <body = b (int64 i, bool go, float[2] v, float k) => (bool d, float[2] w) <float k = {3}>
            { d = Identity(go) w = Mul(v, k) }>""",
            [9, 18],
        ),
        (
            """Scan(x) <num_scan_inputs = 1, body = b (float v, float k) => (float w) <float k = {3}>
            { w = Mul(v, k) }>""",
            [3, 6],
        ),
        (
            """If(c) <then_branch = t (float k) => (float[2] w) <float k = {3}> { w = Mul(x, k) },
            else_branch = e () => (float[2] w) { w = Neg(x) }>""",
            [3, 6],
        ),
    ],
)
def test_a_subgraph_lists_its_initializers_as_inputs(node, want):
    old = parse(f"(int64 n, bool c, float[2] x) => (float[2] y) {{ y = {node} }}", 9)
    old.ir_version = 3
    check(
        old, {"n": np.array(2), "c": np.array(True), "x": np.float32([1, 2])}, [np.float32(want)], dynamic_sizes=False
    )


def test_a_loop_counter_of_shape_one_slices_out_the_bounds_of_a_slice():
    text = """(float[2,3] x, int64[k] order, int64 n) => (float[k,1,3] y) <int64[1] one = {1}, int64[1] axes = {0}> {
        y = Loop(n, "") <body = b (int64[1] i, bool go) => (bool d, float[1,3] row) {
            d = Identity(go)  next = Add(i, one)  start = Slice(order, i, next)
            end = Add(start, one)  row = Slice(x, start, end, axes) }> }"""
    feeds = {"x": noise(2, 3), "order": np.array([1, 1, 0]), "n": np.array(3)}
    check(text, feeds, [feeds["x"][feeds["order"], None]], dynamic_sizes=False)
    check_refused(text, feeds | {"n": np.array(4)}, InputError, "Slice node 'row'")
