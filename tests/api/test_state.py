"""State between calls gives what feeding each output back would, whether or not calls fail on the way."""

import copy
import pickle
import platform
import sys
import threading

import numpy as np
import onnx
import pytest
from paths import TESTS
from reference import parse
from stateful_models import CASES, STATE, assert_follows_its_outputs, attention_cache, concat_cache

import tilewright as tw

ONES = np.ones(4, np.float32)
TOTAL = "(float[4] past, float[4] x) => (float[4] y, float[4] present) { present = Add(past, x)  y = Neg(present) }"


@pytest.fixture(scope="module")
def total():
    return tw.compile(parse(TOTAL), state={"past": "present"})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_state_follows_its_outputs(case):
    assert_follows_its_outputs(case, "cpu")


@pytest.mark.parametrize("case", CASES[:4], ids=lambda case: case.__name__)
def test_a_cache_is_updated_where_it_lies(case):
    """Its new value is left in its own block, the first after the two fixed ones."""
    text = tw.compile(case().model, state=STATE).source("loops")
    assert "write(place=state 0+24, value=2)" in text


def test_the_state_leaves_the_interface(total):
    assert [value.name for value in (*total.inputs, *total.outputs)] == ["x", "y"]
    with pytest.raises(tw.InputError, match=r"'past'.*new_state"):
        total.run({"x": ONES})
    with pytest.raises(tw.InputError, match="no input named 'past'"):
        total.run({"x": ONES, "past": ONES}, state=total.new_state())


def test_copies_go_their_own_way(total):
    first = total.new_state({"past": ONES})
    second, third, seen = first.copy(), copy.deepcopy(first), first["past"]
    assert total(ONES, state=first).tolist() == [-2] * 4
    second["past"] = 10 * ONES
    assert total(ONES, state=second).tolist() == [-11] * 4
    assert third["past"].tolist() == seen.tolist() == [1] * 4
    first.reset()
    assert dict(first)["past"].tolist() == [0] * 4
    assert total(ONES, state=total.new_state(second)).tolist() == [-12] * 4


def test_timing_leaves_a_state_alone(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.measure._repeated", lambda sample, _: [sample(), sample()])
    monkeypatch.setattr("tilewright.runtime.measure.noise_in", lambda _: None)
    case = concat_cache()
    model, feeds = tw.compile(case.model, state=STATE), case.feeds(np.random.default_rng(0), {})
    state = model.new_state()
    model.run(feeds, state=state)
    before = state["past"]
    assert model.benchmark(feeds, state=state).median > 0 and model.profile(feeds, state=state) and model.profile(feeds)
    np.testing.assert_array_equal(state["past"], before)


def test_a_wrong_array_for_the_results_undoes_the_call():
    text = (
        "(float[n] past, float[k] x) => (float[] y, float[] present) { present = Concat<axis=0>(past, x)  y = Neg(x) }"
    )
    model = tw.compile(parse(text), state=STATE)
    state = model.new_state()
    with pytest.raises(tw.InputError, match="out="):
        model.run({"x": ONES}, out=[np.empty(3, np.float32)], state=state)
    assert state["past"].size == 0
    model.run({"x": ONES}, out=[np.empty(4, np.float32)], state=state)
    assert state["past"].size == 4


def test_the_first_call_settles_the_batch_and_beams_can_be_reordered():
    text = """(float[batch, 3] x, float[rows, 3] past) => (float[] y, float[] present)
        { present = Add(past, x)  y = Neg(present) }"""
    model = tw.compile(parse(text), state=STATE)
    state, x = model.new_state(), np.arange(6, dtype=np.float32).reshape(2, 3)
    model(x, state=state)
    state["past"] = state["past"][::-1]
    np.testing.assert_array_equal(model(x, state=state), -(x + x[::-1]))
    with pytest.raises(tw.InputError):
        model(np.ones((3, 3), np.float32), state=state)


def test_a_cache_starts_empty_though_the_file_names_its_length_as_a_fed_one():
    count = 9  # so many axes of one name share a symbol
    ports = ", ".join(f"float[n] past{i}" for i in range(count))
    results = ", ".join(f"float[] present{i}" for i in range(count))
    nodes = " ".join(f"present{i} = Concat<axis=0>(past{i}, x)" for i in range(count))
    model = tw.compile(parse(f"(float[n] x, {ports}) => ({results}) {{ {nodes} }}"), state=STATE)
    state = model.new_state()
    assert model.run({"x": ONES}, state=state) == model.run({"x": ONES[:1]}, state=state) == []
    assert state["past8"].tolist() == [1] * 5


def test_saved_and_pickled_models_keep_their_state(tmp_path):
    case, rng = attention_cache(), np.random.default_rng(0)
    model = tw.compile(case.model, state=STATE)
    model.save(tmp_path / "model.twm")
    state = model.new_state()
    model.run(case.feeds(rng, {}), state=state)
    feeds = case.feeds(rng, dict(state))
    (wanted,) = model.run(feeds, state=state.copy())
    for other in (tw.load(tmp_path / "model.twm"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other.run(feeds, state=state.copy())[0], wanted)


# samples/state-v2.twm is GROWING as a release saved it, with STATE, for x86-64 and AArch64 Linux. Never write it again.
GROWING = """(float[2, n] past, float[2, m] x) => (float[2] y, float[2, k] present) <int64[1] axes = {1}> {
    present = Concat<axis=1>(past, x)
    y = ReduceSum<keepdims=0>(present, axes)
}"""


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no code for it")
def test_a_file_of_version_2_still_keeps_its_state():
    for model in (tw.load(TESTS / "samples" / "state-v2.twm"), tw.compile(parse(GROWING), state=STATE)):
        state, x = model.new_state(), np.float32([[1, 2], [3, 4]])
        assert [model(x, state=state).tolist() for _ in range(3)] == [[3, 7], [6, 14], [9, 21]]
        np.testing.assert_array_equal(state["past"], np.tile(x, 3))


def test_chosen_outputs_and_a_lower_precision_keep_the_state():
    source = parse("""(float[n, 32] x, float[m, 32] past) => (float[] y, float[] present)
        { p = MatMul(x, w)  present = Concat<axis=0>(past, p)  y = Neg(present) }""")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32) / 3, "w"))
    feeds = {"x": np.ones((2, 32), np.float32)}
    model = tw.compile(source, outputs=["p"], state=STATE, precision="bf16", typical={"m": 100})
    state = model.new_state()
    assert [model.run(feeds, state=state)[0].shape for _ in range(2)] == [(2, 32)] * 2
    assert state["past"].shape == (4, 32)
    assert 0 < model.accuracy(feeds).outputs["p"] < 0.01


