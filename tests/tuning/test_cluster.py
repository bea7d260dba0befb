"""Tuning through a real scheduler and worker processes, all started here on loopback."""

import asyncio
import collections
import contextlib
import dataclasses
import io
import json
import os
import shlex
import socket
import ssl
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import faulty_trials
import numpy as np
import onnx
import pytest
from reference import parse
from small_models import noise
from typer.testing import CliRunner

import tilewright as tw
from tilewright.api.cli import bench, race
from tilewright.api.cli.main import app
from tilewright.driver.records import Records
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.tuning import confirm
from tilewright.tuning.devices import open_device
from tilewright.tuning.measure import Limits, Outcome, time_trial

distributed = pytest.importorskip("distributed", reason="needs the extra cluster")
import psutil  # noqa: E402

from tilewright.api.cli.worker import certificates  # noqa: E402
from tilewright.tuning.cluster import connection, remote  # noqa: E402
from tilewright.tuning.cluster.access import Access  # noqa: E402
from tilewright.tuning.cluster.device_worker import DeviceWorker  # noqa: E402
from tilewright.tuning.cluster.worker_info import WorkerInfo, chosen  # noqa: E402

pytestmark = pytest.mark.long

PRODUCT = parse("(float[20,32] a) => (float[20,48] y) { y = MatMul(a, w) }")
PRODUCT.graph.initializer.append(onnx.numpy_helper.from_array(W := noise(32, 48), "w"))
HERE = parse_target("cpu", 1)
FOREIGN = parse_target("neoverse-n1" if HERE.isa.architecture == "x86_64" else "haswell", 3)
QUICK = {"min_repeat_ms": 0.1, "repeat": 1, "strategy": "random", "builders": 1, "timeout": 60}


