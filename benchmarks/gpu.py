"""Times tilewright beside PyTorch on a CUDA card, on the zoo's models at batch 1.

    python benchmarks/gpu.py [--precision f32 f16] [--engines ENGINE ...] [--seeded] [--records FILE] [--profile]
                             [--json FILE] [--rounds R] [--patience SECONDS] [NAME ...]

tilewright compiles the ONNX export, with static shapes. PyTorch runs in inference mode with its default attention,
`cudnn.benchmark` and its default use of TF32: eagerly, through `torch.compile`, and through that with the mode
"reduce-overhead". For f16, PyTorch's model and inputs are in half, and tilewright has `precision="f16"`.

Inputs and outputs stay on the card. A call is timed by the wall clock until the card is idle, and each figure is the
median call. A ratio is that engine's time over tilewright's: above 1, tilewright is ahead. An error is the largest
difference from PyTorch's answer in float64, over that answer's largest magnitude.

Everything is prepared at once, in five processes for each model if there are two precisions. Then the engines take
turns, while all others sleep. PyTorch's autotuners thus choose on a busy machine: name one model to give them quiet.
"""

import contextlib
import functools
import json
import math
import os
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import zoo
from workers import Failure, Worker

TORCH_MODES = {"eager": None, "compile": "default", "reduce-overhead": "reduce-overhead"}
ENGINES = ("tilewright", *TORCH_MODES)
TOLERANCES = {"f32": 1e-3, "f16": 5e-2}  # of tilewright's error; seeded convolutional networks amplify rounding
WARM_UP_CALLS = 4  # CUDA graphs are recorded in the second, and replayed from the third
TURN_SECONDS, TURN_CALLS = 0.05, 10  # at least
TURN_PATIENCE = 20

# In the workers. Only tilewright's import it, so that a fault in one of its kernels cannot spoil PyTorch's context.

calls = {}  # for each engine that is ready: from nothing to the first output, once the device has computed it
profilers = {}


def entry_of(name, seeded):
    return (zoo.SEEDED if seeded else zoo.MODELS)[name]


def reference(name, options):
    import torch

    entry = entry_of(name, options.seeded)
    with torch.no_grad():
        return entry.module().double()(**tensors(entry.feeds, "cpu", torch.float64))[0].numpy()


def export(name, options):
    return zoo.write(name, entry_of(name, options.seeded), zoo.ZOO / "seeded" if options.seeded else zoo.ZOO)


def tensors(feeds, device, dtype):
    import torch

    given = {name: torch.from_numpy(x).to(device) for name, x in feeds.items()}
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in given.items()}


def start(device):
    """Opens the device, and says what the race is run on."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.zeros(1, device=device)
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "the CPU",
        "PyTorch": str(torch.__version__),
        "CUDA": torch.version.cuda,
        "cuDNN": torch.backends.cudnn.version(),
        "PyTorch's TF32 in products": torch.backends.cuda.matmul.allow_tf32,
        "PyTorch's TF32 in convolutions": torch.backends.cudnn.allow_tf32,
    }


def load_tilewright(path, name, precision, options):
    import torch

    import tilewright as tw

    given = tensors(entry_of(name, options.seeded).feeds, options.device, torch.float32)
    shapes = {name: tuple(x.shape) for name, x in given.items()}
    model = tw.compile(path, shapes, target=options.device, precision=precision, records=options.records)
    profilers["tilewright"] = functools.partial(model.profile, given)
    enter("tilewright", lambda: model.run(given)[0], options.device)


@functools.cache
def torch_module(name, seeded, dtype, device):
    entry = entry_of(name, seeded)
    module = entry.module(attention=None).requires_grad_(False).to(device, dtype)
    module.pooler = None  # which BERT's first output does not use
    return module, tensors(entry.feeds, device, dtype)


def load_torch(engine, name, precision, options):
    import torch

    dtype = {"f32": torch.float32, "f16": torch.float16}[precision]
    module, given = torch_module(name, options.seeded, dtype, options.device)

    def forward(given):
        return module(**given)[0]

    mode = TORCH_MODES[engine]
    enter(engine, functools.partial(torch.compile(forward, mode=mode) if mode else forward, given), options.device)
    if mode and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        print(f"{name} {precision}: PyTorch left some of the model out of CUDA graphs", file=sys.stderr, flush=True)


def enter(engine, run, device):
    import torch

    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None

    def call():
        output = run()
        synchronize()
        return output

    with torch.inference_mode():
        for _ in range(WARM_UP_CALLS):
            call()
    calls[engine] = call


def turn(engine):
    """The seconds of each call."""
    import torch

    call, times, end = calls[engine], [], time.perf_counter() + TURN_SECONDS
    with torch.inference_mode():
        while len(times) < WARM_UP_CALLS + TURN_CALLS or time.perf_counter() < end:
            before = time.perf_counter()
            call()
            times.append(time.perf_counter() - before)
    return times[WARM_UP_CALLS:]


def answer(engine):
    """Copied at once, as the next replay of PyTorch's CUDA graph overwrites it."""
    import torch

    with torch.inference_mode():
        output = calls[engine]()
        return (output if isinstance(output, torch.Tensor) else torch.from_dlpack(output)).cpu().float().numpy()