def test_a_model_without_state_has_an_empty_one(total):
    plain = tw.compile(parse(TOTAL))
    state = plain.new_state()
    assert len(state) == 0 and plain.run({"x": ONES, "past": ONES}, state=state.copy())[0][0] == -2
    with pytest.raises(tw.InputError, match="another model's"):
        total.run({"x": ONES}, state=state)
    with pytest.raises(tw.InputError, match="another model's"):
        plain.run({"x": ONES, "past": ONES}, state=total.new_state())


def test_one_state_serves_one_call_at_a_time(total):
    state, entered, finish = total.new_state(), threading.Event(), threading.Event()

    class Slow:
        def __dlpack__(self, **options):
            entered.set()
            finish.wait()
            return ONES.__dlpack__(**options)

        __dlpack_device__ = ONES.__dlpack_device__

    thread = threading.Thread(target=total, args=[Slow()], kwargs={"state": state})
    thread.start()
    entered.wait()
    try:
        with pytest.raises(tw.InputError, match="in use"):
            total(ONES, state=state)
    finally:
        finish.set()
        thread.join()
    assert state["past"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["past"], "must be a dict"),
        ({"past*": "present"}, r"one \* each"),
        ({"cache*": "present*"}, "matches no input.*'past', 'x'"),
        ({"past": "next"}, "no output 'next'"),
        ({"past": "present", "pas*": "presen*", "p*ast": "y*"}, "both 'present' and 'y'"),
    ],
)
def test_wrong_names_are_explained(state, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(parse(TOTAL), state=state)


def test_wrong_values_are_explained(total):
    with pytest.raises(tw.InputError, match=r"'present' is float32\[\], so cannot replace 'past'"):
        tw.compile(parse("(float[4] past) => (float present) { present = ReduceSum<keepdims=0>(past) }"), state=STATE)
    for values, message in (
        ({"past": ONES[:3]}, "shape"),
        ({"past": np.ones(4)}, "float32"),
        ({"x": ONES}, "named 'x'"),
    ):
        with pytest.raises(tw.InputError, match=message):
            total.new_state(values)
    with pytest.raises(tw.InputError, match="new_state"):
        total.run({"x": ONES}, state={"past": ONES})
