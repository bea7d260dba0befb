import numpy as np
import pytest
from flatbuffers import flexbuffers

import tilewright as tw


def handle(net, name):
    return net.op("VAR_HANDLE", out="resource", shared_name=name)


def read(net, name):
    return net.op("READ_VARIABLE", handle(net, name), out=np.float32)


def assign(net, name, value):
    net.op("ASSIGN_VARIABLE", handle(net, name), value, out=[])


def initialize(net, **values):
    start = net.subgraph()
    for name, value in values.items():
        assign(start, name, value)
    net.op("CALL_ONCE", out=[], init_subgraph_index=start.position)


def counting_loop(net, count, carried, step):
    """`carried` has a value and an example for each operand. `step` gets the body and its values."""
    test, body = net.subgraph(), net.subgraph()
    examples = [0, 0, *(example for _, example in carried)]
    i, limit, *_ = (test.input(example) for example in examples)
    test.case("LESS", i, limit, out=bool)
    i, limit, *values = (body.input(example) for example in examples)
    body.output(body.op("ADD", i, 1), limit, *step(body, *values))
    operands = [net.stored(0), count, *(value for value, _ in carried)]
    positions = {"cond_subgraph_index": test.position, "body_subgraph_index": body.position}
    return net.op("WHILE", *operands, out=[value.type for value in operands], **positions)[2:]


def test_branches(net, check):
    x, then, otherwise = net.input((2, 3)), net.subgraph(), net.subgraph()
    then.case("TANH", then.input((2, 3)))
    otherwise.case("CONCATENATION", otherwise.input((2, 3)), (1, 3))
    for flag in (net.input(True), net.input([False]), True):
        net.case("IF", flag, x, out=x.type, then_subgraph_index=then.position, else_subgraph_index=otherwise.position)
    described = {"name": "own.tanh", "composite_attributes": list(flexbuffers.Dumps({}))}
    net.case("STABLEHLO_COMPOSITE", x, decomposition_subgraph_index=then.position, **described)
    check(net, kernels="default")


def test_loops(net, check):
    def step(body, state, weights, rows):
        state = body.op("TANH", body.op("FULLY_CONNECTED", state, weights, None))
        return state, weights, body.op("CONCATENATION", rows, state)

    x, weights = net.input((1, 4)), net.stored((4, 4))
    for count in (3, 0):
        state, _, rows = counting_loop(net, net.input(count), [(x, (1, 4)), (weights, (4, 4)), (x, (1, 4))], step)
        net.output(state, rows)
    check(net)


def streaming(net):
    initialize(net, window=np.float32([1, 2, 3, 4]), total=np.float32([0, 0]), gain=np.float32([2, 3]))
    x = net.input((2,), name="x")
    window = net.op("CONCATENATION", net.op("SLICE", read(net, "window"), [2], [2]), x)
    assign(net, "window", window)
    assign(net, "total", net.op("ADD", read(net, "total"), x))
    net.output(window, net.op("MUL", read(net, "total"), read(net, "gain")))
    return net


def test_variables(net, check):
    check(streaming(net), calls=3)


def test_variables_in_branches_and_loops(net, check):
    def add_to(subgraph, name, value):
        assign(subgraph, name, subgraph.op("ADD", read(subgraph, name), value))
        return [value]

    initialize(net, a=np.float32([1, 2]), b=np.float32([0, 0]))
    x, then, otherwise = net.input((2,)), net.subgraph(), net.subgraph()
    then.case("NEG", *add_to(then, "a", then.input((2,))))
    otherwise.case("ABS", otherwise.input((2,)))
    flag = net.op("GREATER", *net.op("UNPACK", x, out=[x.type] * 2, num=2), out=bool)
    net.case("IF", flag, x, out=x.type, then_subgraph_index=then.position, else_subgraph_index=otherwise.position)
    counting_loop(net, net.input(3), [(x, (2,))], lambda body, value: add_to(body, "b", value))
    net.output(read(net, "a"), read(net, "b"))
    check(net, calls=5)


def test_written_variables_are_the_state(net, tmp_path):
    model, x = tw.compile(streaming(net).save(tmp_path)), np.float32([5, 6])
    assert [port.name for port in model.inputs] == ["x"] and len(model.outputs) == 2
    with pytest.raises(tw.InputError, match="state"):
        model.run({"x": x})
    state = model.new_state()
    model.run({"x": x}, state=state)
    assert {name: state[name].tolist() for name in state} == {"window": [3, 4, 5, 6], "total": [5, 6]}
    state.reset()
    assert model.run({"x": x}, state=state)[0].tolist() == [3, 4, 5, 6]


def test_lookup_tables(net, check):
    def table(subgraph, number, key, value):
        return subgraph.op("HASHTABLE", out="resource", table_id=number, key_dtype=key, value_dtype=value)

    string, int64, start = 5, 4, net.subgraph()
    words, numbers = start.stored(["rain", "sun", "fog"], object), start.stored(np.int64([7, 3, 9]))
    start.op("HASHTABLE_IMPORT", table(start, 1, string, int64), words, numbers, out=[])
    start.op("HASHTABLE_IMPORT", table(start, 2, int64, string), numbers, words, out=[])
    net.op("CALL_ONCE", out=[], init_subgraph_index=start.position)
    wanted = net.input(["fog", "hail", "rain"], object)
    found = net.case("HASHTABLE_FIND", table(net, 1, string, int64), wanted, np.int64([-1]), out=np.int64)
    net.case("HASHTABLE_FIND", table(net, 2, int64, string), found, net.stored(["?"], object), out=object)
    net.case("HASHTABLE_SIZE", table(net, 2, int64, string), out=np.int64)
    check(net, kernels="default")


def test_random_operators_draw_from_their_distributions(net, tmp_path):
    net.case("RANDOM_UNIFORM", [4000], out=np.float32, seed=1)
    net.case("RANDOM_STANDARD_NORMAL", [4000], out=np.float32, seed=1, seed2=2)
    net.case("MULTINOMIAL", net.input(np.log(np.float32([[1, 3]])), name="x"), 4000, out=np.int64, seed2=5)
    uniform, normal, classes = tw.compile(net.save(tmp_path))(*net.feeds.values())
    assert 0 <= uniform.min() < uniform.max() < 1
    np.testing.assert_allclose(
        [uniform.mean(), normal.mean(), normal.std(), classes.mean()], [0.5, 0, 1, 0.75], atol=0.05
    )
