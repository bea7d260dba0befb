"""Measures how busy the tuner keeps many SIMULATED devices, as it searches ResNet-18's schedules.

    python cluster.py [--devices N] [--seconds S] [--trial-seconds S ...] [--build-seconds S]

The search, the cost model, the records, the scheduler and Dask's workers are real, all on loopback. The devices and the
builders are simulated: each sleeps for as long as its job would take, and a device then gives a made-up time.
"""

import argparse
import asyncio
import contextlib
import logging
import math
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import distributed
import psutil
from zoo import ZOO

import tilewright as tw
from tilewright.driver.records import Records
from tilewright.runtime.threads import Threads
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.building import build
from tilewright.tuning.cluster.access import Access
from tilewright.tuning.cluster.device_worker import DeviceWorker
from tilewright.tuning.cluster.worker_info import WorkerInfo
from tilewright.tuning.devices import open_device
from tilewright.tuning.measure import Limits, Outcome
from tilewright.tuning.tuner import Budget, Tuner

WARM_UP_SECONDS = 3.0  # for the first trials to be proposed and built


class Simulated(DeviceWorker):
    """`window` holds the start and the end of the time that counts, and the devices' busy seconds within it."""

    def __init__(self, info, window, built, build_seconds):
        super().__init__(info)
        self._window, self._built, self._build_seconds = window, built, build_seconds

    def start(self):
        pass

    def perform(self, job, threads):
        if self.info.key is None:
            time.sleep(self._build_seconds)
            return self._built
        limits = job.args[-1]
        start, seconds = time.monotonic(), 2 * limits.repeat * limits.min_repeat_ms / 1000 * random.uniform(0.75, 1.25)
        with self._window.get_lock():
            self._window[2] += max(min(start + seconds, self._window[1]) - max(start, self._window[0]), 0)
        time.sleep(seconds)
        return Outcome(random.lognormvariate(0.2, 0.15), 1.0)


def simulate(address, infos, *details):
    async def serve():
        stations = [Simulated(info, *details) for info in infos]
        await asyncio.gather(
            *(device_worker.serve(address, Access(), None, lambda _: None) for device_worker in stations)
        )

    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(serve())


class OverError(Exception):
    pass


def measure(tasks, client, window, processes, trial_seconds, options):
    def cpu_seconds():
        return [time.thread_time(), *(sum(psutil.Process(pid).cpu_times()[:2]) for pid in processes)]

    def stop_at_the_end(_):
        if time.monotonic() > window[1]:
            raise OverError

    while any(client.processing().values()):
        time.sleep(0.1)
    limits = Limits(builders=0, repeat=1, min_repeat_ms=500 * trial_seconds)
    with tempfile.TemporaryDirectory() as folder, open_device("cpu", None, cluster=client) as device:
        tuner = Tuner(tasks, Records(Path(folder, "records.jsonl"), device.target), "evolution", 0, [stop_at_the_end])
        start, before = time.monotonic(), cpu_seconds()
        window[:] = start + WARM_UP_SECONDS, start + WARM_UP_SECONDS + options.seconds, 0
        with device.trial_runner(limits) as trial_runner:
            with contextlib.suppress(OverError):
                tuner.run(trial_runner, Budget(math.inf, math.inf, math.inf))
            elapsed = time.monotonic() - start
            search, client_side, scheduler, simulators = (
                (b - a) / elapsed for a, b in zip(before, cpu_seconds(), strict=True)
            )
    busy = window[2] / (options.seconds * options.devices)
    print(
        f"{trial_seconds:8.2f} s {busy:13.0%} {busy * options.devices / trial_seconds:16.1f} "
        f"{search:8.2f} {client_side - search:8.2f} {scheduler:10.2f} {simulators:11.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=8, help="that count, for each length of trial")
    parser.add_argument("--trial-seconds", type=float, nargs="+", default=[2, 1, 0.25], help="on a device, on average")
    parser.add_argument("--build-seconds", type=float, default=0.3)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    command = ["dask", "scheduler", "--host", address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        scheduler = subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL)
        stack.callback(scheduler.kill)
        tasks = tw.tasks(ZOO / "resnet18.onnx", threads=2)
        first, context = tasks[0], multiprocessing.get_context("spawn")
        built = build(first._workload, first._space(Knobs()).steps, first._target)  # stands for every kernel
        infos = [WorkerInfo.of_device("simulated", first._target, Threads(2))] * options.devices
        infos.append(WorkerInfo.of_builder(options.devices))
        window = context.Array("d", 3)
        simulators = context.Process(target=simulate, args=(address, infos, window, built, options.build_seconds))
        simulators.start()
        stack.callback(simulators.kill)
        client = stack.enter_context(distributed.Client(address, timeout=60))
        client.wait_for_workers(len(infos), timeout=120)
        with open_device("cpu", None, cluster=client) as device:  # the scheduler imports tilewright for its first job
            device.connection.run(None, infos[-1], device.threads, 60)
        print(f"{options.devices} SIMULATED devices and as many simulated builders. The last columns are cores in use.")
        print("     trial  devices busy  trials a second   search   client  scheduler  simulators")
        for trial_seconds in options.trial_seconds:
            measure(tasks, client, window, [None, scheduler.pid, simulators.pid], trial_seconds, options)


if __name__ == "__main__":
    main()
