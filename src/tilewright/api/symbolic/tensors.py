"""Users' tensors, and how a function of the IR's tensors is applied to them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from tilewright.api.public_names import known_as
from tilewright.api.symbolic.build_context import BuildContext, blaming, building, gathered
from tilewright.api.symbolic.subscripts import sliced
from tilewright.api.symbolic.values import (
    Symbolic,
    SymbolicExpr,
    Value,
    contexts_of,
    element_type,
    is_size,
    lifted,
    listed,
)
from tilewright.errors import ModelError
from tilewright.ir import builder, expr, graph, scalar
from tilewright.ir.dtypes import INDEX, STRING
from tilewright.operators import elementwise, linalg

Subscript: TypeAlias = Value | slice | EllipsisType | None


def _operator(name: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., SymbolicTensor]:
    return lambda *operands: for_each_element(name, function, *(operands[::-1] if reflected else operands))


def _both_ways(name: str, function: Callable[..., Any]) -> tuple[Callable[..., SymbolicTensor], ...]:
    return _operator(name, function), _operator(name, function, reflected=True)


@known_as("Tensor")
class SymbolicTensor(Symbolic):
    """An array that a graph takes or computes.

    Indexing it with an integer for each axis gives a `te.Expr`. Indexing it with slices, `...` or `None` gives a
    tensor, as in NumPy. The operators of `te.Expr` work on whole tensors too, with broadcasting. `@` is `ops.matmul`.

    Attributes:
        name: Its name, which a graph's input or output takes.

    Example:
        >>> x = te.placeholder(("batch", 8), name="x")
        >>> te.compute(x.shape, lambda i, j: x[i, j] + 1).shape
        (batch, 8)
        >>> (x * 2 + 1)[:, 1:-1].shape
        (batch, 6)
    """

    __slots__ = ("_ir", "name")

    def __init__(self, ir: graph.Tensor, context: BuildContext, name: str) -> None:
        self._ir, self._contexts, self.name = ir, frozenset([context]), name

    @property
    def shape(self) -> tuple[int | SymbolicExpr, ...]:
        """The size of each axis. A dynamic size is a `te.Expr`, which other shapes can use."""
        return tuple(size if isinstance(size, int) else SymbolicExpr(size, self._contexts) for size in self._ir.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._ir.rank

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type, as NumPy has it."""
        return np.dtype(object) if self._ir.dtype is STRING else self._ir.dtype.numpy

    def astype(self, dtype: DTypeLike) -> SymbolicTensor:
        """Returns the tensor with each element converted, as `te.cast` does."""
        return apply("astype", lambda t: elementwise.cast(t, element_type(dtype)), self)

    def __repr__(self) -> str:
        return f"<tensor {self.name!r}: {self._ir.type}>"

    @overload
    def __getitem__(self, key: Value | Sequence[Value]) -> SymbolicExpr: ...
    @overload
    def __getitem__(self, key: Subscript | Sequence[Subscript]) -> Any: ...
    def __getitem__(self, key: Subscript | Sequence[Subscript]) -> Any:
        given = list(key) if isinstance(key, tuple | list) else [key]
        if any(i is None or isinstance(i, slice | EllipsisType) for i in given):
            sizes = [part for i in given for part in ((i.start, i.stop, i.step) if isinstance(i, slice) else (i,))]
            if any(isinstance(part, SymbolicExpr) and not is_size(part._ir) for part in sizes):
                raise ModelError(f"{self} cannot be sliced by an index or by data: give an index for every axis")
            return apply("slice", lambda t: sliced(t, given), self, uses=sizes)
        if len(given) != self.ndim:
            raise ModelError(f"{self} takes {self.ndim} indices, but is given {len(given)}: end with ... for a slice")
        indices = [lifted(i) for i in given]
        if wrong := [i.dtype for i in indices if not i.dtype.is_integer]:
            raise ModelError(f"the indices of {self} must be integers, not {wrong[0]}")
        element = scalar.load(self._ir, [scalar.cast(i, INDEX) for i in indices])
        return SymbolicExpr(element, contexts_of([self, *given]))

    def __iter__(self) -> NoReturn:
        raise ModelError(f"{self} cannot be iterated over: index it inside te.compute")

    def __bool__(self) -> NoReturn:
        raise ModelError(f"the truth of {self} is known only at run time: use ops.where for `if`")

    def __matmul__(self, other: Operand) -> SymbolicTensor:
        return apply("matmul", linalg.matmul, self, other)

    def __rmatmul__(self, other: Operand) -> SymbolicTensor:
        return apply("matmul", linalg.matmul, other, self)

    __add__, __radd__ = _both_ways("add", operator.add)
    __sub__, __rsub__ = _both_ways("subtract", operator.sub)
    __mul__, __rmul__ = _both_ways("multiply", operator.mul)
    __truediv__, __rtruediv__ = _both_ways("divide", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide", operator.floordiv)
    __mod__, __rmod__ = _both_ways("remainder", operator.mod)
    __pow__, __rpow__ = _both_ways("power", operator.pow)
    __lshift__, __rlshift__ = _both_ways("left_shift", operator.lshift)
    __rshift__, __rrshift__ = _both_ways("right_shift", operator.rshift)
    __and__, __rand__ = _both_ways("bitwise_and", operator.and_)
    __or__, __ror__ = _both_ways("bitwise_or", operator.or_)
    __xor__, __rxor__ = _both_ways("bitwise_xor", operator.xor)
    __lt__, __gt__ = _both_ways("less", operator.lt)
    __le__, __ge__ = _both_ways("less_equal", operator.le)
    __neg__ = _operator("negative", operator.neg)
    __abs__ = _operator("absolute", operator.abs)
    __invert__ = _operator("invert", operator.invert)


Operand: TypeAlias = SymbolicTensor | np.ndarray


def stored(array: np.ndarray, name: str = "constant") -> SymbolicTensor:
    """Returns a tensor that holds a copy of an array."""
    context = BuildContext()
    dtype = element_type(array.dtype)
    tensor = builder.constant(np.array(array, dtype.numpy, order="C"), dtype)
    context.names[tensor] = name
    return SymbolicTensor(tensor, context, name)


def tensors_in(values: object, what: str) -> list[SymbolicTensor]:
    tensors = listed(values)
    if wrong := [type(x).__name__ for x in tensors if not isinstance(x, SymbolicTensor)]:
        raise ModelError(f"{what} must be te tensors, not {wrong[0]}")
    return tensors


def apply_for_several(
    name: str,
    build: Callable[..., Sequence[graph.Tensor]],
    *operands: object,
    optional: Sequence[Operand | None] = (),
    free: Sequence[object] = (),
    uses: Sequence[object] = (),
    floats: bool = False,
) -> list[SymbolicTensor]:
    """Calls `build` on the IR's tensors: the `operands`, then the `optional` ones, and then the `free` ones.

    All but the free ones must be of one type, and floats if `floats` is set. `uses` holds any sizes that it takes.
    """
    with blaming(f"ops.{name}"):
        required = [_as_tensor(x) for x in operands]
        others = [None if x is None else _as_tensor(x) for x in optional] + [_as_tensor(x) for x in free]
        alike = required + [x for x in others[: len(optional)] if x is not None]
        types = list(dict.fromkeys(x._ir.dtype for x in alike))
        if len(types) > 1 or (floats and not types[0].is_float):
            raise ModelError(f"the operands must be {'floats ' if floats else ''}of one type, but have {types}")
        given = [None if x is None else x._ir for x in (*required, *others)]
        with building(graph.Origin(name, f"ops.{name}"), contexts_of([*required, *others, *uses])) as context:
            results = build(*given)
    names = [name] if len(results) == 1 else [f"{name}_{n}" for n in range(len(results))]
    context.names.update((result, label) for result, label in zip(results, names, strict=True) if result not in given)
    return [SymbolicTensor(result, context, label) for result, label in zip(results, names, strict=True)]


def apply(name: str, build: Callable[..., graph.Tensor], *operands: object, **options: Any) -> SymbolicTensor:
    """Does what `apply_for_several` does, for a function with one result."""
    return apply_for_several(name, lambda *tensors: [build(*tensors)], *operands, **options)[0]


def for_each_element(name: str, function: Callable[..., Value], *operands: Any) -> SymbolicTensor:
    """Applies a function of users' expressions to tensors, with broadcasting. An operand may be a number or a size."""
    tensors = [x for x in operands if isinstance(x, SymbolicTensor | np.ndarray)]

    def element(*values: expr.Expr) -> expr.Expr:
        elements = map(SymbolicExpr, values)
        result = function(*(next(elements) if any(x is t for t in tensors) else _number(x) for x in operands))
        builder.current_scope().effects += gathered(contexts_of([result])).effects
        return lifted(result)

    def build(*inputs: graph.Tensor) -> graph.Tensor:
        if not inputs:
            raise ModelError(f"the operands must be te tensors, not {type(operands[0]).__name__}")
        return elementwise.elementwise(element, *inputs)

    return apply(name, build, free=tensors, uses=operands)


def _number(value: Value) -> Value:
    if not isinstance(value, SymbolicExpr):
        return value
    if not (value._ir.is_const or is_size(value._ir)):
        raise ModelError(f"a plain number is expected, not the expression {value}")
    return SymbolicExpr(value._ir)


def _as_tensor(value: object) -> SymbolicTensor:
    return stored(value) if isinstance(value, np.ndarray) else tensors_in([value], "the operands")[0]