@contextlib.contextmanager
def running(*words):
    with subprocess.Popen([sys.executable, "-m", *map(str, words)], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition):
    end = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return found


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler started as `tilewright certificates` says, and one worker."""
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    with contextlib.redirect_stdout(io.StringIO()) as said:
        certificates(folder)
    address, access = f"tls://127.0.0.1:{port}", Access(folder)
    worker = ["tilewright", "worker", address, "--tls", folder, "--device", "board", "--threads", 1]
    security = access.security(access.scheduler(address), "client")
    with (
        running(*shlex.split(said.getvalue().splitlines()[0]), "--host", "127.0.0.1", "--port", port),
        running(*worker) as process,
        distributed.Client(address, security=security, timeout=120, set_as_default=False) as client,
    ):
        client.wait_for_workers(1, timeout=120)
        yield SimpleNamespace(address=address, tls=folder, client=client, command=worker, worker=process)


@pytest.fixture(autouse=True)
def short_comparisons(monkeypatch):
    monkeypatch.setattr(confirm, "MIN_SECONDS", 0.01)


class Pretender(DeviceWorker):
    """A device that runs nothing, so that it can have any target."""

    def start(self):
        pass

    def perform(self, job, threads):
        return Outcome(1.0, 2.0) if job.func is time_trial else tw.InputError("no whole models")


@contextlib.contextmanager
def serving(device_worker, address, tls=None):
    """A worker in this process. Yields a function that makes it leave."""
    joined, loop = threading.Event(), asyncio.new_event_loop()
    task = loop.create_task(device_worker.serve(address, Access(tls), None, lambda _: joined.set()))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])

    def leave():
        loop.call_soon_threadsafe(task.cancel)
        thread.join()

    thread.start()
    try:
        until(joined.is_set)
        yield leave
    finally:
        leave()


def trials_in(path, target=HERE):
    return [record for record in Records(path, target).all if record.kind == "trial"]


def test_a_worker_is_killed_while_it_holds_trials_and_none_is_lost_or_doubled(cluster, tmp_path, monkeypatch):
    def submit(self, workload, baseline, candidates):
        sent.update(candidates)
        return real_submit(self, workload, baseline, candidates)

    def kill_once_it_holds_a_trial():
        try:
            held.extend(until(lambda: cluster.client.processing()[victim]))
        finally:
            process.kill()
            psutil.Process(cluster.worker.pid).resume()

    def freeze(_):
        """Both workers, so that the trials to come pile up on each."""
        if not killer.ident:
            for one in (process, cluster.worker):
                psutil.Process(one.pid).suspend()
            killer.start()

    sent, held, real_submit = collections.Counter(), [], remote.RemoteTrialRunner.submit
    monkeypatch.setattr(remote.RemoteTrialRunner, "submit", submit)
    killer, others = threading.Thread(target=kill_once_it_holds_a_trial), set(cluster.client.nthreads())
    with running(*cluster.command) as process:
        (victim,) = until(lambda: set(cluster.client.nthreads()) - others)
        options = {"cluster": cluster.address, "tls": cluster.tls, "device": "board", "callbacks": [freeze]}
        result = tw.tune(PRODUCT, records=(path := tmp_path / "r.jsonl"), trials=24, **options, **QUICK)
        killer.join()
    assert held
    assert (result.trials, result.invalid, result.threads) == (24, 0, 1)
    assert collections.Counter(trial.steps for trial in trials_in(path)) == sent
    assert 0 < result.after <= result.before
    np.testing.assert_allclose(result.compile()(a := noise(20, 32)), a @ W, atol=1e-4)
    assert tw.compile(PRODUCT, target=result.target, threads=1, records=path).tuned == (1, 1)


def test_a_client_without_a_certificate_is_turned_away(cluster, tmp_path, monkeypatch):
    async def greet(context):
        await (await distributed.comm.connect(cluster.address, timeout=2, ssl_context=context)).close()

    context = ssl.create_default_context(cafile=cluster.tls / "ca.pem")
    context.check_hostname = False
    with pytest.raises(OSError):
        asyncio.run(greet(context))
    context.load_cert_chain(cluster.tls / "client.pem", cluster.tls / "client.key")
    asyncio.run(greet(context))

    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.5)
    with pytest.raises(tw.InputError, match="needs a certificate"):
        tw.tune(PRODUCT, cluster=cluster.address)
    with pytest.raises(tw.ResourceError, match="without TLS"):
        tw.tune(PRODUCT, cluster=cluster.address.replace("tls", "tcp"))
    certificates(tmp_path)
    (tmp_path / "ca.pem").write_bytes((cluster.tls / "ca.pem").read_bytes())  # which is no secret
    with pytest.raises(tw.ResourceError, match="certificates from the same folder"):
        tw.tune(PRODUCT, cluster=cluster.address, tls=tmp_path)


def test_a_worker_listens_on_one_port_of_loopback(cluster):
    sockets = psutil.Process(cluster.worker.pid).net_connections()
    assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_a_crash_or_a_hang_costs_one_trial_and_not_the_worker(cluster, monkeypatch):
    monkeypatch.setattr(remote, "build", faulty_trials.build)
    (task,) = tw.tasks(PRODUCT, threads=1)
    with (
        open_device("cpu", None, cluster=cluster.client, key="board") as device,
        device.trial_runner(Limits(builders=1, timeout=2, repeat=1)) as trials,
    ):
        candidates = [[("run", "crash")], [("run", "hang")], [("y", "split", "nowhere", 2)], []]
        crash, hang, illegal, sound = (trial.result() for trial in trials.submit(task._workload, [], candidates))
    assert crash.error.startswith("running failed: it crashed")
    assert hang.error == "running failed: it took more than 2 s"
    assert illegal.error.startswith("building failed")
    assert sound.seconds > 0
    assert cluster.worker.poll() is None


def test_a_builder_builds_until_it_leaves(cluster):
    class Counting(DeviceWorker):
        def perform(self, job, threads):
            built.append(job)
            return super().perform(job, threads) if len(built) == 1 else has_left.wait(120)

    built, sent, has_left, (task,) = [], [], threading.Event(), tw.tasks(PRODUCT, threads=1)
    with (
        serving(Counting(WorkerInfo.of_builder(1)), cluster.address, cluster.tls) as leave,
        open_device("cpu", None, cluster=cluster.client, key="board") as device,
        device.trial_runner(Limits(builders=1, timeout=60, repeat=1)) as trials,
    ):
        while len(built) < 2:
            sent.extend(trials.submit(task._workload, [], [[]] * 3))
            until(lambda: len(built) > 1 or all(trial.done() for trial in sent))
        leave()
        assert [trial.result().error for trial in sent] == [None] * len(sent)
    has_left.set()


def test_the_result_is_for_the_workers_target_and_a_misfit_is_left_out(cluster, tmp_path):
    def join_a_misfit(_):
        if not late:
            late.append(stack.enter_context(serving(Pretender(misfit), cluster.address, cluster.tls)))
            time.sleep(2 * connection.POLL_SECONDS)

    info = WorkerInfo.of_device("far", FOREIGN, Threads(3))
    misfit, late = WorkerInfo.of_device("far", dataclasses.replace(FOREIGN, l2_bytes=1), Threads(3)), []
    options = {"cluster": cluster.client, "device": "far", "records": tmp_path / "r.jsonl", "trials": 12, **QUICK}
    with serving(Pretender(info), cluster.address, cluster.tls), contextlib.ExitStack() as stack:
        for wrong, message in [
            ({"threads": 4}, "have 3"),
            ({"target": "cortex-a53"}, "decide"),
            ({"cores": [0]}, "own"),
        ]:
            with pytest.raises(tw.InputError, match=message):
                tw.tune(PRODUCT, **options, **wrong)
        with pytest.raises(tw.ResourceError, match=r"'rtx'.*'board', 'far'"):
            tw.tune(PRODUCT, **options | {"device": "rtx"})
        with pytest.warns(UserWarning, match="left out.*l2_bytes 1"):
            result = tw.tune(PRODUCT, callbacks=[join_a_misfit], **options)
        with pytest.raises(tw.ResourceError, match="a key of its own"):
            tw.tune(PRODUCT, **options)
    assert parse_target(result.target, result.threads) == FOREIGN
    assert len(trials_in(tmp_path / "r.jsonl", FOREIGN)) == 12
    model = result.compile()
    assert model.tuned == (1, 1)
    with pytest.raises(tw.ResourceError, match="cannot run here"):
        model(noise(20, 32))


def test_the_command_line_tunes_and_times_there(cluster, tmp_path, monkeypatch):
    def said(*words):
        result = CliRunner().invoke(app, [*words, "--cluster", cluster.address, "--tls", str(cluster.tls)])
        assert result.exit_code == 0, result.exception
        return result.stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "ROUNDS", 1)
    monkeypatch.setattr(race, "TURN_SECONDS", 0.01)
    onnx.save(PRODUCT, "m.onnx")
    tw.compile(PRODUCT).save("m.twm")
    assert said("tune", "m.onnx", "--records", "r.jsonl", "--trials", "2", "--device", "board").split()[-2:] == [
        "2",
        "0",
    ]
    figures = json.loads(said("bench", "m.onnx", "--records", "r.jsonl", "--json", "--profile", "--device", "board"))
    assert (parse_target(figures["target"]).processor, figures["threads"]) == (HERE.processor, 1)
    assert figures["engines"]["tilewright"]["median"] > 0
    assert [kernel["operators"] for kernel in figures["profile"]] == [["MatMul"]]
    assert said("bench", "m.twm", "--device", "board").startswith("m.twm, 1 thread, on a worker")


def test_if_the_scheduler_or_the_last_worker_goes_the_finished_trials_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ABSENT_SECONDS", 0.1)
    address, path, info = (
        f"tcp://127.0.0.1:{free_port()}",
        tmp_path / "r.jsonl",
        WorkerInfo.of_device("k", HERE, Threads(1)),
    )
    options, seen = {"cluster": address, "records": path, "trials": 1000, **QUICK}, []
    with running("dask", "scheduler", "--host", address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0") as hub:
        with serving(Pretender(info), address) as leave, pytest.raises(tw.ResourceError, match="'k' has left"):
            tw.tune(PRODUCT, callbacks=[seen.append, lambda _: leave()], **options)
        with serving(Pretender(info), address), pytest.raises(tw.ResourceError, match=f"lost .* {address}.*r.jsonl"):
            tw.tune(PRODUCT, callbacks=[seen.append, lambda _: hub.kill()], **options)
    assert len(trials_in(path)) == len(seen) > 1


def test_a_version_mismatch_names_both():
    old = dataclasses.replace(
        WorkerInfo.of_device("k", HERE, Threads(1)), version="0.0.1", pickled_target=b"unreadable"
    )
    with pytest.raises(tw.ResourceError, match=rf"at far has tilewright 0\.0\.1, and this is {tw.__version__}"):
        chosen({"far": old}, "k", "hub")


@pytest.mark.parametrize(
    "words",
    [
        "tune m.onnx --records r.jsonl --cluster 192.0.2.1:8786",
        "bench m.onnx --cluster tcp://hub.invalid:8786",
        "bench m.onnx --cluster tcp://127.0.0.1.invalid",
        "worker tcp://192.0.2.1:8786 --builder",
        "worker tcp://127.0.0.1:8786 --device k --listen 0.0.0.0",
    ],
)
def test_off_loopback_is_refused_without_tls_before_any_connection(words, monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("it went on to the network")

    for owner, name in [(socket.socket, "connect"), (socket, "getaddrinfo"), (socket, "gethostbyname")]:
        monkeypatch.setattr(owner, name, forbidden)
    monkeypatch.setattr(distributed.Client, "__init__", forbidden)
    monkeypatch.setattr(distributed.Worker, "__init__", forbidden)
    error = CliRunner().invoke(app, words.split()).exception
    assert isinstance(error, tw.InputError)
    assert "needs mutual TLS" in str(error)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("worker localhost", "--device KEY or --builder"),
        ("worker localhost --builder --target cuda", "no --target"),
        ("worker localhost --device k --cores 3-1", "--cores must look like"),
        (f"worker localhost --device k --target {FOREIGN.processor}", "cannot time a kernel here"),
        ("worker localhost --device k --tls absent", "ca.pem"),
        ("tune m.onnx --records r.jsonl --device k", "for a cluster"),
    ],
)
def test_a_wrong_option_is_named(words, message, monkeypatch):
    monkeypatch.setattr(distributed.Worker, "__init__", lambda *_, **__: pytest.fail("it went on to join"))
    assert message in str(CliRunner().invoke(app, words.split()).exception)


def test_tls_or_opting_out_allows_any_address():
    assert str(Access(insecure=True).scheduler("hub.invalid")) == "tcp://hub.invalid:8786"
    assert str(Access("folder").scheduler("hub.invalid:1")) == "tls://hub.invalid:1"
    assert str(Access().scheduler("[::1]:1")) == "tcp://[::1]:1"
    for wrong in ("tcp://localhost:1", "ws://localhost:1", "tls://:1", "localhost:port"):
        with pytest.raises(tw.InputError, match="tls://"):
            Access("folder").scheduler(wrong)


def test_keys_are_private_and_never_replaced(tmp_path):
    certificates(tmp_path)
    keys = sorted(tmp_path.glob("*.key"))
    assert [key.stem for key in keys] == ["client", "scheduler", "worker"]
    assert os.name == "nt" or {key.stat().st_mode & 0o777 for key in keys} == {0o600}
    with pytest.raises(tw.InputError, match="exists"):
        certificates(tmp_path)


def test_without_dask_only_a_cluster_is_refused():
    script = (
        "import sys; sys.modules.update(dask=None, distributed=None)\n"
        "import tilewright as tw, tilewright.api.cli.bench, tilewright.api.cli.tune\n"
        "tw.tune('m.onnx', cluster='localhost')"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ResourceError: a cluster needs the extra 'cluster'" in error
