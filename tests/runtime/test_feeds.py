"""Feeds that are not NumPy arrays: Python numbers, lists, and other libraries' tensors."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable
from tilewright.runtime.dlpack import writable_array
from tilewright.runtime.feeds import dense_array


def fed(dtype, feed):
    return dense_array(Port("x", BY_NAME[dtype], None), feed, StringTable())


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        *(("float16", number) for number in (65520.0, -1e5, 100_000)),
        *(("float32", number) for number in (1e39, 10**39)),
        ("float64", 10**400),
        ("bfloat16", 3.4e38),
        *(("float8_e4m3fn", number) for number in (500, math.inf)),
        *(("float4_e2m1fn", number) for number in (7, math.inf, math.nan)),
        ("float8_e8m0fnu", -1),
        *(("int64", number) for number in (2**63, 2.0**63, -(2**63) - 1, 0.5, math.nan, math.inf)),
        *(("uint64", number) for number in (-1, 2**64)),
        ("uint8", 256),
        ("int4", 8),
        ("bool", 2),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_number_that_does_not_fit_is_refused(dtype, number):
    for feed in (number, [[1, number]]):
        with pytest.raises(tw.InputError, match=f"'x' must be {dtype}, but"):
            fed(dtype, feed)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("float16", [65519.0, -math.inf, math.nan, 1e-10, 2049], [65504, -math.inf, math.nan, 0, 2048]),
        ("float32", [2**100, True], [2.0**100, 1]),
        ("float64", [1.7976931348623157e308], [1.7976931348623157e308]),
        ("float8_e4m3fn", [460, math.nan], [448, math.nan]),
        ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int4", [-8, 7.0], [-8, 7]),
        ("bool", [0, 1.0, True], [False, True, True]),
        ("int32", [], []),
        ("int8", True, 1),
    ],
)
def test_numbers_that_fit_take_the_type_of_the_input(dtype, given, expected):
    found = fed(dtype, given)
    assert found.dtype.name == dtype
    np.testing.assert_equal(found.tolist(), expected)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_tensors_of_types_that_numpy_lacks(torch, name):
    tensor = torch.tensor([[1, 2, 4], [8, 16, 32]]).to(getattr(torch, name))
    for view in (tensor, tensor.T, tensor[1, 1], tensor[:, 1:], tensor[:0]):
        np.testing.assert_array_equal(fed(name, view).astype(np.float32), view.float().numpy(), strict=True)
    assert fed(name, tensor).ctypes.data == tensor.data_ptr()
    writable_array(tensor.T)[2, 0] = getattr(ml_dtypes, name)(64)
    assert tensor.float()[0, 2] == 64


def test_a_negated_view_is_read_with_its_sign_and_is_not_written(torch):
    negated = torch.complex(torch.ones(2), torch.tensor([1.0, -2])).conj().imag
    assert fed("float32", negated).tolist() == [-1, 2]
    with pytest.raises(BufferError, match="negates"):
        writable_array(negated)


def test_a_tensor_without_memory_is_refused(torch):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(tw.InputError, match="storage has been freed"):
        fed("float32", tensor)


def test_out_takes_a_bfloat16_tensor_and_refuses_a_negated_view(torch):
    text = "(float[2] x) => (bfloat16[2] y, float[2] z) { y = Cast<to = 16>(x)  z = Neg(x) }"
    model = tw.compile(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}'))
    narrow, negated = torch.zeros(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.complex64).conj().imag
    model.run({"x": [1, 2]}, out=[narrow, torch.zeros(2)])
    assert narrow.tolist() == [1, 2]
    with pytest.raises(tw.InputError, match="negates"):
        model.run({"x": [1, 2]}, out=[narrow, negated])
