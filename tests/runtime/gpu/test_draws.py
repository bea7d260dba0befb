"""Random operators on a GPU draw what they do on the CPU, also when a run is replayed."""

import numpy as np
from gpu.emulator import emulating
from reference import parse

import tilewright as tw
from tilewright.runtime.gpu.named import gpu_named

PLAIN = "(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"
IN_A_LOOP = """(float[n] x) => (float[?,n] y) <int64 trips = {3}> { y = Loop(trips, "")
    <body = b (int64 i, bool c) => (bool d, float[n] r) { d = Identity(c)  r = RandomUniformLike(x) }> }"""


def assert_draws_as_the_cpu(text, target):
    on_gpu, on_cpu = tw.compile(parse(text), target=target, seed=7), tw.compile(parse(text), seed=7)
    x = np.ones(100, np.float32)
    draws = np.array([on_gpu(x) for _ in range(4)])
    assert (draws == [on_cpu(x) for _ in range(4)]).all()
    assert len(np.unique(draws[..., 0])) == draws[..., 0].size


def test_each_run_and_trip_draws_anew(target):
    assert_draws_as_the_cpu(IN_A_LOOP, target)


def test_each_replay_of_cuda_code_draws_anew():
    with emulating(gpu_named("cuda:sm_90")):
        assert_draws_as_the_cpu(PLAIN, "cuda")
