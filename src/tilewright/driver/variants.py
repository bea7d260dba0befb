"""Finds the executable for some feeds.

Most models have just one. Another is compiled when a stored default is overridden, or when a rank depends on the
feeds: on their values, their own ranks, or their sizes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.driver import pickling
from tilewright.driver.compiler import Compiler
from tilewright.driver.runnable import obstacle_to, threads_here
from tilewright.errors import Error, InputError, ModelError, ResourceError, UnsupportedError
from tilewright.frontends.interface import Request, Shapes, names_apart
from tilewright.frontends.onnx.source import OnnxSource
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import SIZES_GUESSED, NeedsFeeds, Port
from tilewright.ir.strings import StringTable
from tilewright.runtime import forking
from tilewright.runtime.containers import dynamic_shape
from tilewright.runtime.executable import Executable, StatePort
from tilewright.runtime.feeds import check_names, check_sizes, dense_array
from tilewright.runtime.randomness import RandomSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.runners import runner_for

Run = Callable[[Runner, Mapping[str, Any]], list[Any]]  # runs a variant on the feeds that it takes
MAX_VARIANTS = 64  # beyond which the least recently used is dropped
_NOT_PICKLED = ("_compiling", "_obstacle", "usual", "_runners")


@dataclasses.dataclass(frozen=True)
class _PickledCompiler:
    """It is unpickled only when needed, since most workers just run the code that came with it."""

    files: Sequence[Path]
    data: bytes | None
    problem: str = ""  # why there is no data

    def unpickled(self) -> Compiler:
        if self.data is None:
            raise UnsupportedError(f"this copy holds only machine code, as {self.problem}")
        compiler: Compiler = pickle.loads(self.data)
        return compiler


class Variants:
    """The executables compiled so far for one model, and the compiler to make more with."""

    def __init__(self, compiler: Compiler, request: Request) -> None:
        self._request = request
        self.threads = compiler.threads
        self._random = RandomSource(compiler.seed)
        self._executable: Executable | None = None
        self.tuned: tuple[bool, ...] = ()
        self.states: tuple[StatePort, ...] = ()
        self._needs = NeedsFeeds()
        try:
            executable = compiler.executable(request)
        except NeedsFeeds as needs:
            if request.state:  # which could not be made before the first call
                raise _depends_on_feeds(needs) from None
            # No code holds the weights yet, and the files may be gone by the first call.
            compiler = dataclasses.replace(compiler, source=compiler.source.in_memory())
            self._needs = needs
            self.inputs, self.outputs, defaults = compiler.source.interface(request)
        else:
            self._executable, self.tuned, self.states = executable, executable.tuned, executable.states
            self.inputs, self.outputs, defaults = executable.inputs, executable.outputs, executable.defaults
            compiler.warn_of_unused_records(self.tuned)
        self.defaults = frozenset(defaults)
        self._origin: Compiler | _PickledCompiler = compiler
        self._link({})

    def _link(self, variants: Mapping[str, Executable]) -> None:
        """Makes the lock and the runners, which belong to one process and are never pickled."""
        self._compiling = forking.Lock()
        self._obstacle = obstacle_to(self._executable) if self._executable else None
        self.usual: Runner | None = None  # for feeds that override no default
        if self._executable and not self._obstacle:
            self.usual = runner_for(self._executable, self.threads, self._random)
        self._runners = {
            key: runner_for(executable, self.threads, self._random)
            for key, executable in variants.items()
            if obstacle_to(executable) is None
        }

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds all the code compiled so far, so that running it again needs no source."""
        with self._compiling:
            state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
            state["variants"] = {key: runner.executable for key, runner in self._runners.items()}
        if isinstance(self._origin, Compiler):
            state["_origin"] = self._pickled(self._origin)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.threads = threads_here(self.threads)
        self._link(vars(self).pop("variants"))

    def _pickled(self, compiler: Compiler) -> _PickledCompiler:
        """If feeds may call for another variant, the source's files go along, as they may be missing over there."""
        source, usual = compiler.source, self._executable
        if self.defaults or (usual and any(message.endswith(SIZES_GUESSED) for message in usual.messages)):
            with contextlib.suppress(Error):  # they have changed, and the copy will say so as this model would
                source = source.in_memory()
        try:
            data = pickling.dumps(dataclasses.replace(compiler, source=source))
        except (pickle.PicklingError, TypeError) as error:  # as for a custom operator that holds a lock
            problem = f"the model's source cannot be pickled ({error})"
            if usual is None:
                raise UnsupportedError(f"{problem}, and its code depends on its feeds") from error
            return _PickledCompiler(compiler.files, None, problem)
        return _PickledCompiler(compiler.files, data)

    @property
    def _compiler(self) -> Compiler:
        if isinstance(origin := self._origin, _PickledCompiler):
            origin = self._origin = origin.unpickled()
        return origin

    @property
    def files(self) -> Sequence[Path]:
        """The files that the model was compiled from."""
        return self._origin.files

    def stateful(self) -> Runner | None:
        """Returns the runner to make a new state for, or None if the model keeps none."""
        if self._obstacle:
            raise ResourceError(f"the model cannot run here: {self._obstacle}")
        return self.usual if self.states else None

    def origin(self) -> tuple[Compiler, Request]:
        return self._compiler, self._request

    def executables(self, targets: Sequence[str] | None) -> Sequence[Executable]:
        """Returns the code to save: this model's own, or that for each of some targets. May raise NeedsFeeds."""
        if targets is None:
            return [self._executable or self._compiler.executable(self._request)]
        return self._compiler.executables(self._request, targets)

    def run_specialised(self, feeds: Mapping[str, Any], run: Run, error: InputError) -> list[Any]:
        """If `error` is from a wrong guess about sizes, runs a variant that does without the guess.

        It tries three, from the most general: one in which axes of one name may differ, one that fixes the sizes
        that are fed as 1, and one that fixes every size.
        """
        if shapes := self._names_apart(feeds):
            with contextlib.suppress(InputError, ModelError):  # the first error names the input at fault
                runner, rest = self.select(feeds, shapes=shapes)
                try:
                    return run(runner, rest)
                except InputError as again:
                    if str(again).endswith(SIZES_GUESSED):
                        error = again
        for only_ones in (True, False):
            if not str(error).endswith(SIZES_GUESSED):
                break
            sizes = {
                (port.name, axis): size
                for port in self._ports.values()
                if port.name in feeds and port.tensor_count == 1
                for axis, size in enumerate(self._array(port.name, feeds).shape)
                if size == 1 or not only_ones
            }
            runner, rest = self.select(feeds, sizes)
            try:
                return run(runner, rest)
            except InputError as again:
                error = again
        raise error

    def _names_apart(self, feeds: Mapping[str, Any]) -> Shapes:
        """Returns new shapes for the inputs, if the feeds differ on axes to which an ONNX file gives one name."""
        if not isinstance(feeds, Mapping):
            return {}
        fed = {name: tuple(getattr(feed, "shape", ())) for name, feed in feeds.items()}
        ports = [
            port
            for port in self.inputs
            if port.shape and len(port.shape) == len(fed.get(port.name, ())) and port.name not in self._request.shapes
        ]
        shapes = names_apart([port for port in ports if port.tensor_count == 1], fed)
        return shapes if shapes and isinstance(self._compiler.source, OnnxSource) else {}

    def select(
        self,
        feeds: Mapping[str, Any],
        sizes: Mapping[tuple[str, int], int] | None = None,
        shapes: Shapes | None = None,
    ) -> tuple[Runner, Mapping[str, Any]]:
        """Returns a runner, and the feeds that are not compiled into it. `sizes` and `shapes` specialise it."""
        if self._obstacle:
            raise ResourceError(f"the model cannot run here: {self._obstacle}")
        check_names(
            feeds,
            [port.name for port in self.inputs if not port.optional],
            {*self.defaults, *(p.name for p in self.inputs)},
        )
        if self.usual is not None and self.defaults.isdisjoint(feeds) and not (sizes or shapes):
            return self.usual, feeds
        with self._compiling:
            while True:
                request = self._request_for(feeds)
                request = dataclasses.replace(
                    request, sizes={**request.sizes, **(sizes or {})}, shapes={**request.shapes, **(shapes or {})}
                )
                try:
                    return self._runner(request), {name: x for name, x in feeds.items() if name not in request.pinned}
                except NeedsFeeds as needs:
                    self._learn(needs)

    def _runner(self, request: Request) -> Runner:
        pinned = [(name, array.shape, array.tolist()) for name, array in request.pinned.items()]
        key = repr((request.shapes, request.overridden, request.sizes, pinned))
        runner = self._runners.pop(key, None) or self._new_runner(request)
        self._runners[key] = runner  # now the most recently used
        if len(self._runners) > MAX_VARIANTS:
            del self._runners[next(iter(self._runners))]
        return runner

    def _new_runner(self, request: Request) -> Runner:
        executable = self._compiler.executable(request)
        if self._executable is None and not self._runners:
            self._compiler.warn_of_unused_records(executable.tuned)
        if obstacle := obstacle_to(executable):
            raise ResourceError(f"the model cannot run here: {obstacle}")
        return runner_for(executable, self.threads, self._random)

    def _learn(self, more: NeedsFeeds) -> None:
        """Adds to what the code is known to depend on, so that the next request holds it."""
        old = self._needs
        new = [tuple(dict.fromkeys(getattr(old, kind) + getattr(more, kind))) for kind in ("values", "ranks", "sizes")]
        if new == [old.values, old.ranks, old.sizes]:
            raise UnsupportedError("a rank depends on something that the feeds do not settle")
        self._needs = NeedsFeeds(*new)

    def _request_for(self, feeds: Mapping[str, Any]) -> Request:
        needs = self._needs
        shapes = {name: dynamic_shape(name, feeds.get(name)) for name in needs.ranks}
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


@contextlib.contextmanager
def without_feeds() -> Iterator[None]:
    """Turns a need for feeds into an error, for work such as saving, which has none."""
    try:
        yield
    except NeedsFeeds as needs:
        raise _depends_on_feeds(needs) from None


def _depends_on_feeds(needs: NeedsFeeds) -> UnsupportedError:
    names = [*needs.values, *needs.ranks, *(name for name, _ in needs.sizes)]
    return UnsupportedError(
        f"the model's code depends on what {names} are fed: give their shapes, or store their values"
    )
