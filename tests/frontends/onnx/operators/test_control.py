import numpy as np
import pytest
from operator_checks import check, check_refused
from reference import parse

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.onnx import importer
from tilewright.frontends.onnx.reader import TensorReader

YES, NO = np.array(True), np.array(False)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def branches(then, otherwise, kind="float[]"):
    return f"<then_branch = t () => ({kind} a) {{ {then} }}, else_branch = e () => ({kind} b) {{ {otherwise} }}>"


@pytest.mark.parametrize("flag", [YES, NO])
def test_branches_of_different_sizes(flag):
    sides = branches("a = Concat <axis = 0> (x, x)", "b = Identity(x)")
    check(f"(bool c, float[2] x) => (float[n] y) {{ z = If(c) {sides} y = Neg(z) }}", {"c": flag, "x": ramp(2)})


@pytest.mark.parametrize("flag", [YES, NO])
def test_branches_with_sequences_of_different_lengths(flag):
    sides = branches("a = SequenceConstruct(x, x)", "b = SequenceEmpty()", "seq(float[])")
    check(f"(bool c, float[2] x) => (seq(float[]) y) {{ y = If(c) {sides} }}", {"c": flag, "x": ramp(2)})


@pytest.mark.parametrize("rows", [1, 3])
def test_squeeze_only_if_the_size_is_one(rows):
    check(
        f"""(float[{rows},2] x) => (float[] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        shape = Shape(x) rows = Gather(shape, zero) c = Equal(rows, one)
        y = If(c) {branches("a = Squeeze(x, zero)", "b = Identity(x)")} }}""",
        {"x": ramp(rows, 2)},
        [ramp(rows, 2).squeeze()],
    )


def test_a_flag_may_decide_a_rank_but_data_may_not():
    sides = branches("a = ReduceSum <keepdims = 0> (x)", "b = Identity(x)")
    check(f"(bool c, float[2] x) => (float[] y) {{ y = If(c) {sides} }}", {"c": YES, "x": ramp(2)})
    text = f"(float[2] x) => (float[] y) {{ m = ReduceMax(x) c = Cast <to = 9> (m) y = If(c) {sides} }}"
    check_refused(text, {"x": ramp(2)}, UnsupportedError, "different ranks")


def test_an_invalid_branch_fails_only_when_taken():
    sides = branches("a = Add(x, z)", "b = Neg(x)")
    text = f"(bool c, float[2] x, float[3] z) => (float[2] y) {{ y = If(c) {sides} }}"
    feeds = {"x": ramp(2), "z": ramp(3)}
    check(text, feeds | {"c": NO}, [-ramp(2)])
    check_refused(text, feeds | {"c": YES}, InputError, "Add node 'a'.*2 and 3")
    check_refused(text.replace("Neg(x)", "Mul(x, z)"), feeds | {"c": NO}, ModelError, "2 and 3")


@pytest.mark.parametrize("count", [-1, 0, 3])
def test_a_loop_that_grows_what_it_carries(count):
    steps = max(count, 0)
    check(
        """(int64 n, float[2] x) => (float[m] y, int64[k] counts) {
        y, counts = Loop(n, "", x) <body = b (int64 i, bool c, float[] a) => (bool c, float[] longer, int64 i)
            { longer = Concat <axis = 0> (a, x) }> }""",
        {"n": np.array(count), "x": ramp(2)},
        [np.tile(ramp(2), steps + 1), np.arange(steps)],
    )


def test_a_while_loop_with_its_own_weights():
    check(
        """(float[1] x, bool[1] go) => (float[1] y, float[k,1] all) {
        y, all = Loop("", go, x) <body = b (int64[1] i, bool[1] c, float[1] a)
            => (bool[1] d, float[1] twice, float[1] old)
            <float[1] limit = {20}> { twice = Add(a, a) d = Less(twice, limit) old = Identity(a) }> }""",
        {"x": np.float32([1.5]), "go": np.array([True])},
    )


