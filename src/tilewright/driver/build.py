"""The whole pipeline, from an imported program to an executable. Each stage is done when first asked for."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence

from tilewright.codegen.gpu.source.dialects import DIALECTS
from tilewright.codegen.gpu.source.kernels import device_code
from tilewright.codegen.host.lowering import HostProgram, lower_graph
from tilewright.codegen.host.offload import offloaded
from tilewright.codegen.host.printer import program_text
from tilewright.codegen.kernels import Function, GpuFunction
from tilewright.codegen.library import Library
from tilewright.codegen.llvm.machine import Modules
from tilewright.errors import InputError
from tilewright.ir.definitions import HostCall
from tilewright.ir.graph import Graph, Node, Origin, Tensor
from tilewright.ir.printer import graph_text
from tilewright.ir.program import Program
from tilewright.ir.random import takes_state, with_state_fed
from tilewright.ir.verify import verify_block, verify_graph
from tilewright.passes.pipeline import passes, run_passes
from tilewright.runtime.executable import ENTRY, DeviceCode, Executable, Site, TensorKind, TextCall
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.text_functions import TEXT_FUNCTIONS
from tilewright.schedule.default import Scheduler, default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

STAGES = ("graph", "schedule", "loops", "llvm", "asm", *DIALECTS)
NAMED_OPERATORS = 4
Progress = Callable[[str], None]


class Build:
    def __init__(
        self,
        program: Program,
        target: Target,
        debug: bool = False,
        progress: Progress = lambda _: None,
        scheduler: Scheduler = default_schedule,
        algorithms: Knobs | None = None,
        exported_as: str | None = None,
    ) -> None:
        """`exported_as` starts every symbol, so that several models can be linked into one program."""
        self._exported_as = exported_as
        self.program, self._target, self._debug, self._progress = program, target, debug, progress
        self.algorithms = algorithms or Knobs()
        self.library = Library(target, debug, scheduler)
        self._messages: dict[str, int] = {}  # by the number that a failure reports

    @functools.cached_property
    def graph(self) -> Graph:
        self._progress("optimising the graph")
        steps = () if self.program.is_grouped else passes(self._target, self.algorithms)
        graph = run_passes(with_state_fed(self.program.graph), steps)
        if self._debug:
            verify_graph(graph)
        return graph

    @functools.cached_property
    def host(self) -> HostProgram:
        graph = self.graph
        self._progress("scheduling kernels")
        return lower_graph(graph, self.library)

    @functools.cached_property
    def functions(self) -> dict[Function, str]:
        self.host  # noqa: B018  (lowering fills the library)
        names = {
            function: f"{entry.name}_{n}" if n else entry.name
            for entry in self.library.entries.values()
            for n, function in enumerate(entry.lowered.functions)
        }
        for function in names if self._debug else ():
            verify_block(function.body, function.buffers, function.grid)
        return names

    @functools.cached_property
    def _symbols(self) -> dict[Function, str]:
        """A kernel's symbol names its operators too, for debuggers and profilers."""
        operators: dict[str, list[str]] = {}
        for site in self.host.sites:
            if site.kernel not in operators:
                operators[site.kernel] = [re.sub(r"\W", "", o.operator, flags=re.ASCII)[:32] for o in site.origins]
        prefix = [self._exported_as] if self._exported_as else []
        return {
            function: "_".join(
                [*prefix, name, *list(dict.fromkeys(operators[name.partition("_")[0]]))[:NAMED_OPERATORS]]
            )
            for function, name in self.functions.items()
        }

    @functools.cached_property
    def _on_gpu(self) -> dict[GpuFunction, str]:
        return {function: name for function, name in self._symbols.items() if isinstance(function, GpuFunction)}

    @functools.cached_property
    def _entry(self) -> HostProgram:
        return offloaded(self.host, list(self._on_gpu)) if self._target.gpu else self.host

    @functools.cached_property
    def modules(self) -> Modules:
        names = {function: name for function, name in self._symbols.items() if function not in self._on_gpu}
        entry = f"{self._exported_as}_main" if self._exported_as else ENTRY
        return Modules(self._entry, names, self._target, entry, self._message_number)

    @functools.cached_property
    def device_code(self) -> DeviceCode | None:
        gpu = self._target.gpu
        return device_code(self._on_gpu, gpu, self._message_number) if gpu else None

    def _message_number(self, message: str) -> int:
        return self._messages.setdefault(message, len(self._messages) + 1)

    def executable(self) -> Executable:
        program, target, host = self.program, self._target, self._entry
        self._progress("generating machine code")
        objects = (self.modules.single_object(),) if self._exported_as else tuple(self.modules.objects())
        code = self.device_code and dataclasses.replace(self.device_code, binaries=nvrtc.binaries(self.device_code))
        self._progress("packing weights")
        return Executable(
            target.triple,
            target.processor,
            target.isa.name,
            target.threads,
            program.inputs,
            program.outputs,
            _kinds(program.graph.outputs),
            program.strings,
            tuple(self._messages),
            tuple(
                Site(site.kernel, _named(site.origins), _named(o for o in site.origins if o.may_fail))
                for site in host.sites
            ),
            tuple(map(_text_call, host.calls)),
            host.memory.block_count,
            objects,
            host.weights.blob(),
            extensions=self.modules.extensions,
            device=code,
            draws=takes_state(self.graph),
        )

    def text(self, stage: str) -> str:
        match stage:
            case "graph":
                return graph_text(self.graph)
            case "schedule":
                self.host  # noqa: B018
                return "\n\n".join(f"# {e.name}\n{e.schedule}" for e in self.library.entries.values() if e.schedule)
            case "loops":
                return program_text(self.host, self.functions)
            case "llvm":
                return f"{self.modules.kernels}\n{self.modules.host}"
            case "asm":
                return self.modules.assembly()
        if (code := self.device_code) and stage == code.api:
            return "\n".join([code.prelude, *(kernel.source for kernel in code.kernels)])
        stages = [name for name in STAGES if name not in DIALECTS or (code and name == code.api)]
        raise InputError(f"there is no stage {stage!r} for this target: choose one of {', '.join(stages)}")


def _named(origins: Iterable[Origin]) -> tuple[tuple[str, str], ...]:
    return tuple(dict.fromkeys((origin.name, origin.operator) for origin in origins))


def _kinds(tensors: Sequence[Tensor]) -> tuple[TensorKind, ...]:
    return tuple(TensorKind(t.dtype.name, tuple(n if isinstance(n, int) else None for n in t.shape)) for t in tensors)


def _text_call(node: Node) -> TextCall:
    assert isinstance(node.definition, HostCall)
    given = node.definition.function
    function, keywords = (given.func, given.keywords) if isinstance(given, functools.partial) else (given, {})
    (name,) = (name for name, known in TEXT_FUNCTIONS.items() if known is function)
    return TextCall(name, keywords, _kinds(node.inputs), _kinds(node.outputs))
