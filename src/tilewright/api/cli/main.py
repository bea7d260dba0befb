"""The commands and their options. Each imports its module only when it runs, so that none pays for the others."""

import io
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tilewright import __version__
from tilewright.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class SourceStage(StrEnum):
    graph = "graph"
    schedule = "schedule"
    loops = "loops"
    llvm = "llvm"
    asm = "asm"
    cuda = "cuda"
    opencl = "opencl"


ModelFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="ONNX, .pt2, an MXNet checkpoint, a SavedModel, .pb, Keras or TFLite. `run` and `bench` take .twm too.",
        show_default=False,
    ),
]
Input = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE", help="One input, from .npy, .npz, .pb or JSON. May be repeated."),
]
Inputs = Annotated[
    list[Path] | None, typer.Option("--inputs", metavar="FILE", help="Inputs by name, from .npz or a JSON object.")
]
Shape = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,3,224,224", help="An input's sizes; a word makes one dynamic. Repeatable."),
]
State = Annotated[
    list[str] | None,
    typer.Option(
        "--state", metavar="INPUT=OUTPUT", help="Keep an input between calls. Names may hold a *. Repeatable."
    ),
]
TARGETS = "'cpu' for this processor, a name such as 'haswell' or 'neoverse-n1', or 'cuda', 'cuda:sm_90' or 'opencl'."
Target = Annotated[str, typer.Option(help=TARGETS)]
Threads = Annotated[int | None, typer.Option(help="By default, the cores that this process may use.")]
Records = Annotated[Path | None, typer.Option(metavar="FILE", help="Tuning records to apply. By default, your own.")]
Precision = Annotated[str, typer.Option(help="'f32' keeps the model's own; 'bf16', 'f16', 'int8' and 'int4' lower it.")]
Calibration = Annotated[
    list[Path] | None, typer.Option(metavar="FILE.npz", help="Typical inputs, for int8 convolutions. Repeatable.")
]
Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page of charts here.")]
Debug = Annotated[bool, typer.Option("--debug", help="Check every read and write, and name the node at fault.")]
Seed = Annotated[int | None, typer.Option(help="Makes the draws of random operators repeat from process to process.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")]
Device = Annotated[str | None, typer.Option(metavar="KEY", help="The key that a cluster's workers are found by.")]
Tls = Annotated[Path | None, typer.Option(metavar="FOLDER", help="The cluster's certificates, from `certificates`.")]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Do without TLS off loopback. Anyone on the network can then run code.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {__version__}", flush=True)
        raise typer.Exit


@app.callback()
def tilewright(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Compiles models from ONNX, PyTorch, MXNet and TensorFlow to fast native code."""
    from tilewright.api.cli.terminal import note_warnings

    note_warnings()


@app.command()
def demo(target: Target = "cpu", threads: Threads = None) -> None:
    """Download a small pretrained model, compile it, and rank sentences with it."""
    from tilewright.api.cli.demo import demo

    demo(target, threads)


@app.command()
def run(
    model: ModelFile,
    input: Input = None,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Write the outputs here.")] = None,
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
    debug: Debug = False,
    seed: Seed = None,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.run import run

    run(
        Job.parse(model, shape, target, threads, records, precision, calibration, debug, seed=seed),
        input or [],
        inputs or [],
        output,
    )


@app.command()
def bench(
    model: ModelFile,
    input: Input = None,
    inputs: Inputs = None,
    against: Annotated[str, typer.Option(metavar="onnxruntime,openvino", help="Engines to time beside it.")] = "",
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    report: Report = None,
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
    cluster: Cluster = None,
    device: Device = None,
    tls: Tls = None,
    insecure: Insecure = False,
) -> None:
    """Measure a model's latency. Inputs that are not given are random."""
    from tilewright.api.cli.bench import bench
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.remote import device_of

    with device_of(cluster, device, tls, insecure, target, threads) as remote:
        job = Job.parse(model, shape, target, threads, records, precision, calibration, device=remote)
        bench(job, input or [], inputs or [], against, profile, as_json, report)


@app.command()
def check(
    model: ModelFile,
    input: Input = None,
    inputs: Inputs = None,
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
    debug: Debug = False,
) -> None:
    """Compare with ONNX Runtime, and name the first node that differs. Inputs that are not given are random.

    With --precision, compare with float32 instead, and name the layers that cause most of the error.
    """
    from tilewright.api.cli.check import check
    from tilewright.api.cli.job import Job

    if not check(
        Job.parse(model, shape, target, threads, records, precision, calibration, debug), input or [], inputs or []
    ):
        raise typer.Exit(1)


@app.command()
def tune(
    model: ModelFile,
    records: Annotated[Path, typer.Option(metavar="FILE", help="Add each trial here, and resume from those it has.")],
    seconds: Annotated[
        float | None,
        typer.Option(metavar="N", help="How long to search. By default a minute, unless --trials is given."),
    ] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="The most schedules to measure.")] = None,
    report: Report = None,
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    cluster: Cluster = None,
    device: Device = None,
    tls: Tls = None,
    insecure: Insecure = False,
) -> None:
    """Search for faster schedules of a model's kernels. Ctrl-C keeps all results so far."""
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.remote import device_of
    from tilewright.api.cli.tune import tune

    with device_of(cluster, device, tls, insecure, target, threads) as remote:
        job = Job.parse(model, shape, target, threads, records, precision, calibration, device=remote)
        tune(job, seconds, trials, report)


