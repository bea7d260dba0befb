"""The whole pipeline, from an imported program to an executable. Each stage is done when it is first asked for.

graph -> library -> schedules -> kernels (as loops) -> units (as LLVM or GPU source) -> executable
                                              \\-> host program ---------------------/
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.codegen.gpu.source.dialects import DIALECTS
from tilewright.codegen.host.lowering import lower_graph
from tilewright.codegen.host.offload import offloaded
from tilewright.codegen.host.printer import program_text
from tilewright.codegen.host.program import HostProgram
from tilewright.codegen.kernels import Lowered, lower_routine, lower_schedule
from tilewright.codegen.library import Library, LibraryEntry
from tilewright.codegen.llvm.host import host_module
from tilewright.codegen.llvm.machine import LlvmModule, assembly, features_of, object_to_export, object_to_load
from tilewright.codegen.loops.function import GpuFunction
from tilewright.codegen.units import CompilationUnit, Messages, generate_code
from tilewright.errors import InputError
from tilewright.ir.definitions import HostCall, Routine
from tilewright.ir.graph import Graph, Node, Origin, Tensor
from tilewright.ir.instrument import for_kernel, run_pass
from tilewright.ir.kernel import Kernel
from tilewright.ir.printer import graph_text
from tilewright.ir.program import Program, dense_port
from tilewright.ir.random import takes_state, with_state_fed
from tilewright.ir.state import StateInput, state_inputs
from tilewright.ir.verify import verify_block, verify_graph
from tilewright.passes.pipeline import optimized
from tilewright.runtime.executable import ENTRY, DeviceCode, Executable, Site, StatePort, TensorKind, TextCall
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.text_functions import TEXT_FUNCTIONS
from tilewright.schedule.default import Scheduler, default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target

STAGES = ("graph", "schedule", "loops", "llvm", "asm", *DIALECTS)
NAMED_OPERATORS = 4  # in a kernel's symbol
MAX_OPERATOR_LENGTH = 32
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
        self.program = program
        self.algorithms = algorithms or Knobs()
        self._target, self._debug, self._progress = target, debug, progress
        self._scheduler, self._exported_as = scheduler, exported_as
        self._host_messages = Messages()

    @functools.cached_property
    def graph(self) -> Graph:
        """The graph after its passes, which leave the computes grouped into kernels."""
        self._progress("optimising the graph")
        graph = with_state_fed(self.program.graph)
        if not self.program.is_grouped:
            graph = optimized(graph, self._target, self.algorithms)
        if self._debug:
            verify_graph(graph)
        return graph

    @functools.cached_property
    def library(self) -> Library:
        return Library(self.graph, self._target)

    @functools.cached_property
    def schedules(self) -> dict[str, Schedule]:
        """The schedule of each kernel, by name. A routine has none, as its loops are written out already."""
        entries = self.library.entries
        self._progress("scheduling kernels")

        def schedule(kernel: Kernel) -> Schedule:
            return self._scheduler(kernel, self._target)

        schedules = {}
        for entry in entries:
            if isinstance(entry.definition, Kernel):
                with for_kernel(entry.name):
                    schedules[entry.name] = run_pass(schedule, entry.definition)
        return schedules

    @functools.cached_property
    def kernels(self) -> dict[str, Lowered]:
        """The loops of each entry of the library."""
        return {entry.name: self._lower(entry, self.schedules.get(entry.name)) for entry in self.library.entries}

    @functools.cached_property
    def host(self) -> HostProgram:
        return run_pass(lower_graph, self.graph, self.library, self.kernels, self._target)

    @functools.cached_property
    def units(self) -> dict[str, CompilationUnit]:
        return {
            entry.name: run_pass(generate_code, self.kernels[entry.name], self._symbol(entry), self._target)
            for entry in self.library.entries
        }

    @functools.cached_property
    def modules(self) -> list[LlvmModule]:
        """The LLVM module of each kernel that runs on the CPU, and then that of the host program."""
        symbols = {function: name for unit in self.units.values() for function, name in unit.symbols.items()}
        entry = f"{self._exported_as}_main" if self._exported_as else ENTRY
        host = run_pass(host_module, entry, self._entry, symbols, self._target, self._host_message_number)
        return [*(unit.module for unit in self.units.values() if unit.module), host]

    @functools.cached_property
    def device_code(self) -> DeviceCode | None:
        gpu = self._target.gpu
        if gpu is None:
            return None
        kernels = tuple(kernel for unit in self.units.values() for kernel in unit.device_kernels)
        return DeviceCode(gpu.api, gpu.architecture, DIALECTS[gpu.api].prelude, kernels)

    def objects(self) -> tuple[bytes, ...]:
        if self._exported_as:
            return (run_pass(object_to_export, self.modules, self._target),)
        return tuple(run_pass(object_to_load, module, self._target) for module in self.modules)

    def executable(self) -> Executable:
        return dataclasses.replace(self.without_weights(), weights=run_pass(self.host.weights.pack_weights))

    def without_weights(self) -> Executable:
        """Returns all but the weights, which `host.weights` has yet to pack."""
        program, target, host = self.program, self._target, self._entry
        self._progress("generating machine code")
        objects, device_code = self.objects(), self.device_code
        if device_code:
            device_code = dataclasses.replace(device_code, binaries=run_pass(nvrtc.binaries, device_code))
        return Executable(
            triple=target.triple,
            processor=target.processor,
            instruction_set=target.isa.name,
            threads=target.threads,
            inputs=program.inputs,
            outputs=program.outputs,
            output_tensors=_kinds(program.graph.outputs[: sum(port.tensor_count for port in program.outputs)]),
            strings=program.strings,
            messages=(*self._kernel_messages, *self._host_messages.numbers),
            sites=self._sites(),
            calls=tuple(map(_text_call, host.calls)),
            block_count=host.memory.block_count,
            objects=objects,
            weights=np.empty(0, np.uint8),
            extensions=features_of(self.modules),
            device=device_code,
            draws=takes_state(self.graph),
            states=tuple(_state_port(*item, host) for item in state_inputs(self.graph).items()),
        )

    def text(self, stage: str) -> str:
        match stage:
            case "graph":
                return graph_text(self.graph)
            case "schedule":
                return "\n\n".join(
                    f"# {name}: for s = task.schedule()\n{schedule}" for name, schedule in self.schedules.items()
                )
            case "loops":
                return program_text(self.host, self.kernels)
            case "llvm":
                return "\n".join(module.text for module in self.modules)
            case "asm":
                return assembly(self.modules, self._target)
        if (code := self.device_code) and stage == code.api:
            return "\n".join([code.prelude, *(kernel.source for kernel in code.kernels)])
        stages = [name for name in STAGES if name not in DIALECTS or (code and name == code.api)]
        raise InputError(f"there is no stage {stage!r} for this target: choose one of {', '.join(stages)}")

    def _lower(self, entry: LibraryEntry, schedule: Schedule | None) -> Lowered:
        with for_kernel(entry.name):
            if isinstance(entry.definition, Routine):
                lowered = run_pass(lower_routine, entry.definition, self._target, self._debug)
            else:
                lowered = run_pass(lower_schedule, schedule, self._target, self._debug)
        if self._debug:
            for function in lowered.functions:
                verify_block(function.body, function.buffers, function.grid)
        return lowered

    def _symbol(self, entry: LibraryEntry) -> str:
        """A kernel's symbol names the operators of its first use too, for debuggers and profilers."""
        operators = (re.sub(r"\W", "", origin.operator, flags=re.ASCII) for origin in entry.nodes[0].origins)
        named = list(dict.fromkeys(operator[:MAX_OPERATOR_LENGTH] for operator in operators))[:NAMED_OPERATORS]
        prefix = [self._exported_as] if self._exported_as else []
        return "_".join([*prefix, entry.name, *named])

    @functools.cached_property
    def _entry(self) -> HostProgram:
        """The host program as it is compiled: with a GPU, whatever touches the device is a call to Python."""
        if self._target.gpu is None:
            return self.host
        functions = [function for kernel in self.kernels.values() for function in kernel.functions]
        return offloaded(self.host, [function for function in functions if isinstance(function, GpuFunction)])

    @functools.cached_property
    def _kernel_messages(self) -> list[str]:
        """The model's table of messages starts with those of each kernel in turn. The host program's follow."""
        return [message for unit in self.units.values() for message in unit.messages]

    def _host_message_number(self, message: str) -> int:
        return len(self._kernel_messages) + self._host_messages.number(message)

    def _sites(self) -> tuple[Site, ...]:
        first_messages, count = {}, 0
        for name, unit in self.units.items():
            first_messages[name] = count
            count += len(unit.messages)
        sites = []
        for site in self._entry.sites:
            suspects = [origin for origin in site.origins if origin.may_fail]
            sites.append(Site(site.kernel, _named(site.origins), _named(suspects), first_messages.get(site.kernel, 0)))
        return tuple(sites)


def _named(origins: Iterable[Origin]) -> tuple[tuple[str, str], ...]:
    return tuple(dict.fromkeys((origin.name, origin.operator) for origin in origins))


def _kinds(tensors: Sequence[Tensor]) -> tuple[TensorKind, ...]:
    return tuple(TensorKind(t.dtype.name, tuple(n if isinstance(n, int) else None for n in t.shape)) for t in tensors)


def _state_port(tensor: Tensor, state: StateInput, host: HostProgram) -> StatePort:
    shape = state.declared(dense_port(state.name, tensor).shape or ())
    offset = None if state.initial is None else host.weights.place([state.initial])
    return StatePort(state.name, tensor.dtype, shape, state.moved_axis, offset)


def _text_call(node: Node) -> TextCall:
    assert isinstance(node.definition, HostCall)
    given = node.definition.function
    function, keywords = (given.func, given.keywords) if isinstance(given, functools.partial) else (given, {})
    (name,) = (name for name, known in TEXT_FUNCTIONS.items() if known is function)
    return TextCall(name, keywords, _kinds(node.inputs), _kinds(node.outputs))
