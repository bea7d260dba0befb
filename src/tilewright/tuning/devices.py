"""Chooses where to measure, from a user's options."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tilewright.errors import InputError
from tilewright.runtime.threads import Threads
from tilewright.tuning.device import Device
from tilewright.tuning.local import LocalDevice


def open_device(
    target: str,
    threads: int | None,
    cores: Iterable[int] | None = None,
    threading: str = "pool",
    cluster: object = None,
    key: str | None = None,
    tls: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> Device:
    if cluster is None:
        if key is not None or tls is not None or insecure:
            raise InputError("device, tls and insecure are for a cluster, and none is given")
        return LocalDevice(target, Threads.of(threads, cores, threading))
    if cores is not None:
        raise InputError("in a cluster each worker has its own cores: give them to `tilewright worker --cores`")
    if not isinstance(key, str | None) or not isinstance(tls, str | os.PathLike | None):
        raise InputError(f"device must be a worker's key and tls a folder, but they are {key!r} and {tls!r}")
    from tilewright.tuning.cluster.access import Access
    from tilewright.tuning.cluster.remote import RemoteDevice

    return RemoteDevice(cluster, key, Access(tls, insecure), target, threads, threading)
