"""Runs seeded random cases on emulated GPUs, and compares their answers with the interpreter's.

PYTHONPATH=tests/helpers python -m gpu.fuzz KIND FIRST COUNT [--target NAME] [--show STAGE]
"""

import argparse
import contextlib
import functools
import random
import sys
import traceback

import numpy as np
from compiled_graphs import program_of
from gpu.emulator import emulating
from gpu.random_bindings import disturbed, random_bindings
from gpu.random_layers import RandomLayer
from isolation import isolated
from random_kernels import RandomKernel

import tilewright as tw
from tilewright.driver.build import Build
from tilewright.driver.precision import Precision
from tilewright.ir.interpret import Interpreter
from tilewright.runtime.gpu.named import gpu_named
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.target import Gpu


class _LikeOpenCl(Gpu):
    warp = 1


GPUS = [
    *map(gpu_named, ["cuda:sm_90", "cuda:sm_90", "cuda:sm_86", "cuda:sm_61"]),
    Gpu("cuda", "a small card", 80, 2, 256, 32 << 10),
    Gpu("cuda", "a tiny card", 61, 1, 64, 32 << 10),
    _LikeOpenCl("cuda", "a card without shuffles", 61, 32, 256, 32 << 10),
]
SECONDS_A_CASE = 60


def check(program, feeds, target, scheduler, debug=False, tolerance=0.0, show=None):
    """`tolerance` is a share of the largest value."""
    build = Build(program, target, debug, scheduler=scheduler)
    if show:
        print(target.gpu, f"debug={debug}", *map(build.text, show), sep="\n")
    runner = (GpuRunner if target.gpu else Runner)(build.executable())
    for given in feeds:
        wanted = Interpreter().run(program.graph, [given[port.name] for port in program.inputs])
        for got, want in zip(runner.run(given), wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            got, want = got.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def turned(rng):
    """The default rules, with none, some or all of their knobs turned."""
    share = rng.choice([0, 0.3, 1])

    def pick(options):
        return rng.choice(options) if rng.random() < share else options[0]

    return lambda kernel, target: default_schedule(kernel, target, Knobs(otherwise=pick))


def layer(rng, target, scheduler=None, **options):
    case = RandomLayer(rng)
    graph, is_single = tw.from_onnx(case.model), case.dtype == np.float32
    is_gradient = is_single and rng.random() < 0.2
    if is_gradient:
        graph = tw.grad(graph, wrt=[value.name for value in graph.inputs]) if graph.inputs else graph
    feeds = [case.feeds() for _ in range(2)]
    name = rng.choice(["f32", "f32", "f16", "f16", "bf16", "int8"]) if is_single and not is_gradient else "f32"
    name = "bf16" if name == "f16" and not target.gpu else name
    arrays = [x for given in feeds for x in given.values()]
    if name == "int8" and not all(x.size for x in arrays):  # which could not be calibrated
        name = "f32"
    if name != "int8" and not is_gradient and case.dtype != np.int32 and rng.random() < 0.15:
        for x in (x for x in arrays if x.size):  # padding must not spread it
            x.flat[rng.choice([0, -1, rng.randrange(x.size)])] = np.inf
    program = Precision.of(name, feeds if name == "int8" else None).applied(graph._program, target, ())
    # A difference in the last place may flip a later rounding.
    tolerance = 2e-2 if name != "f32" or case.dtype.itemsize == 2 else 1e-4 if case.dtype.kind == "f" else 0
    check(program, feeds, target, scheduler or turned(rng), rng.random() < 0.1, tolerance, **options)


def disturbed_layer(rng, target, **options):
    rules = turned(rng)
    layer(rng, target, lambda kernel, target: disturbed(rules(kernel, target), target, rng), **options)


def bound_layer(rng, target, **options):
    layer(rng, target, functools.partial(random_bindings, rng=rng), **options)


def kernel(rng, target, scheduler=None, **options):
    case = RandomKernel(rng)
    program = program_of(case.graph if scheduler or rng.random() < 0.4 else case.ungrouped)
    feeds = [{port.name: x for port, x in zip(program.inputs, case.feeds(), strict=True)} for _ in range(3)]
    check(program, feeds, target, scheduler or turned(rng), rng.random() < 0.15, **options)


def bound_kernel(rng, target, **options):
    def scheduler(kernel, target):
        schedule = random_bindings(kernel, target, rng)
        return disturbed(schedule, target, rng) if rng.random() < 0.3 else schedule

    kernel(rng, target, scheduler, **options)


def graph(rng, target, show=None):
    import random_graphs  # which needs ONNX Runtime

    case = random_graphs.random_case(rng.getrandbits(32))
    engine = functools.partial(tw.compile, target=target.gpu.api, debug=rng.random() < 0.1)
    for stage in show or ():
        print(engine(case.model).source(stage))
    assert (found := random_graphs.difference(case, engine)) is None, found


KINDS = {kind.__name__: kind for kind in (layer, disturbed_layer, bound_layer, kernel, bound_kernel, graph)}


def trial(kind, seed, target=None, **options):
    """Without a real `target`, some schedules by hand go to the CPU, where a thread loop is a plain one."""
    rng = random.Random(f"{kind} {seed}")
    gpu, on_cpu = rng.choice(GPUS), kind.startswith("bound") and rng.random() < 0.1
    with contextlib.nullcontext() if target else emulating(gpu):
        KINDS[kind](rng, parse_target(target or ("cpu" if on_cpu else "cuda"), 1), **options)


def fault(kind, seed, **options):
    try:
        return trial(kind, seed, **options)
    except Exception as error:
        places = [f"{place.name}:{place.lineno}" for place in traceback.extract_tb(error.__traceback__)[-3:]]
        return f"{type(error).__name__} at {', '.join(places)}: {' '.join(str(error).split())[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--target", help="use this real device instead")
    parser.add_argument("--show", action="append", metavar="STAGE", help="print this stage of each case")
    arguments = parser.parse_args()
    seeds, count = range(arguments.first, arguments.first + arguments.count), 0
    run = functools.partial(fault, arguments.kind, target=arguments.target, show=arguments.show)
    for seed, found in isolated(run, seeds, SECONDS_A_CASE):
        if found:
            count += 1
            print(f"{arguments.kind} {seed}: {found}", flush=True)
    print(f"{count} faults in {len(seeds)} cases")
    return bool(count)


if __name__ == "__main__":
    sys.exit(main())
