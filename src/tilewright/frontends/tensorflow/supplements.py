"""Operators that Keras's activations use and tf2onnx lacks, as ONNX functions."""

from __future__ import annotations

from typing import Any

import onnx

_DOMAIN = "tensorflow"
_CONSTANTS = {"half": 0.5, "one": 1.0, "two": 2.0, "root_two": 2**0.5, "slope": 0.7978845608028654, "bend": 0.044715}
_GELU_END = "p = Add(t, one)  h = Mul(x, half)  y = Mul(h, p)"
# Each gives y from x. Expm1 and Log1p are written so as to keep their precision near zero.
_BODIES = {
    "Erfc": "e = Erf(x)  y = Sub(one, e)",
    "Expm1": "h = Mul(x, half)  t = Tanh(h)  e = Exp(x)  p = Add(e, one)  y = Mul(t, p)",
    "Log1p": "d = Add(x, two)  q = Div(x, d)  a = Atanh(q)  near = Mul(a, two)  p = Add(x, one)  far = Log(p)"
    "  m = Abs(x)  is_near = Less(m, half)  y = Where(is_near, near, far)",
    "TFL_GELU": f"q = Div(x, root_two)  t = Erf(q)  {_GELU_END}",
    "TFL_GELU_approximate": "s = Mul(x, x)  c = Mul(s, x)  b = Mul(c, bend)  u = Add(x, b)  v = Mul(u, slope)"
    f"  t = Tanh(v)  {_GELU_END}",
}


def supplement(node: Any) -> None:
    """Makes a node of tf2onnx's graph call one of the functions, if there is one for it."""
    if node.type in _BODIES:
        node.type += "_approximate" if node.get_attr_value("approximate") else ""
        node.domain, node.skip_conversion = _DOMAIN, True
        node.attr.clear()


def add_functions(model: onnx.ModelProto, opset: int) -> None:
    model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    for name, body in _BODIES.items():
        constants = "  ".join(
            f"{constant}_ = Constant<value = double {{{value}}}>()  {constant} = CastLike({constant}_, x)"
            for constant, value in _CONSTANTS.items()
            if constant in body
        )
        header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset}]>'
        model.functions.append(onnx.parser.parse_function(f"{header} {name} (x) => (y) {{ {constants}  {body} }}"))
