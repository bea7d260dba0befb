"""What each worker tells the scheduler of itself, and which of them a key then stands for."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError, ResourceError
from tilewright.runtime.threads import Threads
from tilewright.target import Target
from tilewright.tuning.device import name_of

TOPIC = "tilewright"  # among a worker's facts, and among its plugins


def release() -> str:
    return str(importlib.import_module("tilewright").__version__)


@dataclass(frozen=True)
class WorkerInfo:
    """Plain data, so that one release can read enough of another's to refuse it."""

    version: str
    key: str | None  # None for a builder
    threads: int  # of a device, or the builds that a builder takes at once
    cores: tuple[int, ...] = ()
    name: str = ""  # of the target, as `compile` takes it
    pickled_target: bytes = b""
    digest: str = ""  # of the target

    @staticmethod
    def of_builder(count: int) -> WorkerInfo:
        return WorkerInfo(release(), None, count)

    @staticmethod
    def of_device(key: str, target: Target, threads: Threads) -> WorkerInfo:
        digest = hashlib.sha256(repr(target).encode()).hexdigest()[:16]
        return WorkerInfo(release(), key, threads.count, threads.cores, name_of(target), pickle.dumps(target), digest)

    @property
    def target(self) -> Target:
        target: Target = pickle.loads(self.pickled_target)
        return target

    @property
    def resource(self) -> str:
        """The Dask resource that the worker provides. Only workers that can stand in for each other share one."""
        return f"tilewright {self.version} " + ("builder" if self.key is None else f"device {self.key} {self.digest}")


def worker_infos_in(workers: Mapping[str, Mapping[str, Any]]) -> dict[str, WorkerInfo]:
    """Returns tilewright's workers by address, from the scheduler's list. Other programs' workers are left out."""
    names = {field.name for field in dataclasses.fields(WorkerInfo)}
    return {
        address: WorkerInfo(**{name: value for name, value in facts[TOPIC].items() if name in names})
        for address, facts in workers.items()
        if TOPIC in facts
    }


def chosen(infos: Mapping[str, WorkerInfo], key: str | None, scheduler: str) -> WorkerInfo:
    """Returns the device that has a key, or without a key, the only device."""
    keys = sorted({info.key for info in infos.values() if info.key is not None})
    present = f"the keys present are {', '.join(map(repr, keys))}"
    if not keys:
        wanted = f"`tilewright worker {scheduler} --device {key or 'KEY'}`"
        raise ResourceError(f"no device has joined the scheduler at {scheduler}: start one with {wanted}")
    if key is None and len(keys) > 1:
        raise InputError(f"the scheduler at {scheduler} has several devices, so name one: {present}")
    if key not in (None, *keys):
        raise ResourceError(f"no worker of the scheduler at {scheduler} has the device key {key!r}: {present}")
    alike = [info for info in infos.values() if info.key == (key or keys[0])]
    first = next((info for info in alike if info.version == release()), alike[0])
    for misfit in misfits(infos, [first]):
        raise ResourceError(misfit)
    return first


def misfits(infos: Mapping[str, WorkerInfo], wanted: Sequence[WorkerInfo]) -> Iterator[str]:
    """Yields what is wrong with each worker that has the key of a wanted one, but cannot stand in for it."""
    for address, info in infos.items():
        for expected in (other for other in wanted if other.key == info.key):
            if info.version != release():
                yield f"the worker at {address} has tilewright {info.version}, and this is {release()}"
            elif info.resource != expected.resource:
                yield (
                    f"the worker at {address} differs from others with the key {info.key!r}, so it needs a key of "
                    f"its own: {_differences(info.target, expected.target)}"
                )


def _differences(one: Target, other: Target) -> str:
    pairs = {field.name: (getattr(one, field.name), getattr(other, field.name)) for field in dataclasses.fields(one)}
    pairs["isa"] = one.isa.name, other.isa.name
    return "; ".join(f"it has {name} {its}, not {theirs}" for name, (its, theirs) in pairs.items() if its != theirs)
