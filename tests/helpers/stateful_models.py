"""Models whose inputs `past*` are replaced by their outputs `present*`. A large `pick` makes each fail last."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from reference import Interpreted, parse

import tilewright as tw

STATE = {"past*": "present*"}
CALLS = 10


class Case(NamedTuple):
    model: onnx.ModelProto
    start: dict  # the shape of each state before the first call
    draw: Callable  # from a generator and the states, to the other feeds

    def feeds(self, rng, states, pick=0):
        return {**self.draw(rng, states), "pick": np.int64(pick)}


def _model(inputs, presents, nodes):
    results = "".join(f", float[] {name}" for name in presents.split())
    ending = "picked = Gather(z, pick)  y = Add(z, picked)"
    model = parse(f"({inputs}, int64 pick) => (float[] y{results}) {{ {nodes}  {ending} }}", 24)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def _rows(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def concat_cache():
    nodes = "present = Concat<axis=2>(past, x)  z = ReduceSum(present)"
    model = _model("float[b,2,n,5] x, float[b,2,m,d] past", "present", nodes)
    return Case(model, {"past": (3, 2, 0, 5)}, lambda rng, _: {"x": _rows(rng, 3, 2, rng.choice([1, 2, 40]), 5)})


def attention_cache():
    """The second example is shorter, so its new rows land among the cache's old ones."""
    cache = "float[b,1,m,d] past_k, float[b,1,m,d] past_v"
    nodes = """z, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>
        (x, "", "", past_k, past_v, last, total)"""
    model = _model(f"float[b,n,32] x, int32[b] last, int32 total, {cache}", "present_k present_v", nodes)

    def draw(rng, states):
        before = states["past_k"].shape[2] if states else 0
        total = before + (1 if before else 6)
        return {
            "x": _rows(rng, 2, total - before, 32),
            "last": np.int32([total - 1, total - 4]),
            "total": np.int32(total),
        }

    return Case(model, dict.fromkeys(["past_k", "past_v"], (2, 1, 0, 8)), draw)


def scatter_cache():
    nodes = 'present = TensorScatter<mode="circular">(past, x, at)  z = ReduceSumSquare(present)'
    model = _model("float[2,3,n,4] x, int64[2] at, float[2,3,9,4] past", "present", nodes)
    return Case(
        model, {"past": (2, 3, 9, 4)}, lambda rng, _: {"x": _rows(rng, 2, 3, 2, 4), "at": rng.integers(0, 9, 2)}
    )


def two_scatters_with_repeats():
    nodes = """first = ScatterElements<reduction="add">(past, at, x)  present = ScatterElements(first, at, x)
        z = ReduceSum(present)"""
    model = _model("float[n] x, int64[n] at, float[6] past", "present", nodes)
    return Case(model, {"past": (6,)}, lambda rng, _: {"x": _rows(rng, 5), "at": rng.integers(-6, 6, 5)})


def old_value_read_after_the_scatter():
    nodes = "present = ScatterElements(past, at, x)  z = Sub(present, past)"
    model = _model("float[n] x, int64[n] at, float[6] past", "present", nodes)
    return Case(model, {"past": (6,)}, lambda rng, _: {"x": _rows(rng, 2), "at": rng.integers(0, 6, 2)})


def states_that_feed_each_other():
    nodes = """present_a = Concat<axis=0>(past_b, x)  present_b = Identity(past_a)  present_c = Identity(past_c)
        z = Concat<axis=0>(past_a, present_a, past_c)"""
    model = _model(
        "float[2] x, float[i] past_a, float[j] past_b, float[3] past_c", "present_a present_b present_c", nodes
    )
    return Case(model, {"past_a": (0,), "past_b": (0,), "past_c": (3,)}, lambda rng, _: {"x": _rows(rng, 2)})


def sliding_window():
    nodes = """both = Concat<axis=1>(past, x)  from = Constant<value_ints=[-5]>()  to = Constant<value_ints=[1000]>()
        axis = Constant<value_ints=[1]>()  present = Slice(both, from, to, axis)  z = Neg(both)"""
    model = _model("float[2,n] x, float[2,m] past", "present", nodes)
    return Case(model, {"past": (2, 0)}, lambda rng, _: {"x": _rows(rng, 2, rng.integers(1, 4))})


def cache_behind_a_branch():
    nodes = """present = If(grows) <then_branch = t () => (float[] a) { a = Concat<axis=0>(past, x) },
        else_branch = e () => (float[] b) { b = Identity(x) }>  z = Neg(present)"""
    model = _model("float[2] x, bool grows, float[m] past", "present", nodes)
    return Case(model, {"past": (0,)}, lambda rng, _: {"x": _rows(rng, 2), "grows": rng.random() < 0.7})


# The first four are updated in place on a CPU.
CASES = [
    *(concat_cache, attention_cache, scatter_cache, two_scatters_with_repeats),
    *(old_value_read_after_the_scatter, states_that_feed_each_other, sliding_window, cache_behind_a_branch),
]


def assert_follows_its_outputs(make_case, target):
    """Runs the model with state, and on the interpreter with its outputs fed back. Some calls fail first."""
    case, rng = make_case(), np.random.default_rng(0)
    model, reference = tw.compile(case.model, state=STATE, target=target), Interpreted(case.model)
    state, states = model.new_state(), {name: np.zeros(shape, np.float32) for name, shape in case.start.items()}
    for call in range(CALLS):
        if call % 3 == 0:
            before = dict(state)
            with pytest.raises(tw.InputError, match="Gather"):
                model.run(case.feeds(rng, states, pick=10**6), state=state)
            np.testing.assert_equal(dict(state), before)
        if call == CALLS // 2:
            state = state.copy()
        feeds = case.feeds(rng, states)
        wanted, *presents = reference.run({**feeds, **states})
        states = dict(zip(states, presents, strict=True))
        np.testing.assert_allclose(model.run(feeds, state=state)[0], wanted, rtol=1e-4, atol=1e-3)
        for name, array in states.items():
            np.testing.assert_allclose(state[name], array, atol=1e-5, strict=True)
