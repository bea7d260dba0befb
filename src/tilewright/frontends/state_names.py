"""The `state` option: which output replaces which input, by names with at most one `*`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.errors import InputError, UnsupportedError
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import Port
from tilewright.ir.state import StatePair

StateNames = Mapping[str, str]
MAX_LISTED = 8


def checked_state(state: StateNames | None) -> dict[str, str]:
    if state is None:
        return {}
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for item in state.items() for name in item):
        raise InputError(f"state must be a dict from inputs to outputs, such as {{'past.*': 'present.*'}}: {state!r}")
    for old, new in state.items():
        if old.count("*") != new.count("*") or old.count("*") > 1:
            raise InputError(f"in state, {old!r} and {new!r} must have one * each, or none")
    return dict(state)


def state_pairs(state: StateNames, inputs: Sequence[Port], outputs: Sequence[Port]) -> list[StatePair]:
    """Returns the pairs in the order of the inputs."""
    replacements: dict[str, str] = {}
    for old, new in state.items():
        matches = {port.name: text for port in inputs if (text := _starred(old, port.name)) is not None}
        if not matches:
            raise InputError(f"in state, {old!r} matches no input: the model takes {_listed(inputs)}")
        for name, text in matches.items():
            if replacements.setdefault(name, output := new.replace("*", text)) != output:
                raise InputError(f"in state, both {replacements[name]!r} and {output!r} are to replace {name!r}")
    by_name = {port.name: port for port in outputs}
    pairs = []
    for port in (port for port in inputs if port.name in replacements):
        name = replacements[port.name]
        if name not in by_name:
            raise InputError(
                f"there is no output {name!r} to replace {port.name!r}: the model gives {_listed(outputs)}"
            )
        if any(one.tensor_count > 1 or one.dtype is STRING for one in (port, by_name[name])):
            raise UnsupportedError(f"{port.name!r} cannot be state, which must be a plain tensor of numbers")
        pairs.append(StatePair(port.name, name))
    return pairs


def _starred(pattern: str, name: str) -> str | None:
    """Returns the text that the pattern's `*` stands for in a name, or None if they do not match."""
    before, star, after = pattern.partition("*")
    if not star:
        return "" if name == pattern else None
    rest = name.removeprefix(before)
    return rest.removesuffix(after) if name.startswith(before) and rest.endswith(after) else None


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports[:MAX_LISTED]) + ", ..." * (len(ports) > MAX_LISTED)
