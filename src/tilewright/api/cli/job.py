"""A model's file, with the options that every command compiles it by."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.api.cli import terminal
from tilewright.api.cli.feeds import FeedInterface, Feeds, read_feeds
from tilewright.api.cli.passes import pass_report
from tilewright.api.model import Model, compiled, source_text
from tilewright.driver.compiler import Compiler
from tilewright.driver.loaded import Loaded
from tilewright.driver.precision import Precision
from tilewright.driver.records import records_path
from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.interface import Request, Shapes, checked_request
from tilewright.frontends.onnx.importer import default_names, input_ports
from tilewright.frontends.onnx.source import OnnxSource
from tilewright.frontends.opening import source_of
from tilewright.frontends.source import Source
from tilewright.frontends.state_names import StateNames
from tilewright.runtime import saved
from tilewright.runtime.randomness import checked_seed
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads, thread_count
from tilewright.tuning.device import Device


@dataclass(frozen=True)
class Job:
    path: Path
    shapes: Shapes = field(default_factory=dict)
    target: str = "cpu"
    threads: int = field(default_factory=lambda: thread_count(None))
    debug: bool = False
    records: Path | None = None
    precision: str = "f32"
    calibration: tuple[Path, ...] = ()  # each a file of feeds
    device: Device | None = None  # in a cluster, where the model is to run instead of here
    seed: int | None = None
    state: StateNames = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        path: Path,
        shapes: Sequence[str] | None,
        target: str,
        threads: int | None,
        records: Path | None,
        precision: str = "f32",
        calibration: Sequence[Path] | None = None,
        debug: bool = False,
        device: Device | None = None,
        seed: int | None = None,
    ) -> Job:
        seed = checked_seed(seed)
        parsed: dict[str, tuple[int | str, ...]] = {}
        for name, shape in map(_parse_shape, shapes or ()):
            if parsed.setdefault(name, shape) != shape:
                raise InputError(f"--shape is given twice for {name!r}")
        if not saved.is_saved(path):
            target, count = (
                (device.name, device.threads.count) if device else (target, parse_target(target, threads).threads)
            )
            return cls(path, parsed, target, count, debug, records, precision, tuple(calibration or ()), device, seed)
        if parsed or target != "cpu" or records or debug or precision != "f32" or calibration:
            options = "--shape, --target, --precision, --records or --debug"
            raise InputError(f"{path} is compiled already, so it takes no {options}")
        if device:
            count = threads or min(device.threads.count, saved.read(path, mapped=True)[0].threads)
            return cls(path, target=device.name, threads=count, device=device)
        loaded = Loaded(path, threads, None, "pool", seed=seed)
        job = cls(path, threads=loaded.threads.count, seed=seed)
        vars(job)["_loaded"] = loaded  # as if the property had been read
        return job

    def __getstate__(self) -> dict[str, object]:
        """Another process opens the model for itself."""
        return {option.name: getattr(self, option.name) for option in dataclasses.fields(self)}

    @property
    def files(self) -> list[Path]:
        """The files that the job reads, which none of its results may overwrite."""
        own = () if saved.is_saved(self.path) else self._source.files
        return [self.path, *own, *self.calibration, records_path(self.records)]

    @functools.cached_property
    def calibration_feeds(self) -> list[Feeds] | None:
        return [read_feeds(self.interface, (), [path]) for path in self.calibration] or None

    @functools.cached_property
    def interface(self) -> FeedInterface:
        """Read without compiling, so that a wrong input is refused at once."""
        if saved.is_saved(self.path):
            return FeedInterface.of((self._loaded or saved.read(self.path, mapped=True)[0]).inputs)
        if isinstance(self._source, OnnxSource):
            defaults = default_names(model := self._source.parse()[0])
            return FeedInterface.of(input_ports(model, Request(self.shapes, overridden=defaults)), defaults)
        if self.calibration:  # which names the model in the cache, and cannot be read before this
            return FeedInterface.of(self._source.interface(checked_request(self.shapes)).inputs)
        compiler, request = self.prepare()
        return FeedInterface.of(
            (compiler.cached(request) or self._source.interface(request)).inputs
        )  # spares a framework

    @functools.cached_property
    def onnx(self) -> OnnxSource:
        """The model as the other engines take it."""
        if self._loaded is not None or not isinstance(self._source, OnnxSource):
            raise UnsupportedError(f"no other engine can run {self.path}: they need an ONNX file")
        return self._source

    def with_default_shapes(self, shapes: Shapes) -> Job:
        return self if saved.is_saved(self.path) else dataclasses.replace(self, shapes={**shapes, **self.shapes})

    def with_state(self, pairs: Sequence[str] | None) -> Job:
        names = dict(text.partition("=")[::2] for text in pairs or ())
        if not all(names.values()):
            raise InputError(f"--state must look like INPUT=OUTPUT or 'past.*=present.*', but is {pairs}")
        return dataclasses.replace(self, state=names) if names else self

    def compile(self) -> Model:
        if self._loaded is not None:
            return Model(self._loaded)
        return compiled(self._compiler(self._source), checked_request(self.shapes), self.records)

    def compile_onnx(self, outputs: Sequence[str]) -> Model:
        """For any values of an ONNX model."""
        return compiled(self._compiler(self.onnx), checked_request(self.shapes, outputs), self.records)

    def text(self, stage: str) -> str:
        with terminal.progress():
            return source_text(*self.prepare(), stage)

    def pass_report(self, after: str | None, with_times: bool) -> str:
        with terminal.progress():
            return pass_report(*self.prepare(), after, with_times)

    def prepare(self) -> tuple[Compiler, Request]:
        compiler = self._compiler(self._source).with_records(self.records)
        return compiler, checked_request(self.shapes, state=self.state)

    @functools.cached_property
    def _loaded(self) -> Loaded | None:
        if self.device or not saved.is_saved(self.path):
            return None
        return Loaded(self.path, self.threads, None, "pool", seed=self.seed)

    @functools.cached_property
    def _source(self) -> Source:
        return source_of(self.path)

    def _compiler(self, source: Source) -> Compiler:
        target = self.device.target if self.device else parse_target(self.target, self.threads)
        lower = Precision.of(self.precision, self.calibration_feeds)
        return Compiler(source, target, Threads.of(self.threads), self.debug, precision=lower, seed=self.seed)


def _parse_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, _, listed = text.rpartition("=")  # a name may hold "=", and a size never does
    listed = listed.strip().strip("[()]").strip().removesuffix(",")
    separator = "x" if re.fullmatch(r"[0-9]+(x[0-9]+)+", listed) else ","
    sizes = [size.strip() for size in listed.split(separator)] if listed else []
    if not name or not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d][\w.]*", size) for size in sizes):
        raise InputError(f"--shape must look like NAME=1,3,224,224 or NAME=batch,128, but is {text!r}")
    return name, tuple(int(size) if size.isdecimal() else size for size in sizes)
