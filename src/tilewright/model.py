"""`compile`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tilewright.driver.build import Progress
from tilewright.driver.compiler import Compiler
from tilewright.driver.source import Source
from tilewright.driver.variants import Variants
from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.onnx.importer import Request
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import NeedsFeeds, Port
from tilewright.runtime import measure
from tilewright.target import parse_target

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto
Shapes = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class ValueInfo:
    """An input or output. A size is a name or a formula if each call decides it, and `shape` None if the rank is open."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None


class Model:
    """A compiled model. Several threads may call it at once."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._only = None if variants.defaults else variants.usual
        self.inputs = list(map(_described, variants.inputs))
        self.outputs = list(map(_described, variants.outputs))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(value.name) for value in values) for values in (self.inputs, self.outputs))
        return f"<tilewright model: {inputs} -> {outputs}>"

    def run(self, feeds: Mapping[str, Any], out: Sequence[Any] | None = None) -> list[Any]:
        """The outputs, in the graph's order, for arrays given by input name. `out` is arrays to write them into."""
        try:
            if self._only is not None:
                return self._only.run(feeds, out)
            runner, rest = self._variants.select(feeds)
            return runner.run(rest, out)
        except InputError as error:
            return self._variants.run_specialised(feeds, out, error)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs on inputs given in order or by name, and returns the one output, or a tuple of several."""
        names = [value.name for value in self.inputs]
        if len(positional) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, {names}, but {len(positional)} are given")
        feeds = dict(zip(names, positional, strict=False))
        if twice := [name for name in named if name in feeds]:
            raise InputError(f"the input {twice[0]!r} is given both by position and by name")
        outputs = self.run(feeds | named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(self, feeds: Mapping[str, Any]) -> measure.Profile:
        """The time of each kernel, with the nodes that it came from. It prints as a table."""
        return measure.profile(*self._variants.select(feeds))

    def benchmark(self, feeds: Mapping[str, Any]) -> measure.Benchmark:
        """The latency of `run`, from about a second of calls."""
        return measure.benchmark(lambda: self.run(feeds))

    def source(self, stage: str = "asm") -> str:
        """The model as text at some stage: "graph", "schedule", "loops", "llvm" or "asm"."""
        return source_text(self._variants.compiler, self._variants.request, stage)


def compile(
    model: ModelSource,
    shapes: Shapes | None = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    outputs: Sequence[str] | None = None,
    debug: bool = False,
) -> Model:
    """Compiles an ONNX model, given as a path, bytes or a `ModelProto`, or takes it from the cache.

    shapes: for some inputs, sizes to compile for, or names for sizes to leave open.
    target: "cpu" for this processor, the name of another, or "llvm -mtriple=... -mcpu=...".
    threads: by default `TILEWRIGHT_NUM_THREADS`, or else the cores that this process may use.
    outputs: names of any values in the graph, to return instead of the model's own outputs.
    debug: checks every read and write as the model runs.
    """
    return Model(Variants(*prepare(model, shapes, target, threads, outputs, debug)))


def prepare(
    model: ModelSource,
    shapes: Shapes | None,
    target: str,
    threads: int | None,
    outputs: Sequence[str] | None,
    debug: bool,
    progress: Progress = lambda _: None,
) -> tuple[Compiler, Request]:
    if shapes is not None and not (
        isinstance(shapes, Mapping) and all(isinstance(s, Sequence) for s in shapes.values())
    ):
        raise InputError(f"shapes must be a dict from input names to shapes, but is {shapes!r}")
    if outputs is not None and not (isinstance(outputs, Collection) and all(isinstance(name, str) for name in outputs)):
        raise InputError(f"outputs must be a list of names, but is {outputs!r}")
    names = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    request = Request({name: tuple(shape) for name, shape in (shapes or {}).items()}, names)
    return Compiler(Source(model), parse_target(target, threads), bool(debug), progress), request


def source_text(compiler: Compiler, request: Request, stage: str) -> str:
    try:
        return compiler.text(request, stage)
    except NeedsFeeds as needs:
        names = [*needs.values, *needs.ranks, *(name for name, _ in needs.sizes)]
        raise UnsupportedError(
            f"the model's code depends on what {names} are fed: give their shapes, or store their values"
        ) from None


def _described(port: Port) -> ValueInfo:
    return ValueInfo(port.name, np.dtype(object) if port.dtype is STRING else port.dtype.numpy, port.shape)
