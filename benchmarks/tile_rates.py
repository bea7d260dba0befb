"""Fits the rates by which the default schedule chooses a GPU's tiles (`schedule/gpu/rates.py`) to a CUDA card.

    python benchmarks/tile_rates.py build KERNELS [--target cuda:sm_90] [--count N] [NAME ...]   # needs no GPU
    python benchmarks/tile_rates.py time KERNELS TIMES
    python benchmarks/tile_rates.py fit TIMES

`build` compiles each matmul of the zoo, in f32 and f16, with the tiles that would win if the rates were somewhat
different. `time` replays each many times in one graph, with weights that are not in the cache. `fit` needs SciPy. It
prints the rates, and how much longer the tiles that they choose take than the best that were timed: on all the
matmuls, and on each fifth of them when the rates are fitted to the others. Both files are pickles: read only your own.
"""

import argparse
import dataclasses
import itertools
import lzma
import multiprocessing
import pickle
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import zoo

import tilewright as tw
from tilewright.ir.integers import round_up
from tilewright.runtime.executable import DeviceCode
from tilewright.runtime.gpu import find
from tilewright.runtime.gpu.device import DeviceLaunch, GpuDevice, Queue
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.schedule.gpu import stage_groups, tiles
from tilewright.schedule.gpu.rates import FMA_RATES, TENSOR_CORE_RATES, Rates
from tilewright.schedule.gpu.tiles import MatmulProblem, MatmulTile
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.building import build, laid_out

PRESENT_RATES = {False: FMA_RATES, True: TENSOR_CORE_RATES}  # by whether there are tensor cores
RATE_NOISE = 1.0  # the standard deviation of the logarithm of a rate
ESTIMATE_NOISE = 0.05  # and of the logarithm of an estimate, for what it leaves out
REPEATS = 16  # launches in one graph
ROUNDS = 4  # replays of that graph, of which the fastest counts
ALIGNMENT = 256  # bytes
ARENA_BYTES, UPLOAD_BYTES = 4 << 30, 64 << 20
CYCLES_A_SECOND = 2e9
FOLDS = 5
FAST_TILE_POWER = 4  # in the fit, a tile's weight falls with this power of its time
RESOLUTION = 0.02  # a share of the best time, below which differences are smoothed away
RATE_CHANGE_PENALTY = 2e-4  # for the squared logarithm of the change to a rate


@dataclasses.dataclass(eq=False)
class Allocation:
    size: int


class Trial(NamedTuple):
    """A kernel with one tile: its code, and its launches on allocations, of which the first holds the weights."""

    code: DeviceCode
    allocations: list[Allocation]
    launches: list[DeviceLaunch]


class RecordingDevice(GpuDevice, Queue):
    """A device that only writes down what it is asked."""

    def __init__(self, gpu):
        super().__init__(gpu)
        self.allocations = []
        self.launches = []

    def load(self, code):
        return range(len(code.kernels))

    def allocate(self, size):
        self.allocations.append(Allocation(size))
        return self.allocations[-1]

    def submit(self, command):
        if isinstance(command, DeviceLaunch):
            self.launches.append(command)

    def _new_queue(self):
        return self

    def ignore(self, *_):
        pass

    __enter__ = _new_queue
    __exit__ = upload = download = wait = timed = ignore


def matmuls_in(task, changed=None, tile=None):
    """Returns the task's schedule, with `tile` for the matmul `changed`, and the problems of all its matmuls."""
    seen = []

    def choose(problem, gpu, choice):
        seen.append(problem)
        return tile if problem == changed else tiles.choose_tile(problem, gpu, choice)

    with mock.patch.object(stage_groups, "choose_tile", choose):
        return task._space(Knobs()), seen


def plausible_tiles(problem, gpu, count):
    """Returns the tiles that win under random changes to the rates, after the present choice."""
    offered = tiles.ranked_tiles(problem, gpu)
    fields = tiles.as_tiles(offered)
    rates = np.array(PRESENT_RATES[problem.has_tensor_cores])
    rng = np.random.default_rng(0)
    chosen = [0]
    while len(chosen) < min(count, len(offered)):
        cycles = tiles.cycles(fields, problem, gpu, Rates(*rates * rng.lognormal(0, RATE_NOISE, len(rates))))
        cycles *= rng.lognormal(0, ESTIMATE_NOISE, len(cycles))
        cycles[chosen] = np.inf
        chosen.append(int(cycles.argmin()))
    return [MatmulTile(*offered[n].tolist()) for n in chosen]


