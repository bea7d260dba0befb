"""Compiles one source with one set of options, as many variants of it as its feeds call for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilewright.driver import cache
from tilewright.driver.build import Build, Progress
from tilewright.driver.source import Source
from tilewright.errors import Error, ModelError, ResourceError, UnsupportedError
from tilewright.frontends.onnx.importer import Request, default_names, import_model
from tilewright.ir.program import Program
from tilewright.runtime.executable import Executable
from tilewright.target import Target


@dataclass(frozen=True)
class Compiler:
    source: Source
    target: Target
    debug: bool
    progress: Progress

    def executable(self, request: Request) -> Executable:
        pinned = [(name, x.dtype.name, x.shape, x.tolist()) for name, x in request.pinned.items()]
        name = cache.key(self.source.digest, self.target, self.debug, dataclasses.replace(request, pinned={}), pinned)
        found = cache.load(name)
        if found is not None and found.external_data == self.source.external_digests(dict(found.external_data)):
            return found
        try:
            program, defaults, external = self._import(request)
            built = Build(program, self.target, self.debug, self.progress).executable()
        except MemoryError:
            raise ResourceError(f"there is not enough memory to compile {self.source.label}") from None
        built = dataclasses.replace(built, defaults=defaults, external_data=self.source.external_digests(external))
        cache.store(name, built)
        return built

    def text(self, request: Request, stage: str) -> str:
        return Build(self._import(request)[0], self.target, self.debug, self.progress).text(stage)

    def _import(self, request: Request) -> tuple[Program, tuple[str, ...], list[str]]:
        self.progress("reading the model")
        model, reader = self.source.parse()
        try:
            program = import_model(model, reader, request)
        except (ModelError, UnsupportedError) as error:
            raise _in_file(error, self.source) from error.__cause__
        return program, tuple(default_names(model)), list(reader.external_files)


def _in_file(error: Error, source: Source) -> Error:
    return error if source.path is None else type(error)(f"{source.label}: {error}")
