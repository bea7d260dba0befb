"""`tilewright worker` and `tilewright certificates`."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import re
import shlex
from pathlib import Path

from tilewright.api.cli import terminal
from tilewright.errors import InputError, ResourceError
from tilewright.runtime.gpu.find import present
from tilewright.runtime.threads import MAX_THREADS, Threads
from tilewright.tuning.cluster.access import DEFAULT_PORT, Access
from tilewright.tuning.cluster.certificates import AUTHORITY, files_of, write_certificates
from tilewright.tuning.cluster.device_worker import DeviceWorker
from tilewright.tuning.cluster.worker_info import WorkerInfo
from tilewright.tuning.local import LocalDevice
from tilewright.tuning.measure import default_builders


def worker(
    scheduler: str,
    key: str | None,
    is_builder: bool,
    target: str,
    threads: int | None,
    cores: str | None,
    listen: str | None,
    access: Access,
) -> None:
    if is_builder == bool(key):
        raise InputError("a worker needs either --device KEY or --builder")
    if key:
        device = LocalDevice(target, Threads.of(threads, None if cores is None else _cores(cores)))
        gpu = device.target.gpu and present(device.target.gpu.api)  # the card itself, even if an architecture is named
        info = WorkerInfo.of_device(key, dataclasses.replace(device.target, gpu=gpu), device.threads)
        role = f"the device {key!r}: {info.name}, {terminal.counted(info.threads, 'thread')}"
    elif target != "cpu" or cores is not None:
        raise InputError("a builder builds for any target, on any core, so it takes no --target or --cores")
    else:
        info = WorkerInfo.of_builder(Threads.of(threads, most=default_builders()).count)
        role = f"a builder of {terminal.counted(info.threads, 'kernel')} at a time"
    logging.getLogger("distributed").setLevel(logging.WARNING)
    asyncio.run(
        DeviceWorker(info).serve(scheduler, access, listen, lambda at: terminal.note(f"joined from {at} as {role}"))
    )
    raise ResourceError(f"the scheduler at {scheduler} has gone, or has dismissed this worker")


def certificates(folder: Path) -> None:
    write_certificates(folder)
    certificate, key, authority, name = (
        shlex.quote(str(path)) for path in (*files_of(folder, "scheduler"), folder / AUTHORITY, folder)
    )
    address = f"tls://HOST:{DEFAULT_PORT}"
    terminal.note(
        f"wrote {folder}. Give each machine {AUTHORITY} and the two files of its role: scheduler, worker or client"
    )
    terminal.say(
        f"dask scheduler --protocol tls --tls-ca-file {authority} --tls-cert {certificate} --tls-key {key} "
        "--no-dashboard --dashboard-address 127.0.0.1:0\n"
        f"tilewright worker {address} --tls {name} --device KEY\n"
        f"tilewright tune MODEL --records FILE --cluster {address} --tls {name} --device KEY"
    )


def _cores(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(0 < len(cores) <= MAX_THREADS for cores in ranges):
        raise InputError(f"--cores must look like 2,3 or 4-7, but is {text!r}")
    return [core for cores in ranges for core in cores]