def trial_of(task, problem, tile):
    workload = task._workload
    recorder = RecordingDevice(task._target.gpu)
    built = build(workload, matmuls_in(task, problem, tile)[0].steps, task._target)
    arrays = {operand: np.zeros(operand.shape, operand.dtype.numpy) for operand in workload.kernel.operands}
    runner = GpuRunner(dataclasses.replace(built.executable, weights=laid_out(built.layout, arrays)))
    feeds = [np.empty(0, bool), *(arrays[operand] for operand in workload.activations)]
    with mock.patch.object(find, "device", lambda _: recorder):
        runner.run({str(n): feed for n, feed in enumerate(feeds)})
    code = built.executable.device
    kernels = tuple(dataclasses.replace(kernel, source="") for kernel in code.kernels)
    return Trial(dataclasses.replace(code, prelude="", kernels=kernels), recorder.allocations, recorder.launches)


TASKS = {}  # one for each matmul; the builders inherit it


def trials_of(problem, count):
    task = TASKS[problem]
    return {tile: trial_of(task, problem, tile) for tile in plausible_tiles(problem, task._target.gpu, count)}


def build_all(options):
    for name in options.names or zoo.MODELS:
        path, feeds = zoo.load(name)
        shapes = {name: x.shape for name, x in feeds.items()}
        for precision in ("f32", "f16"):
            for task in tw.tasks(path, shapes, target=options.target, threads=1, precision=precision):
                for problem in matmuls_in(task)[1]:
                    TASKS.setdefault(problem, task)
    with multiprocessing.get_context("fork").Pool() as pool, lzma.open(options.kernels, "wb") as file:
        pending = {problem: pool.apply_async(trials_of, (problem, options.count)) for problem in TASKS}
        for n, (problem, trials) in enumerate(pending.items()):
            pickle.dump((problem, trials.get()), file)
            print(f"{n + 1} of {len(pending)}: {problem}", flush=True)


def seconds_of(trial, device, queue, zeros):
    """Times a trial. Every allocation is a part of `zeros`, and each repeat has weights of its own."""
    kernels = device.load(trial.code)
    weights, *others = trial.allocations
    starts, end = {}, 0
    for allocation in [*others, weights]:
        starts[allocation] = end
        end += round_up(allocation.size, ALIGNMENT)
    weights_stride = end - starts[weights]
    assert end + REPEATS * weights_stride <= zeros.size

    def address(allocation, offset, repeat):
        if allocation is weights:
            offset += repeat * weights_stride
        return zeros, starts[allocation] + offset

    commands = [
        DeviceLaunch(
            kernels[launch.kernel],
            launch.blocks,
            [address(allocation, offset, repeat) for allocation, offset in launch.pointers],
            launch.sizes,
            launch.report and (zeros, 0),
        )
        for repeat in range(REPEATS)
        for launch in trial.launches
    ]
    replay, times = queue.recorded(commands), []
    for _ in range(ROUNDS):
        queue.evict()
        queue.wait()
        start = time.perf_counter()
        replay(queue)
        queue.wait()
        times.append(time.perf_counter() - start)
    return min(times) / REPEATS


def time_all(options):
    device = find.device("cuda")
    piece = np.zeros(UPLOAD_BYTES, np.uint8)
    with device.queue() as queue, lzma.open(options.kernels) as kernels, options.times.open("wb") as times:
        zeros = device.allocate(ARENA_BYTES)
        for offset in range(0, zeros.size, piece.size):
            queue.upload(zeros, offset, piece)
        for problem, trials in pickles_in(kernels):
            seconds = {tile: seconds_of(trial, device, queue, zeros) for tile, trial in trials.items()}
            pickle.dump((problem, device.gpu, seconds), times)
            times.flush()


def pickles_in(file):
    while file.peek(1):
        yield pickle.load(file)