def profile():
    return str(profilers["tilewright"]())


# In the main process.


@dataclass
class Cell:
    """One engine on one model in one precision."""

    worker: Worker
    failure: str | None = None
    ready: float | None = None  # seconds from the start of the race
    times: list[float] = field(default_factory=list)
    error: float = math.nan
    profile: str | None = None

    @property
    def median(self):
        return statistics.median(self.times) if self.times and not self.failure else None

    def call(self, deadline, function, *arguments):
        """The first failure is kept, and after it nothing is called."""
        try:
            return None if self.failure else self.worker.call(deadline, function, *arguments)
        except Failure as failure:
            self.failure = str(failure)
            return None


class Race:
    def __init__(self, options, stack):
        self.options, self.stack, self.began = options, stack, time.monotonic()
        self.deadline = self.began + options.patience
        self.setting, self.references, self.rows = {}, {}, {}
        self.exporters = {name: self.worker(f"{name} export") for name in options.names}
        for precision in options.precision:
            for name in options.names:
                worker = functools.cache(self.worker)  # PyTorch's engines share one, and with it their kernels
                self.rows[name, precision] = {
                    engine: Cell(worker(f"{name} {precision} {'PyTorch' if engine in TORCH_MODES else engine}"))
                    for engine in options.engines
                }

    def worker(self, name):
        worker = Worker(name)
        self.stack.callback(worker.kill)
        return worker

    def note(self, text):
        print(f"{time.monotonic() - self.began:5.0f} s  {text}\n", end="", file=sys.stderr, flush=True)

    def prepare(self):
        pool = ThreadPoolExecutor(len(self.exporters) + 2 * len(self.rows))
        paths = {name: pool.submit(self.prepare_model, name) for name in self.exporters}
        pending = [pool.submit(self.prepare_torch, *key) for key in self.rows]
        pending += [pool.submit(self.prepare_tilewright, *key, paths[key[0]]) for key in self.rows]
        for future in pending:
            future.result()
        pool.shutdown()

    def prepare_model(self, name):
        worker = self.exporters[name]
        try:
            try:
                self.references[name] = worker.call(self.deadline, reference, name, self.options)
            except Failure as failure:
                self.note(f"{name} has no answer in float64: {failure}")
            if "tilewright" not in self.options.engines:
                return None
            path = worker.call(self.deadline, export, name, self.options)
            self.note(f"{name} is exported")
            return path
        finally:
            worker.kill()

    def prepare_tilewright(self, name, precision, path):
        if cell := self.rows[name, precision].get("tilewright"):
            self.setting |= cell.call(self.deadline, start, self.options.device) or {}
            if path.exception():
                cell.failure = f"no export: {path.exception()}"
            else:
                cell.call(self.deadline, load_tilewright, path.result(), name, precision, self.options)
            self.prepared(name, precision, "tilewright")

    def prepare_torch(self, name, precision):
        for engine, cell in self.rows[name, precision].items():
            if engine in TORCH_MODES:
                self.setting |= cell.call(self.deadline, start, self.options.device) or {}
                cell.call(self.deadline, load_torch, engine, name, precision, self.options)
                self.prepared(name, precision, engine)

    def prepared(self, name, precision, engine):
        cell = self.rows[name, precision][engine]
        cell.ready = time.monotonic() - self.began
        self.note(f"{name} {precision} {engine}: {cell.failure or 'ready'}")

    def time(self, name, precision):
        from tilewright.api.cli.comparison import relative_error

        row = self.rows[name, precision]
        for _ in range(self.options.rounds):
            for engine, cell in row.items():
                cell.times += cell.call(time.monotonic() + TURN_PATIENCE, turn, engine) or []
        for engine, cell in row.items():
            got = cell.call(time.monotonic() + TURN_PATIENCE, answer, engine)
            if got is not None and name in self.references:
                cell.error = relative_error(got, self.references[name])

    def save(self):
        if self.options.json:
            kept = ("median", "error", "ready", "failure", "profile")
            cells = [
                {"model": name, "precision": precision, "engine": engine} | {key: getattr(cell, key) for key in kept}
                for (name, precision), row in self.rows.items()
                for engine, cell in row.items()
            ]
            for cell in cells:
                cell["error"] = cell["error"] if math.isfinite(cell["error"]) else None  # which JSON cannot spell
            self.options.json.write_text(json.dumps({"setting": self.setting, "results": cells}, indent=1))


