"""Times several engines on one model.

Each has a process of its own, as spinning thread pools disturb each other, and they take turns, so that drift in the
machine's speed reaches all alike.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from tilewright.api.cli.engines import Run, blaming
from tilewright.api.cli.feeds import Feeds
from tilewright.api.cli.terminal import Progress, note_warnings
from tilewright.errors import Error, ResourceError
from tilewright.runtime.measure import Benchmark, benchmark

TURN_SECONDS = 0.5
SETTLE_SECONDS = 0.15  # for an engine's threads to stop spinning before the next one's turn


@dataclass(frozen=True)
class RaceResult:
    ready: float  # seconds to load or compile the model
    outputs: list[Any]
    latency: Benchmark  # each figure is the median over the turns


def race(
    engines: Mapping[str, Callable[[], Run]], feeds: Feeds, rounds: int, progress: Progress = lambda _: None
) -> dict[str, RaceResult]:
    """Each engine is a function that loads the model, and that can be pickled."""
    with contextlib.ExitStack() as stack:
        workers, first = {}, {}
        for engine, load in engines.items():
            progress(f"preparing {engine}")
            workers[engine] = stack.enter_context(_worker(engine))
            first[engine] = workers[engine]((load, feeds))
        turns: dict[str, list[tuple[float, ...]]] = {engine: [] for engine in engines}
        for number in range(rounds):
            for engine, ask in workers.items():
                progress(f"timing {engine}, round {number + 1} of {rounds}")
                time.sleep(SETTLE_SECONDS)
                turns[engine].append(dataclasses.astuple(ask(TURN_SECONDS)))
    return {
        engine: RaceResult(ready, outputs, Benchmark(*map(statistics.median, zip(*turns[engine], strict=True))))
        for engine, (ready, outputs) in first.items()
    }


@contextlib.contextmanager
def _worker(engine: str) -> Iterator[Callable[[object], Any]]:
    """Yields a function that sends the engine's process a message, and returns its answer."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(engine, theirs), daemon=True)

    def ask(message: object) -> Any:
        try:
            ours.send(message)
            answer = ours.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise ResourceError(f"the process of {engine} ended with status {process.exitcode}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which the child inherits: Ctrl-C is for this process
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        theirs.close()
        yield ask
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(engine: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows that is not inherited
    note_warnings()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        load, feeds = pipe.recv()
        try:
            with blaming(engine):
                start = time.perf_counter()
                run = load()
                pipe.send((time.perf_counter() - start, run(feeds)))
                while True:
                    pipe.send(benchmark(lambda: run(feeds), pipe.recv()))
        except Error as error:
            pipe.send(error)
