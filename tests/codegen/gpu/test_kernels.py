"""The default rules give right answers: on emulated cards, on a real one if there is one, and some on OpenCL."""

import dataclasses
import re

import numpy as np
import pitfalls
import pytest
from gpu import fuzz
from gpu.samples import SAMPLES, Sample
from onnx_cases import assert_same

import tilewright as tw
from tilewright.codegen.kernels import lower_schedule
from tilewright.driver.build import Build
from tilewright.ir.kernel import Kernel
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs

SEEDS = {"layer": 16, "kernel": 6, "bound_kernel": 10, "bound_layer": 3, "disturbed_layer": 3}


def kernels_of(sample, target):
    return [kernel.source for kernel in sample.build(target).device_code.kernels]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample(card, name):
    SAMPLES[name].check(card)


@pytest.mark.parametrize("name", ["tiles with groups", "attention", "a layer norm"])
def test_a_sample_on_each_api(target, name):
    SAMPLES[name].check(target)


@pytest.mark.parametrize("name", ["tensor cores", "a convolution", "softmax"])
def test_a_sample_in_debug_mode(card, name):
    SAMPLES[name].check(card, debug=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_has_the_code_that_it_is_meant_to_exercise(name):
    sample = SAMPLES[name]
    kernels = kernels_of(sample, "cuda:sm_90")
    assert sample.launches in (len(kernels), None)
    assert [text for text in sample.holds if text not in "".join(kernels)] == []


def test_only_cards_with_tensor_cores_are_given_their_instruction():
    new, old = ("".join(kernels_of(SAMPLES["tensor cores"], f"cuda:sm_{n}")) for n in (80, 61))
    assert "multiply_float16(" in new
    assert not re.search("multiply_|background_copy|await_", old)


@pytest.mark.parametrize(
    ("name", "capability"),
    [("tensor cores", 90), ("tensor cores in bf16", 80), ("dynamic shared memory", 86), ("a maximum down columns", 61)],
)
def test_the_source_passes_nvrtc(name, capability):
    if reason := nvrtc.why_not_compilable(capability):
        pytest.skip(reason)
    (binary,) = nvrtc.binaries(SAMPLES[name].build(f"cuda:sm_{capability}").device_code)
    assert binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", list(pitfalls.CASES)[::2])
def test_a_pitfall(card, name):
    model, given, want = pitfalls.CASES[name]
    feeds = {info.name: pitfalls.typed(x, info) for info, x in zip(model.graph.input, given, strict=False)}
    outputs = [pitfalls.typed(x, info) for info, x in zip(model.graph.output, want, strict=True)]
    tolerance = 0 if outputs[0].dtype == np.float64 else 1e-5
    assert_same(tw.compile(model, target=card).run(feeds), outputs, tolerance, tolerance)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, seed) for kind, count in SEEDS.items() for seed in range(count)],
)
def test_a_random_case(any_card, kind, seed):
    fuzz.trial(kind, seed, any_card)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph(any_card, seed):
    pytest.importorskip("onnxruntime")
    fuzz.trial("graph", seed, any_card)


def test_a_result_whose_reduction_is_held_in_shared_memory_is_of_fixed_size(card):
    text = """(float[3,20] x, float[20,n] z) => (float[] y) <int64[1] a = {1}, int64[1] b = {2}> {
        m = ReduceMax(x, a)  d = Sub(x, m)  e = Exp(d)  u = Unsqueeze(e, b)  s = Add(u, z)  y = ReduceMin(s, a) }"""
    Sample(text, sizes=({"n": 3}, {"n": 700})).check(card)


@pytest.mark.parametrize(
    "text",
    [
        "(float[0,16,24] a, float[0,24,16] b) => (float[] y) { y = MatMul(a, b) }",
        "(float[3,0,5000] x) => (float[] y) <int64[2] a = {1,2}> { y = ReduceSum(x, a) }",
    ],
)
def test_an_empty_axis_beside_long_ones(card, text):
    Sample(text).check(card)


@pytest.mark.parametrize(("threads", "kibibytes"), [(16, 16), (64, 32), (192, 48)])
def test_every_knob_keeps_within_a_small_device(threads, kibibytes):
    target = parse_target("cuda:sm_80", 1)
    gpu = dataclasses.replace(target.gpu, max_threads=threads, shared_bytes=kibibytes << 10)
    target = dataclasses.replace(target, gpu=gpu)
    for name in ("dynamic shared memory", "attention", "a layer norm", "a long sum"):
        for node in Build(SAMPLES[name].program(target), target).graph.nodes:
            if isinstance(node.definition, Kernel):
                schedule = default_schedule(node.definition, target, Knobs(otherwise=max))
                for function in lower_schedule(schedule, target).functions:
                    assert function.threads <= threads
                    assert function.shared_bytes <= gpu.shared_bytes
