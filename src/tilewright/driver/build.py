"""The whole pipeline, from an imported program to an executable. Each stage is done when it is first asked for.

graph -> library -> schedules -> kernels (as loops) -> units (as LLVM or GPU source) -> executable
                                              \\-> host program ---------------------/
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tilewright.codegen.gpu.source.dialects import DIALECTS
from tilewright.codegen.host.lowering import lower_graph
from tilewright.codegen.host.offload import offloaded
from tilewright.codegen.host.printer import program_text
from tilewright.codegen.host.program import HostProgram
from tilewright.codegen.host.steps import FunctionName
from tilewright.codegen.kernels import Lowered
from tilewright.codegen.library import Library, LibraryEntry
from tilewright.codegen.llvm.host import host_module
from tilewright.codegen.llvm.machine import LlvmModule, assembly, object_to_export, object_to_load
from tilewright.codegen.units import CompilationUnit, Messages, assembled, generate_code
from tilewright.driver import progress
from tilewright.driver.estimates import remembered_estimates
from tilewright.driver.kernel_jobs import KernelJob, built_units
from tilewright.errors import InputError
from tilewright.ir.definitions import HostCall
from tilewright.ir.graph import Graph, Node, Origin, Tensor
from tilewright.ir.instrument import for_kernel, run_pass
from tilewright.ir.kernel import Kernel
from tilewright.ir.printer import graph_text
from tilewright.ir.program import Program, dense_port
from tilewright.ir.random import takes_state, with_state_fed
from tilewright.ir.state import StateInput, state_inputs
from tilewright.ir.verify import verify_graph
from tilewright.passes.pipeline import optimized
from tilewright.runtime.executable import ENTRY, DeviceCode, Executable, Site, StatePort, TensorKind, TextCall
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.text_functions import TEXT_FUNCTIONS
from tilewright.schedule.default import Scheduler
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target

T = TypeVar("T")
U = TypeVar("U")

STAGES = ("graph", "schedule", "loops", "llvm", "asm", *DIALECTS)
NAMED_OPERATORS = 4  # in a kernel's symbol
MAX_OPERATOR_LENGTH = 32


class Build:
    def __init__(
        self,
        program: Program,
        target: Target,
        debug: bool = False,
        scheduler: Scheduler | None = None,
        algorithms: Knobs | None = None,
        exported_as: str | None = None,
        shares_kernels: bool = False,
    ) -> None:
        """`exported_as` starts every symbol, so that several models can be linked into one program.

        If it `shares_kernels`, they come from the cache or from other processes, and so only as object code.
        """
        self.program = program
        self.algorithms = algorithms or Knobs()
        self._target, self._debug, self._scheduler = target, debug, scheduler
        self._exported_as, self._shares_kernels = exported_as, shares_kernels
        self._host_messages = Messages()

    @functools.cached_property
    def graph(self) -> Graph:
        """The graph after its passes, which leave the computes grouped into kernels."""
        progress.report("optimising the graph")
        graph = with_state_fed(self.program.graph)
        if not self.program.is_grouped:
            with remembered_estimates(self._target) if self._shares_kernels else contextlib.nullcontext() as estimates:
                graph = optimized(graph, self._target, self.algorithms, estimates)
        if self._debug:
            verify_graph(graph)
        return graph

    @functools.cached_property
    def library(self) -> Library:
        return Library(self.graph, self._target)

    @functools.cached_property
    def jobs(self) -> dict[str, KernelJob]:
        """What is to be built for each entry of the library, by name."""
        return {entry.name: self._job(entry) for entry in self.library.entries}

    @functools.cached_property
    def schedules(self) -> dict[str, Schedule]:
        """The schedule of each kernel. A routine has none, as its loops are written out already."""
        return {name: job.schedule for name, job in self._scheduled.items() if job.schedule is not None}

    @functools.cached_property
    def kernels(self) -> dict[str, Lowered]:
        """The loops of each entry."""
        return _for_each("writing loops", self._scheduled, KernelJob.lowered)

    @functools.cached_property
    def units(self) -> dict[str, CompilationUnit]:
        if self._shares_kernels:
            return dict(zip(self.jobs, built_units(list(self.jobs.values())), strict=True))
        prefix = [self._exported_as] if self._exported_as else []
        return {
            name: run_pass(generate_code, lowered, self.jobs[name].symbol(*prefix, name), self._target)
            for name, lowered in self.kernels.items()
        }

    @functools.cached_property
    def host(self) -> HostProgram:
        kernels = self.units if self._shares_kernels else self.kernels
        interfaces = {name: kernel.interface for name, kernel in kernels.items()}
        progress.report("writing the host program")
        return run_pass(lower_graph, self.graph, self.library, interfaces, self._target)

    @property
    def modules(self) -> list[LlvmModule]:
        """The LLVM module of each kernel that runs on the CPU, and then that of the host program."""
        return [*(unit.module for unit in self.units.values() if unit.module), self._host_module]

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
        units = _for_each("generating machine code", self.units, lambda unit: assembled(unit, self._target))
        kernels = [unit.object_code for unit in units.values() if unit.object_code]
        return (*kernels, run_pass(object_to_load, self._host_module, self._target))

    def executable(self) -> Executable:
        return dataclasses.replace(self.without_weights(), weights=run_pass(self.host.weights.pack_weights))

    def without_weights(self) -> Executable:
        """Returns all but the weights, which `host.weights` has yet to pack."""
        program, target, host = self.program, self._target, self._entry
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
            extensions=tuple(dict.fromkeys(feature for unit in self.units.values() for feature in unit.features)),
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

    def _job(self, entry: LibraryEntry) -> KernelJob:
        schedule = None
        if self._scheduler is not None and isinstance(entry.definition, Kernel):
            schedule = self._scheduler(entry.definition, self._target)
        operators = (re.sub(r"\W", "", origin.operator, flags=re.ASCII) for origin in entry.nodes[0].origins)
        named = tuple(dict.fromkeys(operator[:MAX_OPERATOR_LENGTH] for operator in operators))[:NAMED_OPERATORS]
        return KernelJob(entry.definition, schedule, self._target, self._debug, named)

    @functools.cached_property
    def _scheduled(self) -> dict[str, KernelJob]:
        return _for_each("scheduling kernels", self.jobs, KernelJob.scheduled)

    @functools.cached_property
    def _symbols(self) -> dict[FunctionName, str]:
        units = self.units.items()
        return {FunctionName(name, n): symbol for name, unit in units for n, symbol in enumerate(unit.symbols)}

    @functools.cached_property
    def _host_module(self) -> LlvmModule:
        entry = f"{self._exported_as}_main" if self._exported_as else ENTRY
        return run_pass(host_module, entry, self._entry, self._symbols, self._target, self._host_message_number)

    @functools.cached_property
    def _entry(self) -> HostProgram:
        """The host program as it is compiled: with a GPU, whatever touches the device is a call to Python."""
        if self._target.gpu is None:
            return self.host
        return offloaded(self.host, [name for name in self._symbols if self.units[name.kernel].device_kernels])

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


def _for_each(stage: str, by_kernel: Mapping[str, T], step: Callable[[T], U]) -> dict[str, U]:
    results: dict[str, U] = {}
    for name, value in by_kernel.items():
        progress.report(stage, len(results), len(by_kernel))
        with for_kernel(name):
            results[name] = step(value)
    return results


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
