"""Runs a fuzzer's trials in a child process, so that a crash or a hang is a finding and not the end of the search."""

import faulthandler
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


def isolated(trial, jobs, seconds, prepare=None):
    """Yields each job with the fault that `trial(job)` returns, or None. The child prints where it crashes or hangs."""
    jobs, context = iter(jobs), multiprocessing.get_context("spawn")
    while True:
        with ProcessPoolExecutor(1, context, _start, (prepare,)) as child:
            for job in jobs:
                try:
                    yield job, child.submit(_watched, trial, job, seconds).result()
                except BrokenProcessPool:
                    yield job, f"the process crashed, or took over {seconds} s"
                    break
            else:
                return


def _start(prepare):
    os.environ["TILEWRIGHT_CACHE_MB"] = "0"
    faulthandler.enable()
    if prepare:
        prepare()


def _watched(trial, job, seconds):
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return trial(job)
    finally:
        faulthandler.cancel_dump_traceback_later()