class Timings:
    """The times of matmuls that share their rates, as arrays with a row for each matmul and a column for each tile."""

    def __init__(self, timed):
        width = max(len(seconds) for _, _, seconds in timed)
        # A matmul with fewer tiles repeats them to fill its row.
        rows = [list(itertools.islice(itertools.cycle(seconds.items()), width)) for _, _, seconds in timed]
        self.measured = np.array([[seconds for _, seconds in row] for row in rows]) * CYCLES_A_SECOND
        _, self._gpu, _ = timed[0]
        # The estimate takes arrays for every field of a problem but the last, `fused_threads`.
        self._groups = []
        for threads in {problem.fused_threads for problem, _, _ in timed}:
            members = [n for n, (problem, _, _) in enumerate(timed) if problem.fused_threads == threads]
            sizes = np.array([timed[n][0][:-1] for n in members]).T[..., None]
            fields = np.array([[tile for tile, _ in rows[n]] for n in members]).transpose(2, 0, 1)
            self._groups.append((members, MatmulTile(*fields), MatmulProblem(*sizes, threads)))

    def estimated(self, rates):
        cycles = np.empty_like(self.measured)
        for members, tile, problem in self._groups:
            cycles[members] = tiles.cycles(tile, problem, self._gpu, Rates(*rates))
        return cycles

    def excess(self, rates):
        """Returns, for each matmul, the logarithm of its chosen tile's time over its best tile's."""
        chosen = np.take_along_axis(self.measured, self.estimated(rates).argmin(1)[:, None], 1)[:, 0]
        return np.log(chosen / self.measured.min(1))

    def fitted(self, present):
        """Returns rates that choose well, explain the differences between fast tiles, and are near the present ones."""
        from scipy.optimize import minimize

        best = self.measured.min(1, keepdims=True)
        relative = self.measured / best
        weights = relative**-FAST_TILE_POWER
        weights /= weights.sum(1, keepdims=True)

        def loss(logarithms):
            estimated = self.estimated(present * np.exp(logarithms)) / best
            errors = estimated - relative
            errors -= (weights * errors).sum(1, keepdims=True)  # the launch and the epilogue are the same for each tile
            odds = np.exp((estimated.min(1, keepdims=True) - estimated) / RESOLUTION)  # of each tile being chosen
            regret = ((odds * np.log(relative)).sum(1) / odds.sum(1)).mean()
            misfit = (weights * np.hypot(errors, RESOLUTION)).sum(1).mean()
            return regret + misfit + RATE_CHANGE_PENALTY * (logarithms**2).sum()

        found = minimize(loss, np.zeros(len(present)), method="L-BFGS-B", options={"maxiter": 60})
        return Rates(*(float(f"{rate:.2g}") for rate in present * np.exp(found.x)))


def fit_all(options):
    with options.times.open("rb") as file:
        everything = [(problem, gpu, seconds) for problem, gpu, seconds in pickles_in(file) if seconds]
    for name, has_tensor_cores in (("FMA_RATES", False), ("TENSOR_CORE_RATES", True)):
        timed = [row for row in everything if row[0].has_tensor_cores == has_tensor_cores]
        whole = Timings(timed)
        present = PRESENT_RATES[has_tensor_cores]
        rates = whole.fitted(present)
        print(f"{name} = {rates}", flush=True)
        unseen = []
        for fold in range(FOLDS):
            others = Timings([row for n, row in enumerate(timed) if n % FOLDS != fold])
            unseen += list(Timings(timed[fold::FOLDS]).excess(others.fitted(present)))
        before, after, held_out = (np.expm1(np.mean(e)) for e in (whole.excess(present), whole.excess(rates), unseen))
        print(f"# {len(timed)} matmuls: {before:.1%} over the best before, {after:.1%} now, {held_out:.1%} held out")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for name, run, files in (
        ("build", build_all, ["kernels"]),
        ("time", time_all, ["kernels", "times"]),
        ("fit", fit_all, ["times"]),
    ):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        for file in files:
            command.add_argument(file, type=Path)
    building = commands.choices["build"]
    building.add_argument("names", nargs="*", metavar="NAME")
    building.add_argument("--target", default="cuda")
    building.add_argument("--count", type=int, default=24, help="tiles for each matmul")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
