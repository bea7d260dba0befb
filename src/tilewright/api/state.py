"""The state that users hold."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable
from tilewright.runtime.feeds import check_sizes, dense_array
from tilewright.runtime.runner import Runner
from tilewright.runtime.state import StateStore


class State:
    """The tensors that a model keeps between calls, from `Model.new_state`. One state serves one call at a time.

    `state[name]` is a copy of one of them. Assign to it to cut a cache short, or to reorder beams. Iterating gives the
    names, so `dict(state)` is a copy of them all.

    Example:
        state = model.new_state()
        (logits,) = model.run({"input_ids": ids}, state=state)
        state["past.0.key"] = state["past.0.key"][:, :, :10]
    """

    def __init__(self, runner: Runner | None) -> None:
        self._runner = runner
        self._store = runner.new_state() if runner and runner.executable.states else None
        self._ports = {port.name: port for port in runner.executable.states} if runner else {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<tilewright state of {len(self)} tensors>"

    def __len__(self) -> int:
        return len(self._ports)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ports)

    def __contains__(self, name: object) -> bool:
        return name in self._ports

    def __getitem__(self, name: str) -> np.ndarray:
        number = self._number(name)
        with self._held() as store:
            return store.read(number)

    def __setitem__(self, name: str, value: Any) -> None:
        number = self._number(name)
        port = Port(name, self._ports[name].dtype, self._ports[name].shape)
        array = dense_array(port, value, StringTable())
        check_sizes(port, array)
        with self._held() as store:
            store.write(number, array)

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("a state cannot be pickled: keep `dict(state)`, and give that to `model.new_state` later")

    def keys(self) -> list[str]:
        """Returns the names of the tensors.

        Example:
            first_name = state.keys()[0]
        """
        return list(self._ports)

    def copy(self) -> State:
        """Returns a state with the same values, which then goes its own way.

        Example:
            after_prompt = state.copy()
        """
        other = State(self._runner)
        if other._store is not None:
            with self._held() as store:
                _copy(store, other._store)
        return other

    def reset(self) -> None:
        """Makes it as a new state is.

        Example:
            state.reset()
        """
        if self._store is not None:
            with self._held() as store:
                store.unset()

    def _number(self, name: str) -> int:
        if name not in self._ports:
            raise InputError(f"the state has no tensor named {name!r}: it has {list(self._ports)}")
        return list(self._ports).index(name)

    @contextlib.contextmanager
    def _held(self) -> Iterator[StateStore]:
        assert self._store is not None
        if not self._lock.acquire(blocking=False):
            raise InputError("the state is in use: give each thread a state of its own, from `new_state` or `copy`")
        try:
            yield self._store
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _lent_to(self, runner: Runner, *, commits: bool) -> Iterator[StateStore | None]:
        """Gives the store for a call. It moves to a new one for other code, such as that of a variant."""
        if runner is not self._runner and _kinds(runner) != _kinds(self._runner):
            raise InputError("the state is another model's: make one with this model's `new_state`")
        if self._store is None:
            yield None
            return
        with self._held() as store:
            if not runner.can_use(store):
                _copy(store, moved := runner.new_state())
                self._runner, self._store = runner, moved
            self._store.commits = commits
            yield self._store


def _kinds(runner: Runner | None) -> Mapping[str, object]:
    ports = runner.executable.states if runner else ()
    return {port.name: (number, port.dtype, len(port.shape)) for number, port in enumerate(ports)}


def _copy(source: StateStore, target: StateStore) -> None:
    for number in range(len(source.table)):
        if source.is_set(number):
            target.write(number, source.read(number))
