"""One call of an operator as a small graph of core ATen operators, traced once for each distinct kind of call."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, to_fun
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.frontends.torch.call import handled_names
from tilewright.frontends.torch.decompositions import split_decompositions

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NeedsRetracing(Exception):  # noqa: N818  (it is not an error)
    """The program cannot be decomposed one node at a time, for the reason given."""


class Expansion(NamedTuple):
    """A functional graph. It takes the call's operands, and returns its results and then the operands' new values."""

    module: GraphModule
    is_single: bool  # whether the call gives one result, rather than a list of them
    written: Sequence[int]  # the positions of the operands that the call changes in place


def operands_of(call: Node) -> list[Node]:
    """Returns the nodes among the arguments, in order and with repeats."""
    found: list[Node] = []
    map_arg((call.args, call.kwargs), found.append)
    return found


class Expansions:
    """Traces as `run_decompositions` does, so that both give the same operators."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        self._fake_mode = fake_mode
        self._known: dict[Hashable, Expansion] = {}
        self._composites, self._rules = split_decompositions(handled_names())

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Needed around all calls of `of`. It is too slow to enter for each, as it patches many operators."""
        with (
            _override_composite_implicit_decomp(self._composites),
            _ignore_backend_decomps(),
            _compiling_state_context(),
            torch.no_grad(),
        ):
            yield

    def of(self, call: Node) -> Expansion:
        key = (call.target, _described(call.args), _described(list(call.kwargs.items())))
        if key not in self._known:
            try:
                self._known[key] = self._traced(call)
            except Exception as error:  # PyTorch's share no other base
                raise NeedsRetracing(f"{call.name} cannot be traced alone: {error}") from error
        return self._known[key]

    def _traced(self, call: Node) -> Expansion:
        written: list[int] = []
        is_single = not isinstance(call.meta.get("val"), list | tuple)

        def functional(*operands: Any) -> list[Any]:
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)):
                wrapped = [to_fun(operand) for operand in operands]
                remaining = iter(wrapped)
                positional, named = map_arg((call.args, call.kwargs), lambda _: next(remaining))
                result = call.target(*positional, **named)
            written.extend(n for n, x in enumerate(wrapped) if isinstance(x, torch.Tensor) and has_data_mutation(x))
            # An operator that works in place returns its operand itself.
            originals = {id(wrapper): operand for wrapper, operand in zip(wrapped, operands, strict=True)}
            results = [originals.get(id(y), from_fun(y)) for y in ([result] if is_single else result)]
            return [*results, *(from_fun(wrapped[n]) for n in written)]

        examples = [self._fresh(operand.meta["val"]) for operand in operands_of(call)]
        with self._fake_mode, enable_python_dispatcher(), FunctionalTensorMode(export=True):
            module = make_fx(functional, decomposition_table=self._rules)(*examples)
        if any(node.meta.get("unbacked_bindings") for node in (call, *module.graph.nodes)):
            raise NeedsRetracing("it gives a size that depends on data, whose checks belong to the whole program")
        return Expansion(module, is_single, written)

    def _fresh(self, example: Any) -> Any:
        """A new tensor, so that the trace can tell operands apart and learns nothing but their metadata."""
        return fast_detach(self._fake_mode, example) if isinstance(example, FakeTensor) else example


def _described(argument: Any) -> Hashable:
    """Everything about an argument that a decomposition can depend on."""
    if isinstance(argument, Node):
        return Node, _described(argument.meta.get("val"))
    if isinstance(argument, list | tuple):
        return tuple(map(_described, argument))
    if isinstance(argument, torch.Tensor):
        geometry = _described((argument.shape, argument.stride(), argument.storage_offset()))
        return argument.dtype, argument.device, argument.is_conj(), argument.is_neg(), geometry
    if isinstance(argument, _SYMBOLIC):
        return type(argument).__name__, argument.node.expr
    return repr(argument)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
