"""The 32-bit MurmurHash3, with which scikit-learn's feature hashing turns a string into a column."""

from __future__ import annotations

WORD_BYTES = 4
WORD_BITS = 32
WORD_MASK = (1 << WORD_BITS) - 1


def murmur_hash(data: bytes, seed: int) -> int:
    state = seed & WORD_MASK
    for start in range(0, len(data), WORD_BYTES):
        block = data[start : start + WORD_BYTES]
        state ^= _scrambled(int.from_bytes(block, "little"))
        if len(block) == WORD_BYTES:
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & WORD_MASK
    state ^= len(data)
    state = ((state ^ (state >> 16)) * 0x85EBCA6B) & WORD_MASK
    state = ((state ^ (state >> 13)) * 0xC2B2AE35) & WORD_MASK
    return state ^ (state >> 16)


def _scrambled(word: int) -> int:
    return (_rotated((word * 0xCC9E2D51) & WORD_MASK, 15) * 0x1B873593) & WORD_MASK


def _rotated(word: int, bits: int) -> int:
    return ((word << bits) | (word >> (WORD_BITS - bits))) & WORD_MASK
