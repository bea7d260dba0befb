"""A worker's side of the cluster: a Dask worker that hands each job a process which may be lost."""

from __future__ import annotations

import dataclasses
import pickle
import queue
from collections.abc import Callable
from typing import Any

import dask.config
import distributed
from distributed.utils import get_ip

from tilewright.errors import ResourceError
from tilewright.runtime.threads import Threads
from tilewright.tuning.building import build
from tilewright.tuning.cluster.access import Access, Address
from tilewright.tuning.cluster.worker_info import TOPIC, WorkerInfo
from tilewright.tuning.timing import time_against
from tilewright.tuning.workers import Worker, WorkerError

JOIN_SECONDS = 60
# Each of these would wake a thread many times during a measurement.
_QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}


class DeviceWorker(distributed.WorkerPlugin):
    """One device, which takes one job at a time, or a builder, which takes one for each of its threads."""

    name = TOPIC

    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self.slots, module = (info.threads, build.__module__) if info.key is None else (1, time_against.__module__)
        self._processes = [Worker(module) for _ in range(self.slots)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)

    def perform(self, job: Callable[[Worker, Threads], object], threads: Threads) -> object:
        """The job's result, or its `WorkerError`."""
        cores = self.info.cores[: threads.count] if threads.kind == "pool" else ()
        process = self._idle.get()
        try:
            return job(process, dataclasses.replace(threads, cores=cores))
        except WorkerError as error:
            return error
        finally:
            self._idle.put(process)

    async def serve(self, scheduler: str, access: Access, listen: str | None, joined: Callable[[str], object]) -> None:
        """Works until the scheduler goes. `joined` is told the worker's own address."""
        address = access.scheduler(scheduler)
        own = None if listen is None else access.allowed(Address.parse(listen, address.scheme, port=0))
        security = access.security(address, "worker")
        own = own or Address(address.scheme, _host_towards(address), 0)
        with dask.config.set(_QUIET):
            worker = _DaskWorker(
                str(address),
                host=str(own),
                security=security,
                nthreads=self.slots,
                resources={self.info.resource: self.slots},
                startup_information={TOPIC: lambda _: dataclasses.asdict(self.info)},
                plugins=(self,),
                memory_limit=0,  # the memory that counts is in other processes
                death_timeout=JOIN_SECONDS,
            )
            try:
                self.start()
                await _join(worker, address)
                joined(worker.address)
                await worker.finished()  # type: ignore[no-untyped-call]
            finally:
                await worker.close(executor_wait=False)
                self.stop()  # only now, or a trial that this ends would be reported as a crash

    def start(self) -> None:
        for process in self._processes:
            process.start()

    def stop(self) -> None:
        for process in self._processes:
            process.stop()


def perform(request: bytes) -> bytes:
    """The one function that Dask runs. To the scheduler, what it takes and gives is only bytes."""
    device_worker: Any = distributed.get_worker().plugins[TOPIC]
    return pickle.dumps(device_worker.perform(*pickle.loads(request)))


class _DaskWorker(distributed.Worker):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Dask's serves logs and metrics even with no dashboard, and asks for no certificate."""


async def _join(worker: _DaskWorker, scheduler: Address) -> None:
    try:
        await worker
    except TimeoutError:
        causes = "is it running"
        if scheduler.scheme == "tls":
            causes += ", with certificates from the same folder"
        raise ResourceError(f"cannot join the scheduler at {scheduler} in {JOIN_SECONDS} s: {causes}?") from None
    except (OSError, RuntimeError) as error:
        raise ResourceError(f"cannot start a worker for {scheduler}: {error.__cause__ or error}") from None


def _host_towards(scheduler: Address) -> str:
    """Only the interface that leads to the scheduler is listened on, where Dask would take them all."""
    if scheduler.is_loopback:
        return "::1" if ":" in scheduler.host else "127.0.0.1"
    return str(get_ip(scheduler.host))
