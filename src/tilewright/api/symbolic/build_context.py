"""What a user's tensor needs beyond its own nodes. An importer has one scope to collect that, but users have none."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tilewright.errors import Error, ModelError
from tilewright.ir import builder
from tilewright.ir.graph import Check, Node, Origin, Tensor

_symbol_numbers = itertools.count()  # shared, as tensors built apart may meet in one graph


@dataclass(eq=False, repr=False)
class BuildContext:
    """The checks, bound sizes and names that one call of `te` or `ops` made. Its parents are those of its operands."""

    parents: tuple[BuildContext, ...] = ()
    effects: list[Node] = field(default_factory=list)
    names: dict[Tensor, str] = field(default_factory=dict)
    weights: dict[Tensor, str] = field(default_factory=dict)
    reduce_axes: dict[Tensor, tuple[str, ...]] = field(default_factory=dict)


@contextlib.contextmanager
def building(origin: Origin, parents: Iterable[BuildContext]) -> Iterator[BuildContext]:
    """A scope for one step. Its nodes come from `origin`, unless they are part of an imported node."""
    is_outermost = not builder.has_scope()
    with builder.scope() as scope, builder.originating(*(scope.origins or (origin,))):
        if is_outermost:
            scope.symbol_numbers = _symbol_numbers
        yield BuildContext(tuple(parents), scope.effects)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Names `what` in errors. The IR reports mixed types and the like as Python's own errors."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{what}: {error}").with_traceback(error.__traceback__) from error.__cause__
    except (TypeError, ValueError) as error:
        raise ModelError(f"{what}: {error}") from error


def gathered(contexts: Iterable[BuildContext]) -> BuildContext:
    """Merges some contexts and all their ancestors into one. Of equal checks only the first is kept."""
    found = set(contexts)
    stack, whole = list(found), BuildContext()
    while stack:
        context = stack.pop()
        whole.effects += context.effects
        whole.names |= context.names
        whole.weights |= context.weights
        whole.reduce_axes |= context.reduce_axes
        stack += set(context.parents) - found
        found.update(context.parents)
    first: dict[object, Node] = {}
    for node in sorted(whole.effects, key=lambda node: node.serial):
        first.setdefault(node.definition.condition if isinstance(node.definition, Check) else node, node)
    whole.effects = list(first.values())
    return whole
