"""Many OpenCL devices have no double precision, so the kernels of a float32 model must not ask for it."""

import re

import pytest
from reference import parse

from tilewright.api.model import prepare, source_text

RESIZE = "(float[1,2,h,w] x, float[4] scales, int64[4] sizes) => (float[?,?,?,?] y) {{ y = Resize<{}>(x, , {}) }}"


@pytest.mark.parametrize(
    "text",
    [
        RESIZE.format('mode = "linear"', "scales"),
        RESIZE.format('mode = "nearest"', ", sizes"),
        RESIZE.format('mode = "cubic", antialias = 1, keep_aspect_ratio_policy = "not_larger"', ", sizes"),
        "(float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }",
        "(float[1,s,d] q) => (float[1,s,d] y) { y = com.microsoft.MultiHeadAttention<num_heads = 1>(q, q, q) }",
    ],
)
def test_dynamic_sizes_take_no_doubles(text, opencl):
    model = parse(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    compiler, request = prepare(model, shapes=None, target=opencl, threads=1, outputs=None, debug=False)
    assert not re.search(r"\bdouble\b", source_text(compiler, request, "opencl"))
