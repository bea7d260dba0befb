"""Finds the executable for some feeds.

Most models have just one. Another is compiled when a stored default is overridden, or when a rank depends on the
feeds: on their values, their own ranks, or their sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.driver.compiler import Compiler
from tilewright.driver.runnable import obstacle_to
from tilewright.errors import InputError, ResourceError, UnsupportedError
from tilewright.frontends.interface import Request
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import RANK_GUESSED, NeedsFeeds, Port
from tilewright.ir.strings import StringTable
from tilewright.runtime.containers import open_shape
from tilewright.runtime.executable import Executable
from tilewright.runtime.feeds import check_names, check_sizes, dense_array
from tilewright.runtime.runner import Runner
from tilewright.runtime.runners import runner_for

MAX_VARIANTS = 64


class Variants:
    def __init__(self, compiler: Compiler, request: Request) -> None:
        self._compiler, self._request = compiler, request
        self.threads = compiler.threads
        self._executable: Executable | None = None
        self.usual: Runner | None = None  # for feeds that override no default
        self.tuned: tuple[bool, ...] = ()
        self._needs = NeedsFeeds()
        self._runners: dict[object, Runner] = {}
        self._compiling = threading.Lock()
        self._obstacle: str | None = None
        try:
            executable = compiler.executable(request)
        except NeedsFeeds as needs:
            self._needs = needs
            self.inputs, self.outputs, defaults = compiler.source.interface(request)
            self.defaults = frozenset(defaults)
        else:
            self.inputs, self.outputs, self.defaults = (
                executable.inputs,
                executable.outputs,
                frozenset(executable.defaults),
            )
            self.tuned = executable.tuned
            self._executable = executable
            self._obstacle = obstacle_to(executable)
            self.usual = None if self._obstacle else runner_for(executable, self.threads)

    def origin(self) -> tuple[Compiler, Request]:
        return self._compiler, self._request

    def executables(self, targets: Sequence[str] | None) -> Sequence[Executable]:
        """What to save: this model's own code, or code for each of some targets. May raise NeedsFeeds."""
        if targets is None:
            return [self._executable or self._compiler.executable(self._request)]
        return self._compiler.executables(self._request, targets)

    def run_specialised(self, feeds: Mapping[str, Any], out: Sequence[Any] | None, error: InputError) -> list[Any]:
        """If `error` is from a wrong guess at a rank, runs a variant for the sizes fed: just the 1s, if they do."""
        for only_ones in (True, False):
            if not str(error).endswith(RANK_GUESSED):
                break
            sizes = {
                (port.name, axis): size
                for port in self._ports.values()
                if port.name in feeds and not (port.sequence or port.optional)
                for axis, size in enumerate(self._array(port.name, feeds).shape)
                if size == 1 or not only_ones
            }
            runner, rest = self.select(feeds, sizes)
            try:
                return runner.run(rest, out)
            except InputError as again:
                error = again
        raise error

    def select(
        self, feeds: Mapping[str, Any], sizes: Mapping[tuple[str, int], int] | None = None
    ) -> tuple[Runner, Mapping[str, Any]]:
        """The runner, and the feeds that are not compiled into it. `sizes` are compiled into it too."""
        if self._obstacle:
            raise ResourceError(f"the model cannot run here: {self._obstacle}")
        check_names(
            feeds,
            [port.name for port in self.inputs if not port.optional],
            {*self.defaults, *(p.name for p in self.inputs)},
        )
        if self.usual is not None and self.defaults.isdisjoint(feeds) and not sizes:
            return self.usual, feeds
        with self._compiling:
            while True:
                request = self._request_for(feeds)
                request = dataclasses.replace(request, sizes={**request.sizes, **(sizes or {})})
                try:
                    return self._runner(request), {name: x for name, x in feeds.items() if name not in request.pinned}
                except NeedsFeeds as needs:
                    self._learn(needs)

    def _runner(self, request: Request) -> Runner:
        key = repr(
            (
                request.shapes,
                request.overridden,
                request.sizes,
                [(n, x.shape, x.tolist()) for n, x in request.pinned.items()],
            )
        )
        runner = self._runners.pop(key, None) or self._new_runner(request)
        self._runners[key] = runner  # now the last to go
        if len(self._runners) > MAX_VARIANTS:
            del self._runners[next(iter(self._runners))]
        return runner

    def _new_runner(self, request: Request) -> Runner:
        executable = self._compiler.executable(request)
        if obstacle := obstacle_to(executable):
            raise ResourceError(f"the model cannot run here: {obstacle}")
        return runner_for(executable, self.threads)

    def _learn(self, more: NeedsFeeds) -> None:
        old = self._needs
        new = [tuple(dict.fromkeys(getattr(old, kind) + getattr(more, kind))) for kind in ("values", "ranks", "sizes")]
        if new == [old.values, old.ranks, old.sizes]:
            raise UnsupportedError("a rank depends on something that the feeds do not settle")
        self._needs = NeedsFeeds(*new)

    def _request_for(self, feeds: Mapping[str, Any]) -> Request:
        needs = self._needs
        shapes = {name: open_shape(name, feeds.get(name)) for name in needs.ranks}
        return dataclasses.replace(
            self._request,
            shapes={**self._request.shapes, **shapes},
            overridden=sorted(self.defaults.intersection(feeds)),
            pinned={name: self._array(name, feeds) for name in needs.values if name in feeds},
            sizes={(name, axis): self._array(name, feeds).shape[axis] for name, axis in needs.sizes if name in feeds},
        )

    def _array(self, name: str, feeds: Mapping[str, Any]) -> np.ndarray:
        port, strings = self._ports[name], StringTable()
        array = np.array(dense_array(port, feeds[name], strings))
        check_sizes(port, array)
        return strings.decode(array) if port.dtype is STRING else array

    @functools.cached_property
    def _ports(self) -> dict[str, Port]:
        request = dataclasses.replace(self._request, overridden=self.defaults)
        return {port.name: port for port in self._compiler.source.interface(request).inputs}