@app.command()
def worker(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="Of a `dask scheduler`.", show_default=False)],
    device: Device = None,
    builder: Annotated[bool, typer.Option("--builder", help="Build kernels for any device, and measure none.")] = False,
    target: Annotated[str, typer.Option(help="What to measure on: 'cpu', 'cuda' or 'opencl'.")] = "cpu",
    threads: Threads = None,
    cores: Annotated[
        str | None, typer.Option(metavar="2,3", help="Pin measurements to these. Or a range, 4-7.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Its own address, at which the scheduler reaches it.")
    ] = None,
    tls: Tls = None,
    insecure: Insecure = False,
) -> None:
    """Lend this machine to a cluster, for `tune` and `bench` to measure on."""
    from tilewright.api.cli.worker import worker
    from tilewright.tuning.cluster.access import Access

    worker(address, device, builder, target, threads, cores, listen, Access(tls, insecure))


@app.command()
def certificates(folder: Annotated[Path, typer.Argument(metavar="FOLDER", show_default=False)]) -> None:
    """Write the certificates for a cluster's mutual TLS, and print the commands that use them."""
    from tilewright.api.cli.worker import certificates

    certificates(folder)


@app.command()
def compile(
    model: ModelFile,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.twm", help="Write the saved model here.")],
    shape: Shape = None,
    target: Annotated[list[str] | None, typer.Option(help=f"{TARGETS} Repeat it to save several.")] = None,
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
    seed: Seed = None,
    state: State = None,
) -> None:
    """Save a compiled model, for `run`, `bench` and Python's `load`."""
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.ship import save

    targets = target or ["cpu"]
    job = Job.parse(model, shape, targets[0], threads, records, precision, calibration, seed=seed)
    save(job.with_state(state), targets, output)


@app.command()
def export(
    model: ModelFile,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Write the sources here.")],
    name: Annotated[str, typer.Option(help="Of the library, and the start of its functions' names.")] = "model",
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
    seed: Seed = None,
    state: State = None,
) -> None:
    """Write a folder for C and C++ programs, which needs neither Python nor LLVM."""
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.ship import export

    job = Job.parse(model, shape, target, threads, records, precision, calibration, seed=seed)
    export(job.with_state(state), output, name)


@app.command()
def show(
    model: ModelFile,
    stage: Annotated[SourceStage, typer.Option(help="How far to compile.")] = SourceStage.graph,
    after: Annotated[
        str | None, typer.Option(metavar="PASS", help="Print what this pass gives instead, each time that it runs.")
    ] = None,
    times: Annotated[bool, typer.Option("--times", help="Print how long each pass takes instead.")] = False,
    shape: Shape = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "f32",
    calibration: Calibration = None,
    records: Records = None,
) -> None:
    """Print a model at some stage of compilation."""
    from tilewright.api.cli.job import Job
    from tilewright.api.cli.terminal import say

    job = Job.parse(model, shape, target, threads, records, precision, calibration)
    say(job.pass_report(after, times) if after or times else job.text(stage.value))


def main() -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tilewright")
    except (Error, MemoryError, OSError) as error:
        from tilewright.api.cli.terminal import note

        note(f"error: {str(error) or 'there is not enough memory'}")
        if isinstance(error, OSError):  # which may be standard output's, and would recur when Python flushes it
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
