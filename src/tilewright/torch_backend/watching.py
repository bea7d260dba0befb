"""Tells whether weights have been written to, without reading them at each call.

A tensor's version counter misses writes through `.data`. Instead its memory is marked copy-on-write, with nothing to
share it: PyTorch clears the mark, and copies nothing, whenever it hands out a pointer that may be written through.
Not all of those are, so a digest has the last word.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from tilewright.torch_backend.mappings import MappedMemory

_is_marked = torch._C._is_cow_tensor


@dataclass
class _Marks:
    """Several watches share one storage, and none may take another's fresh mark for its own."""

    count: int = 0


class _Sighting(NamedTuple):
    storage: torch.UntypedStorage  # held, so that no other tensor gets its address
    address: int
    marks: _Marks
    mark: int  # the one that was seen, by number


_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Marks] = weakref.WeakKeyDictionary()


class Watch:
    """Over those of some weights, given by their places among a call's arguments, whose every write leaves a trace."""

    def __init__(self, arguments: Sequence[torch.Tensor], weights: Sequence[int]) -> None:
        self._sightings = {n: seen for n in weights if (seen := _sighting(arguments[n]))}
        self._digests = {n: _digest(arguments[n]) for n in self._sightings}
        self._files = MappedMemory()
        self._mapped = {
            n: (arguments[n].const_data_ptr(), arguments[n].untyped_storage())  # held, as in a sighting
            for n in weights
            if n not in self._sightings and self._files.add(arguments[n].const_data_ptr(), _extent(arguments[n]))
        }
        self.places = {*self._sightings, *self._mapped}

    def finds_unchanged(self, arguments: Sequence[torch.Tensor]) -> bool:
        """Whether the weights, which need not be the same objects, hold the values that were first seen."""
        for n, seen in self._sightings.items():
            tensor = arguments[n]
            if _is_marked(tensor) and seen.marks.count == seen.mark and tensor.const_data_ptr() == seen.address:
                continue
            if (fresh := _sighting(tensor)) is None or _digest(tensor) != self._digests[n]:
                return False
            self._sightings[n] = fresh
        stayed = all(arguments[n].const_data_ptr() == address for n, (address, _) in self._mapped.items())
        return stayed and self._files.is_unchanged()


def _sighting(tensor: torch.Tensor) -> _Sighting | None:
    """Marks the memory, unless it is lent to NumPy or to another process, whose writes would leave the mark."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return None
    marks = _marks.setdefault(storage, _Marks())
    if not _is_marked(tensor):
        marks.count += 1
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # the memory is another allocator's
            return None
    return _Sighting(storage, tensor.const_data_ptr(), marks, marks.count)


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def _digest(tensor: torch.Tensor) -> bytes:
    """Reads by address, as any array over the memory would clear its mark."""
    return xxhash.xxh3_128_digest(memoryview((ctypes.c_char * _extent(tensor)).from_address(tensor.const_data_ptr())))
