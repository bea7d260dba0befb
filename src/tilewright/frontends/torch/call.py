"""What a handler is given, and the table of handlers.

A handler takes a `Call` and then the arguments of the operator's schema, with the defaults filled in. Its results are
cast to the types that PyTorch recorded, so it may return them in the type that it computed in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import GraphModule, Node

from tilewright.frontends.handlers import Handlers
from tilewright.frontends.torch.arrays import element_type
from tilewright.frontends.torch.complex_values import part_type
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute
from tilewright.ir.dtypes import BOOL, FLOAT64, INDEX, DType
from tilewright.ir.expr import Expr, Size, Value, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import normalize_axes
from tilewright.operators.views import reshape

Operand: TypeAlias = Tensor | Value  # a symbolic number is an index, a float64 or a bool, and may read tensors
Handler: TypeAlias = Callable[..., Any]
HANDLERS = Handlers[Handler]()  # by the names that `operator_name` gives
handles = HANDLERS.handles
COMPLEX_HANDLERS = Handlers[Handler]()  # for the nodes that take or give a complex tensor
handles_complex = COMPLEX_HANDLERS.handles


def handled_names() -> set[str]:
    return {*HANDLERS, *COMPLEX_HANDLERS}


def operator_name(target: Any) -> str:
    """Such as "relu" and "add.Tensor" for ATen's, and else "prims::fma", "higher_order::cond" or "math::floor"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.name()).removeprefix("aten::")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return f"{str(getattr(target, '__module__', '')).lstrip('_')}::{getattr(target, '__name__', target)}"


def is_random(target: Any) -> bool:
    """Whether an operator may draw from PyTorch's generator."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@dataclass(frozen=True)
class TorchCall:
    node: Node
    run: Callable[[GraphModule, Sequence[Any]], list[Any]]  # translates a nested graph

    @property
    def overload(self) -> str:
        """The name that its handler is listed under."""
        return operator_name(self.node.target)

    @property
    def name(self) -> str:
        """Without the overload."""
        return self.overload.partition(".")[0]

    @property
    def dtype(self) -> DType:
        """Of the first result, or of its parts if it is complex."""
        example = self.node.meta["val"]
        return element_type(part_type((example[0] if isinstance(example, list | tuple) else example).dtype))

    def example(self, position: int) -> Any:
        """An argument as PyTorch traced it."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, Node) else argument

    def promoted(self) -> DType:
        """The type in which the first two arguments meet. Numbers, and then tensors of rank 0, give way in a kind."""
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        return element_type(elementwise_dtypes(self.example(0), self.example(1), type_promotion_kind=kind)[1])


def number(value: Value, dtype: DType | None = None) -> Expr:
    """A Python or symbolic number as an expression, by default of the type that holds it exactly."""
    if not isinstance(value, Expr):
        value = scalar.const(value, BOOL if isinstance(value, bool) else INDEX if isinstance(value, int) else FLOAT64)
    return scalar.cast(value, dtype or value.dtype)


def tensor_of(value: Operand, dtype: DType | None = None) -> Tensor:
    return value if isinstance(value, Tensor) else compute((), lambda: number(value, dtype))


def size_of(value: Size) -> Size:
    return bind_size(value) if isinstance(value, Expr) and value.sources else as_size(value)


def shape_of(values: Sequence[Size]) -> list[Size]:
    return list(map(size_of, values))


def axes_in(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """No dims mean all. A tensor of rank 0 accepts dim 0, though it has no such axis."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(normalize_axes(dims, x.rank)) if dims and x.rank else list(range(x.rank))


def with_axis(x: Tensor) -> Tensor:
    """Where an operator needs an axis, a tensor of rank 0 serves as a vector."""
    return reshape(x, x.shape or [1])
