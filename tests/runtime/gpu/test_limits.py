"""Which cards take which code, and how much work and memory a run keeps on one."""

import numpy as np
import pytest
from reference import parse
from small_network import with_weights

import tilewright as tw
from tilewright.runtime import idle
from tilewright.runtime.gpu import find, nvrtc, pacing
from tilewright.runtime.gpu.cubins import runs_cubin
from tilewright.runtime.gpu.named import gpu_named


def test_a_cubin_runs_on_later_desktop_cards_of_its_generation():
    for card, compiled_for in [(86, 80), (89, 86), (87, 87), (103, 100), (110, 110), (121, 120)]:
        assert runs_cubin(card, compiled_for)
    for card, compiled_for in [(80, 86), (90, 89), (87, 80), (87, 86), (89, 87), (72, 70), (75, 72), (62, 61)]:
        assert not runs_cubin(card, compiled_for)


def test_every_architecture_that_nvrtc_knows_is_a_target():
    for capability in {103, 110, 121, *nvrtc.known_capabilities()}:
        assert gpu_named(f"cuda:sm_{capability}").capability == capability
    with pytest.raises(tw.InputError, match="'cuda:sm_121'"):
        gpu_named("cuda:sm_99")


@pytest.fixture
def chain(target):
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(12))
    source = parse(f"(float[n,8] x0) => (float[n,8] x12) {{ {layers} }}")
    with_weights(source, w=2 * np.eye(8, dtype=np.float32))
    return tw.compile(source, target=target)


def test_a_long_run_waits_between_kernels_where_ctrl_c_can_stop_it(chain, target, monkeypatch):
    with find.device(target).queue() as queue:
        kind = type(queue)
    waits, wait = [], kind.wait
    monkeypatch.setattr(kind, "wait", lambda queue: waits.append(1) or wait(queue))

    def waits_in_a_run():
        waits.clear()
        assert (chain(np.ones((4, 8), np.float32)) == 2**12).all()
        return len(waits)

    assert max(waits_in_a_run() for _ in range(3)) <= 2
    chain._variants.usual._idle.entries.clear()  # with what it recorded
    monkeypatch.setattr(pacing, "FIRST_BATCH_WORK", 1)
    monkeypatch.setattr(pacing, "BATCH_SECONDS", 0)
    assert min(waits_in_a_run() for _ in range(3)) >= 12  # from the host program, and then replayed


def test_device_memory_that_grew_for_one_call_is_freed(chain, target, monkeypatch):
    sizes, allocate = [], find.device(target).allocate
    chain(np.ones((50_000, 8), np.float32))
    monkeypatch.setattr(find.device(target), "allocate", lambda size: sizes.append(size) or allocate(size))
    for _ in range(2 * idle.FIRST_SPARE_CALLS):
        assert (chain(np.ones((4, 8), np.float32)) == 2**12).all()
    assert sizes and max(sizes) < 1000  # a new session took the large one's place
