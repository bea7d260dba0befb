import numpy as np
import onnx
from operator_checks import check, check_refused

from tilewright.errors import ModelError, UnsupportedError

X = np.float32([-1, 2])


def model(body, *functions, inputs="float[2] x"):
    """A model whose functions are in the domain "f"."""
    opsets = 'opset_import: ["" : 18, "f" : 1]'
    text = f"<ir_version: 10, {opsets}> main ({inputs}) => (float[2] y) {{ {body} }}"
    for function in functions:
        overload, _, definition = function.rpartition("|")
        text += f'\n<domain: "f", overload: "{overload}", {opsets}> {definition}'
    return onnx.parser.parse_model(text)


def test_overloads():
    functions = ("a|F (p) => (q) { q = Neg(p) }", "b|F (p) => (q) { q = Relu(p) }")
    check(model("t = f.F:a(x) y = f.F:b(t)", *functions), {"x": X}, [np.float32([1, 0])])


def test_attributes_by_default_by_reference_and_left_out():
    functions = (
        "Leak <slope> (p) => (q) { q = LeakyRelu <alpha: float = @slope> (p) }",
        "Outer <s: float = 0.5> (p) => (q) { q = f.Leak <slope: float = @s> (p) }",
    )
    body = "a = f.Outer(x) b = f.Outer <s = 4.0> (a) y = f.Leak(b)"
    check(model(body, *functions), {"x": X}, [np.float32([-0.02, 2])])


def test_references_inside_subgraphs():
    function = """F <k> (c, p) => (q) { q = If(c) <
        then_branch = t () => (a) { k = Constant <value_float: float = @k> () a = Mul(p, k) },
        else_branch = e () => (b) { b = Identity(p) }> }"""
    feeds = {"c": np.array(True), "x": X}
    check(model("y = f.F <k = 3.0> (c, x)", function, inputs="bool c, float[2] x"), feeds, [3 * X])


def test_inputs_and_outputs_left_out():
    function = "F (p, low, high) => (unused, q) { unused = Neg(p) q = Clip(p, low, high) }"
    body = 'one = Constant <value_float = 1.0> () "", t = f.F(x, "", one) u, y = f.F(t)'
    check(model(body, function), {"x": X}, [np.float32([-1, 1])])


def test_errors_name_the_call_and_the_node():
    function = "F (p) => (q) { q = Transpose <perm = [1, 0]> (p) }"
    check_refused(model("y = f.F(x)", function), {"x": X}, ModelError, "Transpose node 'y/q'")


def test_calls_must_fit_the_function():
    function = "F (p) => (q) { q = Neg(p) }"
    check_refused(model("y = f.F(x, x)", function), {"x": X}, ModelError, "1 inputs")
    check_refused(model("t, y = f.F(x)", function), {"x": X}, ModelError, "1 outputs")
    check_refused(model("y = f.G(x)", function), {"x": X}, UnsupportedError, "f::G")


def test_functions_see_only_their_inputs():
    check_refused(model("y = f.F(x)", "F (p) => (q) { q = Add(p, x) }"), {"x": X}, ModelError, "'x', which nothing")


def test_recursion():
    functions = ("F (p) => (q) { q = f.G(p) }", "G (p) => (q) { q = f.F(p) }")
    check_refused(model("y = f.F(x)", *functions), {"x": X}, ModelError, "'F' calls itself")


def nested(depth, body):
    functions = [f"F{n} (p) => (q) {{ {body.replace('NEXT', f'f.F{n + 1}')} }}" for n in range(depth)]
    return model("y = f.F0(x)", *functions, f"F{depth} (p) => (q) {{ q = Neg(p) }}")


def test_limits_on_nesting_and_expansion():
    check(nested(20, "q = NEXT(p)"), {"x": X}, [-X])
    check_refused(nested(2000, "q = NEXT(p)"), {"x": X}, UnsupportedError, "nested more than")
    check_refused(nested(28, "t = NEXT(p) q = NEXT(t)"), {"x": X}, UnsupportedError, "expand to more than")


def sparse(name, indices):
    tensors = onnx.numpy_helper.from_array(np.float32([5]), name), onnx.numpy_helper.from_array(np.array(indices))
    return onnx.helper.make_sparse_tensor(*tensors, [2])


def test_sparse_and_subgraph_initializers():
    stored = model(
        """y = If(c) <then_branch = t () => (a) <float[2] x = {10, 20}> { a = Sum(x, inner, outer) },
        else_branch = e () => (x) {}>""",
        inputs="bool c, float[2] x",
    )
    stored.graph.sparse_initializer.append(sparse("outer", [1]))
    stored.graph.node[0].attribute[0].g.sparse_initializer.append(sparse("inner", [[0]]))
    check(stored, {"c": np.array(True), "x": X}, [np.float32([15, 25])])
    check(stored, {"c": np.array(False), "x": X}, [X])


def test_sparse_indices_must_be_in_range():
    for index in (2, -1):
        stored = model("y = Add(x, w)")
        stored.graph.sparse_initializer.append(sparse("w", [index]))
        check_refused(stored, {"x": X}, ModelError, "sparse tensor 'w' is damaged")


def test_nodes_out_of_order_and_in_a_cycle():
    check(model("y = Neg(t) t = Relu(x)"), {"x": X}, [np.float32([-0.0, -2])])
    check_refused(model("y = Neg(t) t = Add(x, y)"), {"x": X}, ModelError, "cycle")
