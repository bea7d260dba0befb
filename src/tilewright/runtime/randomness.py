"""Supplies the random state of each run, which `ir/random.py` describes. `interface.c` does so for exported models."""

from __future__ import annotations

import os
import secrets
import weakref
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime import forking

_SEED_BITS = 64
_unseeded: weakref.WeakSet[RandomSource] = weakref.WeakSet()


def checked_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or isinstance(seed, bool) or not 0 <= int(seed) < 2**_SEED_BITS:
        raise InputError(f"seed must be a whole number from 0 to 2**{_SEED_BITS} - 1, but is {seed!r}")
    return int(seed)


class RandomSource:
    """Numbers the runs of one model. With no seed it takes one from the system, as does each forked or pickled copy."""

    def __init__(self, seed: int | None = None, runs: int = 0) -> None:
        self.seed = seed  # as the user gave it
        self._seed_in_use = secrets.randbits(_SEED_BITS) if seed is None else seed
        self._runs = runs
        self._counting = forking.Lock()
        if seed is None:
            _unseeded.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomSource, (self.seed, self._runs)

    def next_state(self) -> np.ndarray:
        with self._counting:
            run = self._runs
            self._runs += 1
        return np.array([self._seed_in_use, run], np.uint64)


class RepeatingSource(RandomSource):
    """Gives every run the same state, so that two runs, or two builds of a model, can be compared."""

    def next_state(self) -> np.ndarray:
        return np.zeros(2, np.uint64)


def _reseed_in_child() -> None:
    for source in _unseeded:
        source._seed_in_use = secrets.randbits(_SEED_BITS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_in_child)
