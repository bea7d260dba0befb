"""Resizing, sampling, and pools over regions."""

import numpy as np
import pytest
from operator_checks import check, check_refused
from reference import parse
from small_models import model, noise

from tilewright.errors import InputError, ModelError
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("node", "scales", "opset"),
    [
        ('Upsample<mode="linear", scales=[1.0,1.0,1.5,2.0]>(x)', (), 7),
        ("Resize(x, s)", (1, 1, 0.6, 1.7), 10),
        ("Resize(x, , s)", (1, 1, 3, 0.7), 13),
        ('Resize<nearest_mode="floor">(x, , s)', (1, 1, 2, 3), 13),
        ('Resize<mode="cubic", exclude_outside=1>(x, , s)', (1, 1, 1.5, 0.5), 13),
        ('Resize<mode="linear", antialias=1, axes=[3,2]>(x, , s)', (0.3, 0.5), 18),
    ],
)
def test_resize_by_scales(node, scales, opset):
    feeds = {"x": noise(1, 2, 5, 10)} | ({"s": floats(*scales)} if scales else {})
    check(model(f"y = {node}", feeds), feeds, opset=opset)


def test_crop_beyond_the_data():
    feeds = {"x": noise(4, 5), "roi": floats(-0.3, 0.2, 0.9, 1.4), "sizes": np.array([3, 6])}
    node = 'y = Resize<coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0>(x, roi, , sizes)'
    check(model(node, feeds), feeds)


def test_resize_keeps_nan_in_its_row():
    feeds = {"x": floats([1, 3], [np.nan, 0]), "s": floats(1, 2)}
    want = floats([1, 1.5, 2.5, 3], [np.nan] * 3 + [0])
    check(model('y = Resize<mode="linear">(x, , s)', feeds), feeds, [want])


def test_resize_of_an_empty_batch():
    feeds = {"x": noise(0, 3), "sizes": np.array([0, 5])}
    check(model('y = Resize<mode="linear">(x, , , sizes)', feeds), feeds, [noise(0, 5)])


def test_whole_factor_needs_no_table():
    text = "(float[n,h] x) => (float[] y) <float[2] s = {1,3}> { y = Resize(x, , s) }"
    graph = import_model(parse(text), TensorReader(None), Request()).graph
    assert graph.outputs[0].node.inputs == graph.inputs


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("nearest", "reflection", 0), ("linear", "reflection", 1), ("linear", "border", 0), ("cubic", "zeros", 1)],
)
def test_grid_sample_far_outside(mode, padding, corners):
    feeds = {"x": noise(2, 2, 3, 4), "grid": 2 * noise(2, 3, 5, 2)}
    node = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)'
    check(model(node, feeds), feeds, opset=20)


def test_grid_sample_pads_with_zero_beside_infinity():
    feeds = {"x": floats([[np.inf, 1]]), "grid": floats([[-5], [-1e30], [1e30]])}
    check(model("y = GridSample(x, grid)", feeds), feeds, [floats([[0, 0, 0]])], opset=20)


BOXES = floats([0.5, 1, 9, 7], [-4, -3, 3, 14], [2, 2, 2, 2])


@pytest.mark.parametrize(
    ("attributes", "opset"), [("sampling_ratio=2", 10), ("sampling_ratio=0", 16), ('mode="max"', 10)]
)
def test_roi_align(attributes, opset):
    feeds = {"x": noise(2, 2, 4, 5), "boxes": BOXES, "images": np.array([1, 0, 1])}
    node = f"y = RoiAlign<{attributes}, output_height=2, output_width=3, spatial_scale=0.5>(x, boxes, images)"
    check(model(node, feeds), feeds, opset=opset)


def test_roi_align_of_no_boxes():
    feeds = {"x": noise(1, 2, 3, 3), "boxes": noise(0, 4), "images": np.zeros(0, np.int64)}
    check(model("y = RoiAlign<sampling_ratio=2>(x, boxes, images)", feeds), feeds, [noise(0, 2, 1, 1)])


def test_max_roi_pool():
    feeds = {"x": noise(2, 2, 4, 5), "rois": np.hstack([floats([1], [0], [1]), BOXES])}
    check(model("y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, rois)", feeds), feeds)


@pytest.mark.parametrize(
    ("node", "operands", "error", "message"),
    [
        ("Resize(x, , s)", {"s": floats(1, 1, 1, -1)}, InputError, "must be positive"),
        ("Resize(x, , s)", {"s": floats(1, 1)}, ModelError, "expected 4 scales"),
        ('Resize<mode="area">(x, , s)', {"s": floats(1, 1, 1, 1)}, ModelError, "mode must be one of"),
        ("Resize(e, , , s)", {"e": noise(0), "s": np.array([2])}, InputError, "empty axis"),
        ("GridSample(x, g)", {"g": noise(1, 1, 1, 3)}, ModelError, "coordinates"),
        ("RoiAlign(x, b, i)", {"b": BOXES[:1], "i": np.array([1])}, InputError, "batch index"),
        ("RoiAlign(x, b, i)", {"b": floats([0, 0, 1e30, 1]), "i": np.array([0])}, InputError, "larger than the data"),
    ],
)
def test_refusals(node, operands, error, message):
    feeds = {"x": noise(1, 1, 2, 2)} | operands
    check_refused(model(f"y = {node}", feeds), feeds, error, message)
