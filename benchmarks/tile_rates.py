"""Fits the rates by which the default schedule chooses a GPU's tiles (`schedule/gpu/rates.py`) to a CUDA card.

    python benchmarks/tile_rates.py build KERNELS [--target cuda:sm_90] [--count N] [NAME ...]   # needs no GPU
    python benchmarks/tile_rates.py time KERNELS TIMES
    python benchmarks/tile_rates.py fit TIMES

`build` compiles each product of the zoo, in f32 and f16, with the tiles that would win if the rates were somewhat
different. `time` replays each many times in one graph, with weights that are not in the cache. `fit` needs SciPy. It
prints the rates, and how much longer the tiles that they choose take than the best that were timed: on all the
products, and on each fifth of them when the rates are fitted to the others. Both files are pickles: read only your own.
"""

import argparse
import dataclasses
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
from tilewright.runtime.executable import DeviceCode
from tilewright.runtime.gpu import find
from tilewright.runtime.gpu.device import DeviceLaunch, GpuDevice, Queue
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.schedule.gpu import default, tiles
from tilewright.schedule.gpu.rates import PLAIN_RATES, TENSOR_CORE_RATES, Rates
from tilewright.schedule.gpu.tiles import MatmulProblem, MatmulTile
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.building import build, laid_out

PRESENT_RATES = {False: PLAIN_RATES, True: TENSOR_CORE_RATES}  # by whether there are tensor cores
DOUBT = 1.0  # the standard deviation of the logarithm of a rate
REPEATS, ROUNDS = 16, 4
CYCLES_A_SECOND = 2e9
FOLDS = 5


@dataclasses.dataclass(eq=False)
class Block:
    size: int


class Trial(NamedTuple):
    """A kernel with one tile: its code, and its launches on blocks of memory, of which the first holds the weights."""

    code: DeviceCode
    blocks: list[Block]
    launches: list[DeviceLaunch]


class Notebook(GpuDevice, Queue):
    """A device that only writes down what it is asked."""

    def __init__(self, gpu):
        super().__init__(gpu)
        self.blocks, self.launches = [], []

    def load(self, code):
        return range(len(code.kernels))

    def allocate(self, size):
        self.blocks.append(Block(size))
        return self.blocks[-1]

    def submit(self, command):
        if isinstance(command, DeviceLaunch):
            self.launches.append(command)

    def _new_queue(self):
        return self

    def ignore(self, *_):
        pass

    __enter__, __exit__, upload, download, wait, timed = _new_queue, ignore, ignore, ignore, ignore, ignore


def products_in(task, changed=None, tile=None):
    """The task's schedule, with `tile` for the product `changed`, and all its products."""
    seen = []

    def choose(product, gpu, choice):
        seen.append(product)
        return tile if product == changed else tiles.choose_tile(product, gpu, choice)

    with mock.patch.object(default, "choose_tile", choose):
        return task._space(Knobs()), seen


def plausible_tiles(product, gpu, count):
    """The present choice comes first."""
    offered, rng = tiles.ranked_tiles(product, gpu), np.random.default_rng(0)
    fields, rates = tiles._fields(offered), np.array(PRESENT_RATES[product.has_tensor_cores])
    chosen = [0][: len(offered)]
    while len(chosen) < min(count, len(offered)):
        cycles = tiles.cycles(fields, product, gpu, Rates(*rates * rng.lognormal(0, DOUBT, len(rates))))
        cycles *= rng.lognormal(0, 0.05, len(cycles))  # for what the estimate leaves out
        cycles[chosen] = np.inf
        chosen.append(int(cycles.argmin()))
    return [MatmulTile(*offered[n].tolist()) for n in chosen]


def trial_of(task, product, tile):
    workload, notebook = task._workload, Notebook(task._target.gpu)
    built = build(workload, products_in(task, product, tile)[0].steps, task._target)
    arrays = {operand: np.zeros(operand.shape, operand.dtype.numpy) for operand in workload.kernel.operands}
    runner = GpuRunner(dataclasses.replace(built.executable, weights=laid_out(built.layout, arrays)))
    feeds = [np.empty(0, bool), *(arrays[operand] for operand in workload.activations)]
    with mock.patch.object(find, "device", lambda _: notebook):
        runner.run({str(n): feed for n, feed in enumerate(feeds)})
    code = built.executable.device
    kernels = tuple(dataclasses.replace(kernel, source="") for kernel in code.kernels)
    return Trial(dataclasses.replace(code, prelude="", kernels=kernels), notebook.blocks, notebook.launches)


TASKS = {}  # one for each product; the builders inherit it


def trials_of(product, count):
    task = TASKS[product]
    return {tile: trial_of(task, product, tile) for tile in plausible_tiles(product, task._target.gpu, count)}


def build_all(options):
    for name in options.names or zoo.MODELS:
        path, feeds = zoo.load(name)
        shapes = {name: x.shape for name, x in feeds.items()}
        for precision in ("f32", "f16"):
            for task in tw.tasks(path, shapes, target=options.target, threads=1, precision=precision):
                for product in products_in(task)[1]:
                    TASKS.setdefault(product, task)
    with multiprocessing.get_context("fork").Pool() as pool, lzma.open(options.kernels, "wb") as file:
        pending = {product: pool.apply_async(trials_of, (product, options.count)) for product in TASKS}
        for n, (product, trials) in enumerate(pending.items()):
            pickle.dump((product, trials.get()), file)
            print(f"{n + 1} of {len(pending)}: {product}", flush=True)


