"""Tells whether weights still hold the values that were compiled in, mostly without reading them.

PyTorch cannot say: its version counter misses writes through `.data`, and nothing in it sees a write through a NumPy
array, a DLPack capsule or a raw pointer. So the operating system is asked which pages were written to, and the memory
that it does not answer for is read on each call. A write need not be a change, so digests have the last word.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import torch
import xxhash

from tilewright.api.torch_backend.mappings import AddressRange, AddressSpace, MappedFiles
from tilewright.api.torch_backend.written_pages import WrittenPages, whole_pages

_WORTH_ASKING = 4 * mmap.PAGESIZE  # fewer bytes are quicker to read than to ask the kernel about


class Watch:
    """Watches weights, which are given by their places among a call's arguments. `places` has those it accepts."""

    def __init__(self, arguments: Sequence[torch.Tensor], weights: Sequence[int]) -> None:
        self.places = [n for n in weights if _suits(arguments[n])]
        tensors = [arguments[n] for n in self.places]
        self._memory = _WatchedMemory(tensors)
        self._digests = [_digest([_bytes_at(_span(tensor))]) for tensor in tensors]

    def finds_unchanged(self, arguments: Sequence[torch.Tensor]) -> bool:
        """Whether the weights, which need not be the same objects, hold the values that were first seen."""
        tensors = [arguments[n] for n in self.places]
        if self._memory.is_untouched(tensors):
            return True
        if not all(map(_suits, tensors)):
            return False
        memory = _WatchedMemory(tensors)  # before the digests, so that no write falls between the two
        for tensor, digest in zip(tensors, self._digests, strict=True):
            if _digest([_bytes_at(_span(tensor))]) != digest:
                return False
        self._memory = memory
        return True


class _WatchedMemory:
    """The memory of some tensors, from now until it is first written to."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # so that no other file gets an address
        self._addresses = [tensor.const_data_ptr() for tensor in tensors]
        self._files = MappedFiles()
        space = AddressSpace()
        anonymous, to_read = list[AddressRange](), list[AddressRange]()
        for tensor in tensors:
            span = _span(tensor)
            if span.end - span.start < _WORTH_ASKING or tensor.is_pinned():  # a GPU writes to pinned pages unseen
                to_read.append(span)
            elif space.is_anonymous(span):
                anonymous.append(span)
            elif (path := space.private_file(span)) is None or not self._files.add(span, path):
                to_read.append(span)
        self._pages = WrittenPages(list(map(whole_pages, anonymous)))
        recorded = set(self._pages.spans)
        for span in anonymous:
            if (pages := whole_pages(span)) in recorded:  # its ends share their pages with other allocations
                to_read += [AddressRange(span.start, pages.start), AddressRange(pages.end, span.end)]
            else:
                to_read.append(span)
        self._to_read = list(map(_bytes_at, to_read))
        self._digest = _digest(self._to_read)

    def is_untouched(self, tensors: Sequence[torch.Tensor]) -> bool:
        """The addresses come first: memory that a tensor has left may have been freed."""
        return (
            [tensor.const_data_ptr() for tensor in tensors] == self._addresses
            and self._pages.is_unchanged()
            and self._files.is_unchanged()
            and _digest(self._to_read) == self._digest
        )


def _suits(tensor: torch.Tensor) -> bool:
    """A storage may have been resized to less than its tensor. One that processes share is there to be written to."""
    storage = tensor.untyped_storage()
    return not storage.is_shared() and _span(tensor).end <= _storage_start(tensor) + storage.nbytes()


def _storage_start(tensor: torch.Tensor) -> int:
    return int(tensor.const_data_ptr() - tensor.storage_offset() * tensor.element_size())


def _span(tensor: torch.Tensor) -> AddressRange:
    """The bytes from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.const_data_ptr()
    return AddressRange(start, start + ((last + 1) * tensor.element_size() if tensor.numel() else 0))


def _bytes_at(span: AddressRange) -> memoryview:
    return memoryview((ctypes.c_char * (span.end - span.start)).from_address(span.start))


def _digest(parts: Sequence[memoryview]) -> bytes:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.digest()