def is_right(cell, precision):
    return cell.median is not None and cell.error <= TOLERANCES[precision]


def ratio(row, engine, precision):
    ours = row.get("tilewright")
    return row[engine].median / ours.median if ours and is_right(ours, precision) and row[engine].median else None


def cell_text(row, engine, precision):
    cell = row[engine]
    if cell.failure:
        return cell.failure.replace("|", "/")
    parts = [f"{cell.median * 1e3:.3f} ms", "unchecked" if math.isnan(cell.error) else f"error {cell.error:.0e}"]
    if engine == "tilewright":
        parts += ["WRONG"] * (cell.error > TOLERANCES[precision])
    elif times := ratio(row, engine, precision):
        parts.insert(1, f"ratio {times:.2f}")
    return ", ".join(parts)


def mean_text(rows, engine, precision):
    found = [ratio(row, engine, precision) for key, row in rows.items() if key[1] == precision]
    found = list(filter(None, found))
    return f"ratio {statistics.geometric_mean(found):.2f} over {len(found)}" if found and engine != "tilewright" else ""


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def parsed_options():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--precision", nargs="+", choices=list(TOLERANCES), default=["f32"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--seeded", action="store_true", help="seeded random weights, so that nothing is downloaded")
    parser.add_argument("--records", type=Path, help="tuning records for tilewright")
    parser.add_argument("--profile", action="store_true", help="print tilewright's kernels after the table")
    parser.add_argument("--json", type=Path, help="also write the results here, in seconds, after each row")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=1800, help="seconds until what is not ready is left out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries this script out")
    options = parser.parse_args()
    if others := [name for name in options.names if name not in zoo.MODELS]:
        parser.error(f"{others[0]!r} is not one of {', '.join(zoo.MODELS)}")
    if options.rounds < 1:
        parser.error("there must be at least one round")
    options.names, options.precision = (list(dict.fromkeys(given)) for given in (options.names, options.precision))
    options.engines = [engine for engine in ENGINES if engine in options.engines]  # the quickest to prepare first
    return options


def main():
    import tilewright.api.cli.comparison  # not at the top, where every worker would import it

    options = parsed_options()
    share = max(2, (os.cpu_count() or 1) // (len(options.names) * len(options.precision)))
    for variable, value in {
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": str(share),
        "TRANSFORMERS_VERBOSITY": "error",
        "PYTHONWARNINGS": "ignore::FutureWarning,ignore:resource_tracker,ignore:TensorFloat32",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }.items():
        os.environ.setdefault(variable, value)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are killed
    with contextlib.ExitStack() as stack:
        race = Race(options, stack)
        race.save()  # a path that cannot be written is found now
        race.prepare()
        race.setting |= {"tilewright": tilewright.__version__, "weights": "seeded" if options.seeded else "the zoo's"}
        print("; ".join(f"{key}: {value}" for key, value in race.setting.items()), end="\n\n")
        print_row("model", "precision", *options.engines)
        print_row(*["---"] * (2 + len(options.engines)))
        for (name, precision), row in race.rows.items():
            race.time(name, precision)
            print_row(name, precision, *(cell_text(row, engine, precision) for engine in row))
            race.save()
        for precision in options.precision if "tilewright" in options.engines and options.engines[1:] else ():
            print_row("geometric mean", precision, *(mean_text(race.rows, e, precision) for e in options.engines))
        ours = {key: row["tilewright"] for key, row in race.rows.items() if "tilewright" in row}
        for (name, precision), cell in ours.items():
            if options.profile and not cell.failure:
                try:
                    cell.profile = cell.worker.call(time.monotonic() + TURN_PATIENCE, profile)
                except Failure as failure:
                    cell.profile = str(failure)
                print(f"\n{name} {precision}\n```\n{cell.profile}\n```", flush=True)
                race.save()
        race.note("done")
    sys.exit(not all(is_right(cell, precision) for (_, precision), cell in ours.items()))


if __name__ == "__main__":
    main()
