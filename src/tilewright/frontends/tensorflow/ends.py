"""Where a model starts and ends: the names that its user knows, for the tensors that TensorFlow knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewright.errors import InputError
from tilewright.frontends.interface import given_shape
from tilewright.frontends.tensorflow.dataflow import Edge

Shape = tuple[int | str | None, ...]  # a dynamic size may have a name


def chosen(
    role: str, own: Mapping[str, Edge], names: Sequence[str] | None, find: Callable[[str], Edge | None]
) -> dict[str, Edge]:
    """The model's `own` inputs or outputs, or else those named: each one of its own, or a tensor to `find`."""
    if names is None:
        return dict(own)
    found = {}
    for name in names:
        if (tensor := own.get(name) or find(name)) is None:
            raise InputError(f"there is no tensor named {name!r}: the model's own {role} are {list(own)}")
        found[plain(name)] = tensor
    return found


def plain(tensor: str) -> str:
    return tensor.removesuffix(":0")


def narrowed(inputs: Mapping[str, Shape | None], given: Mapping[str, Sequence[int | str]]) -> dict[str, Shape]:
    """The shapes of the inputs, with those given. A size that TensorFlow fixed may be built into the graph."""
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(f"a shape is given for {unknown[0]!r}, but the model's inputs are {list(inputs)}")
    shapes: dict[str, Shape] = {}
    for name, declared in inputs.items():
        if name not in given:
            if declared is None:
                raise InputError(f"the model gives no shape for its input {name!r}: give one in shapes, or --shape")
            shapes[name] = declared
            continue
        shape = shapes[name] = given_shape(name, given[name])
        if declared is not None and (
            len(shape) != len(declared)
            or any(isinstance(old, int) and old != new for old, new in zip(declared, shape, strict=True))
        ):
            raise InputError(f"the input {name!r} was saved with the shape {declared}, so it cannot have {shape}")
    return shapes


def sizes_of(shape: Shape) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]
