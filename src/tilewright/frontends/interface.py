"""What every front end is asked for, and the inputs of a model as its user's shapes narrow them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.errors import InputError
from tilewright.frontends.state_names import StateNames, checked_state
from tilewright.ir.builder import placeholder
from tilewright.ir.expr import symbol
from tilewright.ir.graph import Tensor
from tilewright.ir.program import Port

Shapes = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class Request:
    """How to import a model."""

    shapes: Shapes = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    overridden: Collection[str] = ()  # inputs with a stored default that are fed instead
    pinned: Mapping[str, np.ndarray] = field(default_factory=dict)  # inputs whose values are known
    sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)  # known sizes, by input and axis
    typical: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the values to plan dynamic sizes for
    state: StateNames = field(default_factory=dict)  # which the driver applies, whatever the front end
    open_weights: bool = False  # folds no weight into a formula, so that any can be replaced later


def checked_request(
    shapes: Shapes | None, outputs: Sequence[str] | None = None, state: StateNames | None = None
) -> Request:
    """The request for options as a user gave them."""
    if shapes is not None and not (
        isinstance(shapes, Mapping) and all(isinstance(s, Sequence) for s in shapes.values())
    ):
        raise InputError(f"shapes must be a dict from input names to shapes, but is {shapes!r}")
    return Request(
        shapes={name: tuple(shape) for name, shape in (shapes or {}).items()},
        outputs=checked_names("outputs", outputs),
        state=checked_state(state),
    )


def checked_names(option: str, names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is not None and not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{option} must be a list of names, but is {names!r}")
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def given_shape(name: str, shape: Sequence[int | str]) -> tuple[int | str, ...]:
    """A user's shape for an input, checked, and in Python's own integers."""
    if isinstance(shape, str) or not all(
        isinstance(n, str) or (isinstance(n, int | np.integer) and n >= 0) for n in shape
    ):
        raise InputError(f"the shape of {name!r} must hold sizes and names, but is {shape!r}")
    return tuple(n if isinstance(n, str) else int(n) for n in shape)


def distinct_names(names: Sequence[str]) -> list[str]:
    """A name that is repeated gets the first number that no other has taken."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{n}" for n in itertools.count(1))
        found[name if name not in found else next(n for n in numbered if n not in found and n not in names)] = None
    return list(found)


def with_shapes(ports: Sequence[Port], shapes: Shapes) -> list[Port]:
    """Applies the user's shapes. A name that one input's shape settles is settled for the others too."""
    by_name = {port.name: port for port in ports}
    settled: dict[int | str, int | str] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(f"a shape is given for {name!r}, but the model's inputs are {list(by_name)}")
        shape, declared = given_shape(name, shape), by_name[name].shape
        if declared is not None:
            if len(shape) != len(declared):
                raise InputError(f"the input {name!r} has rank {len(declared)}, but the shape given is {shape}")
            settled.update((old, new) for old, new in zip(declared, shape, strict=True) if isinstance(old, str))
        by_name[name] = replace(by_name[name], shape=shape)
    return [
        port
        if port.name in shapes or port.shape is None
        else replace(port, shape=tuple(settled.get(size, size) for size in port.shape))
        for port in by_name.values()
    ]


def with_sizes(ports: Sequence[Port], sizes: Mapping[tuple[str, int], int]) -> list[Port]:
    """Settles the named sizes on some axes of some inputs, and on the other axes that have those names."""
    shapes = {port.name: port.shape for port in ports}
    settled: dict[int | str, int] = {
        shape[axis]: size
        for (name, axis), size in sizes.items()
        if (shape := shapes.get(name)) and isinstance(shape[axis], str)
    }

    def size_of(port: Port, axis: int, size: int | str) -> int | str:
        return sizes.get((port.name, axis), settled.get(size, size)) if isinstance(size, str) else size

    return [
        replace(port, shape=tuple(size_of(port, *axis) for axis in enumerate(port.shape))) if port.shape else port
        for port in ports
    ]


def requested_ports(ports: Sequence[Port], request: Request) -> list[Port]:
    """Applies the shapes and the sizes of a request."""
    return with_sizes(with_shapes(ports, request.shapes), request.sizes)


def names_apart(ports: Sequence[Port], fed: Mapping[str, Sequence[int]]) -> Shapes:
    """Shapes in which axes share a name only if they were fed the same size. Empty if the ports are so already."""
    axes = {port.name: list(zip(port.shape or (), fed[port.name], strict=True)) for port in ports}
    named = list(
        dict.fromkeys((name, size) for pairs in axes.values() for name, size in pairs if isinstance(name, str))
    )
    if len(dict(named)) == len(named):
        return {}
    names: dict[tuple[int | str, int], str] = dict(zip(named, distinct_names([name for name, _ in named]), strict=True))
    return {port: tuple(names.get(pair, pair[0]) for pair in pairs) for port, pairs in axes.items()}


def input_tensor(port: Port, planned: Mapping[str, int]) -> Tensor:
    """The placeholder of a dense input whose rank is known. `planned` has a typical value for each dynamic size."""
    assert port.shape is not None
    # An absent optional has sizes of zero, so it cannot share them with other inputs.
    shape = [
        symbol(f"{port.name}.{axis}" if port.optional else size, planned[size]) if isinstance(size, str) else size
        for axis, size in enumerate(port.shape)
    ]
    return placeholder(port.name, shape, port.dtype)
