"""The tuner's side of the cluster: who is there, and jobs for them. Dask places the jobs, and repeats the lost ones."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any

import dask.config
import distributed

from tilewright.errors import InputError, ResourceError
from tilewright.runtime.threads import Threads
from tilewright.tuning.cluster.access import Access, Address
from tilewright.tuning.cluster.device_worker import perform
from tilewright.tuning.cluster.worker_info import WorkerInfo, worker_infos_in
from tilewright.tuning.device import T
from tilewright.tuning.workers import Worker, WorkerError

CONNECT_SECONDS = 10.0
REPLY_SECONDS = 60.0
CLOSE_SECONDS = 5.0
POLL_SECONDS = 1.0  # between requests for the list of workers
WAKE_SECONDS = 0.25
RETRIES = 2  # of a job whose worker failed it by a fault of its own, such as being unable to start a process
_LARGE_JOBS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}  # a job may hold a whole model


class DesertedError(ResourceError):
    """No worker is left to take a job."""


class Connection:
    """A connection to a Dask scheduler, which several threads may use at once."""

    def __init__(self, cluster: object, access: Access) -> None:
        with contextlib.ExitStack() as stack:
            self._client = _client_of(cluster, access, stack)
            self.address = str(self._client.scheduler.address)
            self._is_over = threading.Event()
            self.infos = self._list_workers()
            stack.enter_context(dask.config.set(_LARGE_JOBS))
            self._resources = stack.pop_all()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._is_over.set()
        self._resources.close()

    def count(self, info: WorkerInfo) -> int:
        """Returns how many jobs the workers like `info` can do at once."""
        alike = [other for other in self.infos.values() if other.resource == info.resource]
        return sum(other.threads for other in alike) if info.key is None else len(alike)

    def run(
        self,
        job: Callable[[Worker, Threads], T],
        info: WorkerInfo,
        threads: Threads,
        patience: float,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> T:
        """Returns once some worker has done the job, or when there has been none for `patience` seconds."""
        self._check()
        request, name = pickle.dumps((job, threads)), "build" if info.key is None else "measure"
        future = self._client.submit(
            perform, request, key=f"{name}-{uuid.uuid4().hex}", resources={info.resource: 1}, retries=RETRIES
        )
        try:
            # Dask fetches results together, so a time limit on fetching one would cancel others.
            reply = asyncio.run_coroutine_threadsafe(_fetched(future), self._client.loop.asyncio_loop)
            last_seen = time.monotonic()
            while not wait([reply], WAKE_SECONDS).done and not reply.done():
                self._check()
                if is_abandoned():
                    raise CancelledError
                if self.count(info):
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen >= patience:
                    raise DesertedError(
                        f"every worker with the key {info.key!r} has left the scheduler at {self.address}, "
                        f"and none has joined in {patience:g} s"
                    )
            result: T | WorkerError = pickle.loads(self._content(reply, future.status))
        finally:
            future.release()
        if isinstance(result, WorkerError):
            raise result
        return result

    def _content(self, reply: Future[bytes], status: str) -> bytes:
        try:
            return reply.result()
        except distributed.KilledWorker as error:
            raise WorkerError(f"{error.allowed_failures + 1} workers died while they had it") from None
        except Exception as error:
            if status == "error":
                raise ResourceError(f"a worker of the scheduler at {self.address} failed: {error}") from error
            raise self._lost() from error  # a client without its scheduler fails in many ways

    def _check(self) -> None:
        if self._is_over.is_set() or self._client.status != "running":
            raise self._lost()

    def _lost(self) -> ResourceError:
        return ResourceError(f"lost the scheduler at {self.address}")

    def _list_workers(self) -> dict[str, WorkerInfo]:
        """Asks the scheduler itself, as `scheduler_info` gives an old answer if that has gone."""
        try:
            facts = self._client.sync(self._client.scheduler.identity, n_workers=-1, callback_timeout=REPLY_SECONDS)
        except Exception as error:
            raise self._lost() from error
        return worker_infos_in(facts["workers"])

    def _watch(self) -> None:
        while not self._is_over.wait(POLL_SECONDS):
            try:
                self.infos = self._list_workers()
            except ResourceError:
                self._is_over.set()


async def _fetched(future: distributed.Future[bytes]) -> bytes:
    return bytes(await future)


def _client_of(cluster: object, access: Access, stack: contextlib.ExitStack) -> Any:
    """Returns a Dask client. One that is made here closes with `stack`, and the user's own stays open."""
    if isinstance(cluster, distributed.Client):
        if cluster.asynchronous or cluster.status != "running" or cluster.scheduler is None:
            raise InputError("the cluster's client must be connected, and not asynchronous")
        if access.tls is not None:
            raise InputError("a client has its own Security, so tls is only for an address")
        access.allowed(Address.parse(str(cluster.scheduler.address)))
        return cluster
    if not isinstance(cluster, str):
        raise InputError(f"cluster must be a scheduler's address or a Dask client, not {type(cluster).__name__}")
    address = access.scheduler(cluster)
    security = access.security(address, "client")
    try:
        with warnings.catch_warnings():  # boards seldom have the same NumPy, and only tilewright's version matters
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            client = distributed.Client(str(address), security=security, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ImportError) as error:
        causes = "is it running, and " + (
            "with certificates from the same folder" if address.scheme == "tls" else "without TLS"
        )
        raise ResourceError(
            f"cannot connect to the scheduler at {address}: {causes}? ({error.__cause__ or error})"
        ) from None
    stack.callback(_close, client)
    return client


def _close(client: Any) -> None:
    """If it is trying to reach a scheduler that has gone, Dask logs the end of that with a traceback."""
    logger = logging.getLogger("distributed.client")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with contextlib.suppress(OSError, CancelledError):
            client.close(timeout=CLOSE_SECONDS)
    finally:
        logger.disabled = was_disabled
