"""Compiles one lowered kernel. Its code depends on nothing else in the model, not even for numbering its errors."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilewright.codegen.gpu.source.kernels import device_kernel
from tilewright.codegen.kernels import KernelInterface, Lowered
from tilewright.codegen.llvm.kernels import kernel_module
from tilewright.codegen.llvm.machine import LlvmModule, object_to_load
from tilewright.codegen.loops.function import GpuFunction
from tilewright.ir.instrument import run_pass
from tilewright.runtime.executable import DeviceKernel
from tilewright.target import Target


class Messages:
    """Numbers the messages of failures from 1, in order of first use. Generated code reports just the number."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def number(self, message: str) -> int:
        return self.numbers.setdefault(message, len(self.numbers) + 1)


@dataclass(frozen=True)
class CompilationUnit:
    """Functions that run on the CPU are in `module`, and then in `object_code` instead. It holds no loops."""

    interface: KernelInterface
    symbols: tuple[str, ...]  # one for each function
    messages: tuple[str, ...]  # the kernel's failure n has message n - 1
    features: tuple[str, ...] = ()  # the extensions of the instruction set that it uses
    module: LlvmModule | None = None
    object_code: bytes | None = None
    device_kernels: tuple[DeviceKernel, ...] = ()  # its functions, if they run on a GPU


def generate_code(lowered: Lowered, symbol: str, target: Target) -> CompilationUnit:
    """The first function is named `symbol`, and each later one has its position added."""
    names = {function: f"{symbol}_{n}" if n else symbol for n, function in enumerate(lowered.functions)}
    on_gpu = {function: name for function, name in names.items() if isinstance(function, GpuFunction)}
    interface, symbols, messages = lowered.interface, tuple(names.values()), Messages()
    if target.gpu and on_gpu:
        kernels = [device_kernel(function, name, target.gpu, messages.number) for function, name in on_gpu.items()]
        return CompilationUnit(interface, symbols, tuple(messages.numbers), device_kernels=tuple(kernels))
    module = kernel_module(names, target, messages.number) if names else None
    return CompilationUnit(interface, symbols, tuple(messages.numbers), module.features if module else (), module)


def assembled(unit: CompilationUnit, target: Target) -> CompilationUnit:
    """Returns the unit with object code that can be loaded, in place of its module."""
    if unit.module is None:
        return unit
    return dataclasses.replace(unit, module=None, object_code=run_pass(object_to_load, unit.module, target))