def seconds_of(trial, device, queue, zeros):
    """Every block is a part of `zeros`, and each repeat has weights of its own."""
    kernels, starts, end = device.load(trial.code), {}, 0
    for block in [*trial.blocks[1:], trial.blocks[0]]:
        starts[block], end = end, end + block.size + -block.size % 256
    weights = trial.blocks[0]
    stride = end - starts[weights]
    assert end + REPEATS * stride <= zeros.size
    commands = [
        DeviceLaunch(
            kernels[launch.kernel],
            launch.blocks,
            [(zeros, starts[block] + offset + n * stride * (block is weights)) for block, offset in launch.pointers],
            launch.sizes,
            launch.report and (zeros, 0),
        )
        for n in range(REPEATS)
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
    device, piece = find.device("cuda"), np.zeros(1 << 26, np.uint8)
    with device.queue() as queue, lzma.open(options.kernels) as kernels, options.times.open("wb") as times:
        zeros = device.allocate(1 << 32)
        for offset in range(0, zeros.size, piece.size):
            queue.upload(zeros, offset, piece)
        for product, trials in pickles_in(kernels):
            seconds = {tile: seconds_of(trial, device, queue, zeros) for tile, trial in trials.items()}
            pickle.dump((product, device.gpu, seconds), times)
            times.flush()


def pickles_in(file):
    while file.peek(1):
        yield pickle.load(file)


class Timings:
    """Of some products that share their rates, as arrays with a row for each product and a column for each tile."""

    def __init__(self, timed):
        width = max(len(seconds) for _, _, seconds in timed)
        rows = [(list(seconds.items()) * width)[:width] for _, _, seconds in timed]
        self.measured = np.array([[seconds for _, seconds in row] for row in rows]) * CYCLES_A_SECOND
        self._gpu, self._groups = timed[0][1], []
        for threads in {product.threads for product, _, _ in timed}:
            members = [n for n, (product, _, _) in enumerate(timed) if product.threads == threads]
            sizes = np.array([timed[n][0][:-1] for n in members]).T[..., None]
            fields = np.array([[tile for tile, _ in rows[n]] for n in members]).transpose(2, 0, 1)
            self._groups.append((members, MatmulTile(*fields), MatmulProblem(*sizes, threads)))

    def estimated(self, rates):
        cycles = np.empty_like(self.measured)
        for members, tile, product in self._groups:
            cycles[members] = tiles.cycles(tile, product, self._gpu, Rates(*rates))
        return cycles

    def excess(self, rates):
        """For each product, the logarithm of its chosen tile's time over its best tile's."""
        chosen = np.take_along_axis(self.measured, self.estimated(rates).argmin(1)[:, None], 1)[:, 0]
        return np.log(chosen / self.measured.min(1))

    def fitted(self, present):
        """Rates that choose well, explain the differences between fast tiles, and are not far from the present ones."""
        from scipy.optimize import minimize

        best = self.measured.min(1, keepdims=True)
        relative = self.measured / best
        care = relative**-4 / (relative**-4).sum(1, keepdims=True)

        def loss(logarithms):
            estimated = self.estimated(present * np.exp(logarithms)) / best
            errors = estimated - relative
            errors -= (care * errors).sum(1, keepdims=True)  # the launch and the epilogue are the same for each tile
            odds = np.exp((estimated.min(1, keepdims=True) - estimated) / 0.02)
            chosen = (odds * np.log(relative)).sum(1) / odds.sum(1)
            return chosen.mean() + (care * np.hypot(errors, 0.02)).sum(1).mean() + 2e-4 * (logarithms**2).sum()

        found = minimize(loss, np.zeros(len(present)), method="L-BFGS-B", options={"maxiter": 60})
        return Rates(*(float(f"{rate:.2g}") for rate in present * np.exp(found.x)))


def fit_all(options):
    with options.times.open("rb") as file:
        everything = [row for row in pickles_in(file) if row[2]]
    for name, has_tensor_cores in (("PLAIN_RATES", False), ("TENSOR_CORE_RATES", True)):
        timed = [row for row in everything if row[0].has_tensor_cores == has_tensor_cores]
        whole, present = Timings(timed), PRESENT_RATES[has_tensor_cores]
        rates = whole.fitted(present)
        print(f"{name} = Rates{tuple(rates)}", flush=True)
        unseen = []
        for fold in range(FOLDS):
            others = Timings([row for n, row in enumerate(timed) if n % FOLDS != fold])
            unseen += list(Timings(timed[fold::FOLDS]).excess(others.fitted(present)))
        before, after, held_out = (np.expm1(np.mean(e)) for e in (whole.excess(present), whole.excess(rates), unseen))
        print(f"# {len(timed)} products: {before:.1%} over the best before, {after:.1%} now, {held_out:.1%} held out")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for name, run, files in (
        ("build", build_all, ["kernels"]),
        ("time", time_all, ["kernels", "times"]),
        ("fit", fit_all, ["times"]),
    ):
        (command := commands.add_parser(name)).set_defaults(run=run)
        for file in files:
            command.add_argument(file, type=Path)
    building = commands.choices["build"]
    building.add_argument("names", nargs="*", metavar="NAME")
    building.add_argument("--target", default="cuda")
    building.add_argument("--count", type=int, default=24, help="tiles for each product")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
