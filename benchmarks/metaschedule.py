"""Gives TVM's MetaSchedule a budget of time on a model, and then times it beside tilewright.

    python benchmarks/metaschedule.py [--seconds S] [--threads N] [--records FILE] [NAME ...]

Needs `pip install apache-tvm==0.27.* apache-tvm-ffi==0.1.14.post1 cloudpickle psutil scipy`; with a later
apache-tvm-ffi it crashes. MetaSchedule counts trials and not time, so it is stopped when a batch ends the budget.
Its batches are made small, as a kernel that gets none runs as plain loops. `--records` is from `tuning.py`.
"""

import dataclasses
import functools
import os
import tempfile
import time
from pathlib import Path

import onnx
import zoo

from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race
from tilewright.runtime.host import host_processor

BATCH = 4
POPULATION = 64  # of its evolutionary search; ranking the usual 512 would take most of a short budget


class OutOfTimeError(Exception):
    pass


def tune(path, feeds, options, folder):
    """Writes the tuned library, and returns its path and the number of trials."""
    import tvm
    from tvm import relax
    from tvm.ir.utils import derived_object
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule as ms
    from tvm.s_tir import tensor_intrin  # noqa: F401  (slow, and not to be counted against the budget)

    deadline, trials = time.monotonic() + options.seconds, []

    @derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task, candidates, built, results):
            trials.extend(results)
            if time.monotonic() > deadline:
                raise OutOfTimeError

    def build(module, target, parameters):
        """As the default does, but for its import of the tensor intrinsics, which takes each new worker 20 seconds."""
        import tvm
        from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

        return tvm.driver.build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)

    target = tvm.target.Target({"kind": "llvm", "mcpu": host_processor(), "num-cores": options.threads})
    module = from_onnx(onnx.load(path), {name: list(x.shape) for name, x in feeds.items()})
    with target:
        module = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))
    database = ms.database.JSONDatabase(work_dir=str(folder))
    try:
        ms.relax_integration.tune_relax(
            module,
            {},
            target,
            str(folder),
            max_trials_global=10**6,
            num_trials_per_iter=BATCH,
            database=database,
            builder=ms.builder.LocalBuilder(max_workers=options.threads, f_build=build),
            strategy=ms.search_strategy.EvolutionarySearch(population_size=POPULATION, init_min_unmeasured=BATCH),
            measure_callbacks=[*ms.measure_callback.MeasureCallback.create("default"), Clock()],
        )
    except Exception:  # the callback's, which may come back wrapped
        if time.monotonic() < deadline:
            raise
    ms.relax_integration.compile_relax(database, module, target, {}).export_library(library := str(folder / "model.so"))
    return library, len(trials)


def load(library):
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    return lambda feeds: [main(*map(tvm.runtime.tensor, feeds.values())).numpy()]


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--records", type=Path)
    parser.set_defaults(names=["resnet18"])
    options = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    for name in options.names:
        path, feeds = zoo.load(name)
        job = Job(path, {name: x.shape for name, x in feeds.items()}, threads=options.threads)
        with tempfile.TemporaryDirectory() as folder:
            start = time.monotonic()
            library, trials = tune(path, feeds, options, Path(folder))
            print(f"{name}: MetaSchedule ran {trials} trials, and took {time.monotonic() - start:.0f} s with its build")
            engines = loaders(job, ["onnxruntime", "tilewright"]) | {"MetaSchedule": functools.partial(load, library)}
            if options.records:
                (engines["tuned"],) = loaders(
                    dataclasses.replace(job, records=options.records), ["tilewright"]
                ).values()
            results = race(engines, feeds, 5)
        for engine, result in results.items():
            error = relative_error(result.outputs, results["onnxruntime"].outputs)
            print(f"  {engine:12} {result.latency.median * 1e3:8.2f} ms, error {error:.0e}")


if __name__ == "__main__":
    main()
