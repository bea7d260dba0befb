"""Operators that take or give complex tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import COMPLEX_HANDLERS, HANDLERS, TorchCall, handles_complex, number, tensor_of
from tilewright.frontends.torch.complex_values import is_complex
from tilewright.ir import scalar
from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Tensor
from tilewright.operators import complex_numbers, linalg
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise

# These only move elements or add them, so they treat the two parts alike. They are listed by the positions of the
# arguments that hold elements.
_LINEAR = {
    (0,): """
        alias clone detach lift_fresh_copy _to_copy prims::convert_element_type view _unsafe_view expand permute
        transpose.int t unsqueeze squeeze squeeze.dim squeeze.dims slice.Tensor select.int split_with_sizes cat repeat
        flip tril triu diagonal unfold as_strided index.Tensor _unsafe_index.Tensor index_select gather embedding neg
        _neg_view sum sum.dim_IntList mean mean.dim cumsum scalar_tensor
    """,
    (0, 1): """
        add.Tensor add.Scalar sub.Tensor sub.Scalar copy slice_scatter select_scatter diagonal_scatter full_like
        fill.Scalar
    """,
    (0, 2): "index_put _unsafe_index_put constant_pad_nd masked_fill.Scalar",
    (1,): "full",
    (1, 2): "where.self",
    (): "empty.memory_format empty_strided empty_permuted",
}


def _parts(value: Any) -> tuple[Any, Any]:
    """Returns the real and the imaginary part of a tensor, a number, or a list of tensors."""
    if isinstance(value, Complex):
        return value.real, value.imaginary
    if isinstance(value, complex):
        return value.real, value.imag
    if isinstance(value, list | tuple):
        reals, imaginaries = zip(*map(_parts, value), strict=True)
        return reals, imaginaries
    return value, full(value.shape, number(0, value.dtype)) if isinstance(value, Tensor) else 0


def _on_each_part(name: str, positions: Sequence[int], call: TorchCall, *arguments: Any, **named: Any) -> Any:
    pairs = [_parts(value) if n in positions else (value, value) for n, value in enumerate(arguments)]
    if any(isinstance(value, complex | Complex) for value in (*(real for real, _ in pairs), *named.values())):
        raise UnsupportedError("with a complex factor or index")
    real, imaginary = (HANDLERS[name](call, *part, **named) for part in zip(*pairs, strict=True))
    if isinstance(real, list):
        return list(map(Complex, real, imaginary))
    if is_complex(call.node.meta["val"]):
        return Complex(real, imaginary)
    # A cast to a real type drops the imaginary part, but either part can make a number true.
    return elementwise(lambda a, b: scalar.ne(a, 0) | scalar.ne(b, 0), real, imaginary) if call.dtype is BOOL else real


for _positions, _names in _LINEAR.items():
    COMPLEX_HANDLERS.update((name, functools.partial(_on_each_part, name, _positions)) for name in _names.split())


@handles_complex("sym_size.int", "sym_numel", "_assert_tensor_metadata")
def about_shape(call: TorchCall, z: Complex, *rest: Any, **named: Any) -> Any:
    return HANDLERS[call.overload](call, z.real, *rest, **named)


def _promoted(call: TorchCall, value: Any) -> Complex:
    """Any operand as a complex tensor of the result's precision."""
    return Complex(*(cast(tensor_of(part), call.dtype) for part in _parts(value)))


_FUNCTIONS: dict[str, Callable[..., Complex | Tensor]] = {
    "complex": complex_numbers.from_parts,
    "polar": complex_numbers.from_polar,
    "view_as_complex": complex_numbers.from_pairs,
    "view_as_real": complex_numbers.as_pairs,
    "abs": complex_numbers.magnitude,
    "angle": complex_numbers.phase,
    "exp": complex_numbers.exponential,
    "_conj": complex_numbers.conjugate,
    "_conj_physical": complex_numbers.conjugate,
}


@handles_complex(*_FUNCTIONS)
def function(call: TorchCall, *operands: Complex | Tensor) -> Complex | Tensor:
    return _FUNCTIONS[call.name](*operands)


@handles_complex("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar", "true_divide.Tensor", "true_divide.Scalar")
def scale(call: TorchCall, a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex | complex):
        return Complex(*(HANDLERS[call.overload](call, part, b) for part in _parts(a)))
    combine = complex_numbers.multiply if call.name == "mul" else complex_numbers.divide
    return combine(_promoted(call, a), _promoted(call, b))


@handles_complex("linalg_vector_norm")
def vector_norm(call: TorchCall, z: Complex, *rest: Any) -> Tensor:
    norms: Tensor = HANDLERS[call.overload](call, complex_numbers.magnitude(z), *rest)
    return norms


@handles_complex("reciprocal")
def reciprocal(call: TorchCall, z: Complex) -> Complex:
    return complex_numbers.divide(_promoted(call, 1), z)


@handles_complex("mm", "bmm", "matmul", "mv", "dot")
def matmul(call: TorchCall, a: Complex, b: Complex) -> Complex:
    real = elementwise(scalar.sub, linalg.matmul(a.real, b.real), linalg.matmul(a.imaginary, b.imaginary))
    imaginary = elementwise(scalar.add, linalg.matmul(a.real, b.imaginary), linalg.matmul(a.imaginary, b.real))
    return Complex(real, imaginary)