@pytest.mark.parametrize("count", [0, 4])
def test_a_loop_fills_an_empty_sequence_and_reads_it(count):
    sides = branches("last = SequenceAt(s, back) a = Concat <axis = 1> (last, x)", "b = Identity(x)")
    check(
        f"""(int64 n, float[2,1] x) => (seq(float[]) y) <int64 back = {{-1}}, bool go = {{1}}> {{
        empty = SequenceEmpty()
        y = Loop(n, go, empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {{
            d = Identity(c) later = Cast <to = 9> (i) item = If(later) {sides} t = SequenceInsert(s, item) }}> }}""",
        {"n": np.array(count), "x": ramp(2, 1)},
    )


@pytest.mark.parametrize("count", [0, 2])
def test_a_loop_carries_an_optional(count):
    check(
        """(int64 n, float[2,1] x) => (optional(float[2,1]) y) {
        none = Optional <type = float[]> ()
        y = Loop(n, "", none) <body = b (int64 i, bool c, o) => (bool c, some) { some = Optional(x) }> }""",
        {"n": np.array(count), "x": ramp(2, 1)},
        [ramp(2, 1) if count else None],
    )


def test_faults_of_loops():
    text = """(int64 n, float[2] x) => (float[] y, float[] all) {
        y, all = Loop(n, "", x) <body = b (i, c, a) => (c, b, a) { b = STEP }> }"""
    feeds = {"n": np.array(2), "x": ramp(2)}
    check_refused(text.replace("STEP", "Concat <axis = 0> (a, a)"), feeds, InputError, "must keep its shape")
    check_refused(text.replace("STEP", "Flatten(a)"), feeds, UnsupportedError, "must keep the rank")
    check_refused(text.replace("STEP", "Shape(a)"), feeds, ModelError, "float32.*int64")


def test_nested_loops_are_built_a_few_times_each(monkeypatch):
    depth = 12
    body = f"t{depth} = Concat <axis = 0> (a{depth}, x) u{depth} = SequenceInsert(s{depth}, x)"
    for n in reversed(range(depth)):
        m = n + 1
        body = f"""e{n} = SequenceEmpty()
        t{n}, u{n} = Loop(n, "", x, e{n}) <body = b (i{m}, c{m}, a{m}, s{m}) => (c{m}, t{m}, u{m}) {{ {body} }}>"""
    builds, subgraph = [], importer._OnnxImporter.subgraph
    monkeypatch.setattr(importer._OnnxImporter, "subgraph", lambda *args: builds.append(1) or subgraph(*args))
    model = parse(f"(int64 n, float[2] x) => (float[] t0, seq(float[]) u0) {{ {body} }}")
    importer.import_model(model, TensorReader(None), importer.Request())
    assert len(builds) <= 2 * depth**2


SUMS = "body = b (float[] s, float[] a, float[] b) => (float[] t, float[] u) { p = Mul(a, b) t = Add(s, p) u = Neg(t) }"


def test_scan_axes_and_directions():
    check(
        f"""(float[2] s0, float[2,3] x, float[3,2] z) => (float[2] y, float[2,3] all) {{
        y, all = Scan(s0, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1], {SUMS}> }}""",
        {"s0": ramp(2), "x": ramp(2, 3), "z": ramp(3, 2)},
    )


def test_scan_of_no_steps_and_of_unequal_lengths():
    text = f"""(float[2] s0, float[n,2] x, float[m,2] z) => (float[2] y, float[n,2] all)
        {{ y, all = Scan(s0, x, z) <num_scan_inputs = 2, {SUMS}> }}"""
    check(text, {"s0": ramp(2), "x": ramp(0, 2), "z": ramp(0, 2)}, [ramp(2), ramp(0, 2)], dynamic_sizes=False)
    check_refused(text, {"s0": ramp(2), "x": ramp(3, 2), "z": ramp(2, 2)}, InputError, "3 and 2")


def test_batched_scan_of_opset_8():
    text = f"""(int64[2] lengths, float[2,2] s0, float[2,3,2] x) => (float[2,2] y, float[2,3,2] all)
        {{ y, all = Scan(lengths, s0, x, x) <num_scan_inputs = 2, directions = [0, 1], {SUMS}> }}"""
    feeds = {"lengths": np.array([2, 3]), "s0": ramp(2, 2), "x": ramp(2, 3, 2)}
    check(text, feeds, opset=8)
    check_refused(text, feeds | {"lengths": np.array([2, 4])}, InputError, "holds 4, but there are 3", opset=8)
