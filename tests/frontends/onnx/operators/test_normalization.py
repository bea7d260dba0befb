import re

import numpy as np
import pytest
from numpy import float32, int64
from operator_checks import check, check_refused
from reference import parse

import tilewright as tw
from tilewright.errors import Error, InputError


def sample(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2, shape).astype(float32)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmaxes_flatten(operator):
    check(f"(float[2,3,2] x) => (float[2,3,2] y) {{ y = {operator}(x) }}", {"x": sample(2, 3, 2)}, opset=11)


def test_softmax_of_nothing():
    check("(float[2,0] x) => (float[2,0] y) { y = Softmax(x) }", {"x": sample(2, 0)}, [sample(2, 0)])


def test_layer_norm_far_from_zero():
    text = "(float[1,2] x, float[2] s) => (float[1,2] y) { y = LayerNormalization(x, s) }"
    check(text, {"x": float32([[1e6 - 1, 1e6 + 1]]), "s": float32([1, 2])}, [float32([[-1, 2]])])


def test_batch_norm_for_each_position():
    text = "(float[2,3,2] x, float[3,2] p) => (float[2,3,2] y) { y = BatchNormalization<spatial=0>(x, p, p, p, p) }"
    check(text, {"x": sample(2, 3, 2), "p": sample(3, 2)}, opset=7)


def test_batch_norm_refuses_too_few_channels():
    text = "(float[1,c] x, float[2] p) => (float[1,c] y) { y = BatchNormalization(x, p, p, p, p) }"
    check_refused(text, {"x": sample(1, 3), "p": sample(2)}, Error, "channels of the data must agree")


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (21, 4)])
def test_group_norm_scales_groups_then_channels(opset, count):
    text = f"(float[2,4,3] x, float[{count}] p) => (float[2,4,3] y) {{ y = GroupNormalization<num_groups=2>(x, p, p) }}"
    x, p = sample(2, 4, 3), sample(count)
    groups = x.reshape(2, 2, 6)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = (standard.reshape(x.shape) + 1) * np.repeat(p, 4 // count)[:, None]
    check(text, {"x": x, "p": p}, [want], opset=opset)


def exported_group_norm(shape, grouped):
    return f"""(float{list(shape)} x, float[{grouped[1]}] p) => (float{list(shape)} y) {{
        grouped = Constant<value_ints={grouped}>()  a = Reshape(x, grouped)  b = InstanceNormalization(a, p, p)
        shape = Shape(x)  y = Reshape(b, shape) }}""".replace("'", "")


@pytest.mark.parametrize(
    ("shape", "grouped"),
    [
        ((2, 6, 3, 5), [0, 3, -1]),
        ((2, 6, 3, 5), [0, 6, -1]),
        ((2, 6, 3, 5), [0, 1, 9, -1]),
        ((3, 8), [0, 2, -1]),
        ((2, 6, 4), [0, 4, -1]),  # these last three cut across the channels or the examples
        ((2, 6, 4), [0, 12, -1]),
        ((2, 6, 4), [1, 3, -1]),
    ],
)
def test_an_instance_norm_between_reshapes(shape, grouped):
    check(exported_group_norm(shape, grouped), {"x": sample(*shape), "p": sample(grouped[1])})


def test_an_exported_group_norm_divides_by_no_dynamic_size():
    graph = tw.compile(parse(exported_group_norm(("n", 64, "h", "w"), [0, 8, -1]))).source("graph")
    assert not re.search(r"(//|%) \(?[hw]", graph)


def test_an_even_response_window_leans_forward():
    text = "(float[1,3] x) => (float[1,3] y) { y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x) }"
    check(text, {"x": float32([[1, 2, 3]])}, [float32([[1 / 5, 2 / 13, 3 / 9]])])


def test_labels_are_ignored_or_in_range():
    text = "(float[2,2] x, int64[2] t) => (float y) { y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, t) }"
    x = float32([[-np.inf, -np.inf], [-1, -3]])
    check(text, {"x": x, "t": int64([-100, 1])}, [float32(3)])
    check_refused(text, {"x": x, "t": int64([0, 2])}, InputError, "number of classes")
