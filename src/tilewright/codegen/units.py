"""Compiles one lowered kernel. Its code depends on nothing else in the model, not even for numbering its errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen.gpu.source.kernels import device_kernel
from tilewright.codegen.kernels import Lowered
from tilewright.codegen.llvm.kernels import kernel_module
from tilewright.codegen.llvm.machine import LlvmModule
from tilewright.codegen.loops.function import Function, GpuFunction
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
    symbols: Mapping[Function, str]
    messages: tuple[str, ...]  # the kernel's failure n has message n - 1
    module: LlvmModule | None = None  # its functions, if they run on the CPU
    device_kernels: tuple[DeviceKernel, ...] = ()  # and if they run on a GPU


def generate_code(lowered: Lowered, symbol: str, target: Target) -> CompilationUnit:
    """The first function is named `symbol`, and each later one has its position added."""
    symbols = {function: f"{symbol}_{n}" if n else symbol for n, function in enumerate(lowered.functions)}
    on_gpu = {function: name for function, name in symbols.items() if isinstance(function, GpuFunction)}
    messages = Messages()
    if target.gpu and on_gpu:
        kernels = [device_kernel(function, name, target.gpu, messages.number) for function, name in on_gpu.items()]
        return CompilationUnit(symbols, tuple(messages.numbers), device_kernels=tuple(kernels))
    module = kernel_module(symbols, target, messages.number) if symbols else None
    return CompilationUnit(symbols, tuple(messages.numbers), module)
