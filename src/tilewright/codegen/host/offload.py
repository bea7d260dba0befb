"""Rewrites a host program for a GPU. Each step that touches the device's memory becomes a call to Python.

What is left holds no pointer to that memory, so the back end and the C runtime treat it as any other host program.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tilewright.codegen.host import steps
from tilewright.codegen.host.program import HostProgram
from tilewright.codegen.host.steps import MAX_BYTES, NO_SITE, WORD_BYTES, FunctionName, Place, Step
from tilewright.ir.expr import Size, index
from tilewright.runtime.gpu.operations import Operation, slot

_FRAME = Place("arguments")
_AFTER_TRANSFER = _FRAME.word(5)  # the first place in the frame that a transfer leaves free


def offloaded(program: HostProgram, kernels: Sequence[FunctionName]) -> HostProgram:
    """`kernels` are the functions that run on the device, in the order of its code."""
    arena_bytes = min(program.memory.arena_bytes, MAX_BYTES)
    reserve_arena = _call(NO_SITE, Operation.RESERVE, slot("block", steps.ARENA), arena_bytes, 0)
    rewritten = _block(program.steps, {function: n for n, function in enumerate(kernels)})
    return dataclasses.replace(program, steps=[reserve_arena, *rewritten], memory=program.staging)


def _block(block: Sequence[Step], kernels: dict[FunctionName, int]) -> list[Step]:
    return [new for step in block for new in _step(step, kernels)]


def _step(step: Step, kernels: dict[FunctionName, int]) -> Iterator[Step]:
    match step:
        case steps.Launch(site, function, places, sizes) if function in kernels:
            counts = sizes.tasks, sizes.flops, sizes.traffic_bytes
            addresses = [part for place in places for part in _address(place)]
            yield _call(site, Operation.LAUNCH, site, kernels[function], *counts, *addresses, *sizes.arguments)
        case steps.Launch() | steps.CallHost():
            yield dataclasses.replace(step, places=tuple(map(_on_host, step.places)))
        case steps.Reserve(site, place, size, kept) if _is_on_device(place):
            yield _call(site, Operation.RESERVE, slot(place.area, place.number), size, kept)
        case steps.Reserve():
            yield dataclasses.replace(step, place=_on_host(step.place))
        case steps.Read(symbol, place, dtype) if _is_on_device(place):
            yield _call(NO_SITE, Operation.DOWNLOAD, NO_SITE, *_address(place), dtype.bytes, pointer=_FRAME)
            yield steps.Read(symbol, _FRAME, dtype)
        case steps.Write(place, value) if _is_on_device(place):
            yield _call(
                NO_SITE, Operation.UPLOAD, NO_SITE, *_address(place), WORD_BYTES, value, pointer=_AFTER_TRANSFER
            )
        case steps.Copy():
            yield _copy(step)
        case steps.Clear(place, size):
            yield _call(NO_SITE, Operation.CLEAR, slot(place.area, place.number), size)
        case steps.PreserveRange(site, place, start, size):
            yield _call(site, Operation.PRESERVE, *_address(place, start), size)
        case steps.Swap(first, second):
            yield _call(NO_SITE, Operation.SWAP, slot(first.area, first.number), slot(second.area, second.number))
        case steps.HostIf():
            yield steps.HostIf(step.condition, _block(step.then, kernels), _block(step.otherwise, kernels))
        case steps.HostWhile():
            yield steps.HostWhile(step.site, step.condition, _block(step.body, kernels))
        case _:
            yield step


def _copy(step: steps.Copy) -> Step:
    target, source, site = step.target, step.source, step.site
    if _is_on_device(target):
        to = _address(target, step.offset)
        if source.area == "staging":
            return _call(site, Operation.UPLOAD, site, *to, step.size, pointer=source)
        return _call(site, Operation.COPY, *to, *_address(source), step.size)
    if _is_on_device(source):
        return _call(site, Operation.DOWNLOAD, site, *_address(source), step.size, pointer=target)
    return dataclasses.replace(step, target=_on_host(target), source=_on_host(source))


def _call(site: int, operation: Operation, *frame: Size, pointer: Place | None = None) -> Step:
    """Returns a call of the GPU runtime, which gets `pointer`, if there is one, and then the `frame` of numbers."""
    pointers = () if pointer is None else (_on_host(pointer),)
    return steps.CallHost(site, int(operation), pointers, tuple(map(index, frame)))


def _is_on_device(place: Place) -> bool:
    """Says whether a place is in the GPU's memory alone. The weights are in both the GPU's and the CPU's."""
    return place.area in ("block", "input", "output")


def _address(place: Place, extra_offset: Size = 0) -> tuple[int, Size]:
    return slot(place.area, place.number), extra_offset + place.offset


def _on_host(place: Place) -> Place:
    assert not _is_on_device(place)
    return place._replace(area="block") if place.area == "staging" else place
