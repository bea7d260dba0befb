"""A model's file, with the options that every command compiles it by."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.cli import terminal
from tilewright.driver.build import Progress
from tilewright.driver.compiler import Compiler
from tilewright.driver.loaded import Loaded
from tilewright.driver.source import OnnxSource
from tilewright.errors import InputError
from tilewright.frontends.interface import Request, Shapes
from tilewright.frontends.onnx.importer import default_names, input_ports
from tilewright.ir.program import Port
from tilewright.model import Model, compiled, load, prepare, source_text
from tilewright.runtime import saved
from tilewright.runtime.threads import thread_count
from tilewright.schedule.records import Records
from tilewright.target import parse_target


@dataclass(frozen=True)
class Interface:
    ports: dict[str, Port]  # all that may be fed
    required: list[str]


@dataclass(frozen=True)
class Job:
    path: Path
    shapes: Shapes = field(default_factory=dict)
    target: str = "cpu"
    threads: int = field(default_factory=lambda: thread_count(None))
    debug: bool = False
    records: Path | None = None

    @classmethod
    def parse(
        cls,
        path: Path,
        shapes: Sequence[str] | None,
        target: str,
        threads: int | None,
        records: Path | None,
        debug: bool = False,
    ) -> Job:
        parsed: dict[str, tuple[int | str, ...]] = {}
        for name, shape in map(_parse_shape, shapes or ()):
            if parsed.setdefault(name, shape) != shape:
                raise InputError(f"--shape is given twice for {name!r}")
        if saved.is_saved(path):
            if parsed or target != "cpu" or records or debug:
                raise InputError(f"{path} is compiled already, so it takes no --shape, --target, --records or --debug")
            threads = Loaded(path, threads, None, "pool").threads.count
        return cls(path, parsed, target, parse_target(target, threads).threads, debug, records)

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.records is None else [self.path, self.records]

    @functools.cached_property
    def interface(self) -> Interface:
        """Read without compiling, so that a wrong input is refused at once."""
        if saved.is_saved(self.path):
            stored = Loaded(self.path, self.threads, None, "pool").inputs
            return Interface({port.name: port for port in stored}, [port.name for port in stored if not port.optional])
        model = OnnxSource(self.path).parse()[0]
        defaults = default_names(model)
        ports = input_ports(model, Request(self.shapes, overridden=defaults))
        required = [port.name for port in ports if not port.optional and port.name not in defaults]
        return Interface({port.name: port for port in ports}, required)

    def with_default_shapes(self, shapes: Shapes) -> Job:
        return dataclasses.replace(self, shapes={**shapes, **self.shapes})

    def compile(self, progress: Progress = lambda _: None, outputs: Sequence[str] | None = None) -> Model:
        if outputs is None and saved.is_saved(self.path):
            return load(self.path, threads=self.threads)
        return compiled(*self._prepare(progress, outputs), self.records)

    def text(self, stage: str) -> str:
        with terminal.progress() as progress:
            return source_text(*self.prepare(progress), stage)

    def prepare(self, progress: Progress) -> tuple[Compiler, Request]:
        compiler, request = self._prepare(progress)
        records = Records(self.records, compiler.target, must_exist=self.records is not None)
        return compiler.with_records(records), request

    def _prepare(self, progress: Progress, outputs: Sequence[str] | None = None) -> tuple[Compiler, Request]:
        return prepare(self.path, self.shapes, self.target, self.threads, outputs, self.debug, progress)


def _parse_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, _, listed = text.rpartition("=")  # a name may hold "=", and a size never does
    listed = listed.strip().strip("[()]").strip().removesuffix(",")
    separator = "x" if re.fullmatch(r"[0-9]+(x[0-9]+)+", listed) else ","
    sizes = [size.strip() for size in listed.split(separator)] if listed else []
    if not name or not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d][\w.]*", size) for size in sizes):
        raise InputError(f"--shape must look like NAME=1,3,224,224 or NAME=batch,128, but is {text!r}")
    return name, tuple(int(size) if size.isdecimal() else size for size in sizes)
