import numpy as np
import pytest
from operator_checks import check, check_refused

from tilewright.errors import InputError, ModelError, UnsupportedError


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


ITEMS = [ramp(2, 1), ramp(2, 0), ramp(2, 3) + 10]
EDITS = """(seq(float[2,m]) s, float[2,2] x, int64 p)
    => (float[2,k] at, seq(float[2,k]) more, seq(float[2,k]) fewer, int64 n)
    { at = SequenceAt(s, p) more = SequenceInsert(s, x, p) fewer = SequenceErase(s, p) n = SequenceLength(fewer) }"""


@pytest.mark.parametrize("position", [0, 1, -1])
def test_edits_at_a_position(position):
    check(EDITS, {"s": ITEMS, "x": ramp(2, 2), "p": np.array(position)})


def test_bad_positions_and_items():
    feeds = {"s": ITEMS, "x": ramp(2, 2), "p": np.array(3)}
    check_refused(EDITS, feeds, InputError, "SequenceAt.*out of range for a sequence of 3")
    check_refused(EDITS, feeds | {"s": []}, InputError, "out of range for a sequence of 0")
    check_refused(EDITS, feeds | {"s": [ramp(3, 1)]}, InputError, r"each item.*\[3, 1\]")
    check_refused(EDITS, feeds | {"s": ramp(2, 1)}, InputError, "must be a list")


def test_items_of_different_ranks():
    check(
        """(float a, float[2,3] b, int64 p) => (seq(float[]) y, float[2,3] last) <int64 one = {1}>
        { s = SequenceConstruct(a, b) last = SequenceAt(s, one)
          t = SequenceInsert(s, a, p) y = SequenceErase(t, p) }""",
        {"a": np.array(5, np.float32), "b": ramp(2, 3), "p": np.array(1)},
    )
    check_refused(
        "(float a, float[2] b, int64 p) => (float[] y) { s = SequenceConstruct(a, b) y = SequenceAt(s, p) }",
        {"a": np.array(5, np.float32), "b": ramp(2), "p": np.array(1)},
        UnsupportedError,
        "rank 0 or 1",
    )


def test_strings_and_an_empty_result():
    check(
        """(seq(string[n]) s, string[1] x) => (seq(string[n]) y, seq(int32[]) none)
        { y = SequenceInsert(s, x) none = SequenceEmpty <dtype = 6> () }""",
        {"s": [np.array(["a", "b"], object)], "x": np.array(["c"], object)},
        [[np.array(["a", "b"], object), np.array(["c"], object)], []],
    )


@pytest.mark.parametrize(("declared", "split"), [("int64", 2), ("int32[3]", [1, 0, 4]), ("int64[k]", [3, 2])])
def test_split_and_join(declared, split):
    check(
        f"""(float[2,5,3] x, {declared} split) => (seq(float[]) s, float[2,5,3] y)
        {{ s = SplitToSequence <axis = -2> (x, split) y = ConcatFromSequence <axis = 1> (s) }}""",
        {"x": ramp(2, 5, 3), "split": np.array(split, declared[:5])},
    )


def test_unstack_and_stack():
    check(
        """(float[2,4,3] x) => (seq(float[]) s, float[2,3,4] y)
        { s = SplitToSequence <axis = 1, keepdims = 0> (x) y = ConcatFromSequence <axis = -1, new_axis = 1> (s) }""",
        {"x": ramp(2, 4, 3)},
    )


def test_unbind_as_pytorch_exports_it():
    text = "(float[2,3] x) => (seq(float[]) s) <int64 one = {1}> { s = SplitToSequence <keepdims = 0> (x, one) }"
    check(text, {"x": ramp(2, 3)})


def test_bad_splits_and_joins():
    text = "(float[4] x, int64[k] split) => (seq(float[]) s) { s = SplitToSequence(x, split) }"
    for split in ([5, -1], [1, 1], [2**63 - 1, 2**63 - 1, 6]):
        check_refused(text, {"x": ramp(4), "split": np.array(split)}, InputError, "add up to 4")
    text = "(seq(float[2,m]) s) => (float[n,m] y) { y = ConcatFromSequence <axis = 0> (s) }"
    check_refused(text, {"s": ITEMS}, InputError, "differ from the first in size on axis 1")
    check_refused(text, {"s": []}, InputError, "the sequence is empty")


@pytest.mark.parametrize("items", [ITEMS, []])
def test_map_without_declared_types(items):
    check(
        """(seq(float[2,m]) s, float[2,1] x) => (seq(float[2,m]) y, seq(int64[2]) shapes)
        { y, shapes = SequenceMap(s, x) <body = b (item, other) => (sum, shape)
            { sum = Add(item, other) shape = Shape(item) }> }""",
        {"s": items, "x": ramp(2, 1)},
        [[item + ramp(2, 1) for item in items], [np.array(item.shape) for item in items]],
    )


OR_DEFAULT = """(optional(float[n]) o, float[n] x) => (float[n] y, optional(float[n]) same) {
    has = OptionalHasElement(o)
    same = Identity(o)
    y = If(has) <then_branch = t () => (float[n] a) { e = OptionalGetElement(o) a = Add(e, x) },
                 else_branch = f () => (float[n] b) { b = Neg(x) }> }"""


def test_optional_inputs():
    check(OR_DEFAULT, {"o": ramp(2), "x": ramp(2)}, [2 * ramp(2), ramp(2)])
    check(OR_DEFAULT, {"o": None, "x": ramp(2)}, [-ramp(2), None])


def test_the_element_of_an_empty_optional():
    check_refused(
        "(optional(float[2]) o) => (float[2] y) { y = OptionalGetElement(o) }", {"o": None}, InputError, "empty"
    )


def test_kinds_of_value_are_not_mixed_up():
    feeds = {"x": ramp(2)}
    check_refused("(float[2] x) => (int64 n) { n = SequenceLength(x) }", feeds, ModelError, "a sequence was expected")
    check_refused(
        "(float[2] x) => (float[2] y) { s = SequenceConstruct(x) y = Neg(s) }", feeds, ModelError, "must be a tensor"
    )
