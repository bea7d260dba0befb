"""Runs an ONNX model on the reference interpreter, behind the same interface as a compiled model."""

import numpy as np
import onnx

from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import default_names, import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.dtypes import STRING
from tilewright.ir.interpret import Interpreter
from tilewright.ir.program import NeedsFeeds
from tilewright.ir.random import takes_state, with_state_fed
from tilewright.ir.strings import StringTable
from tilewright.runtime import containers
from tilewright.runtime.randomness import RandomSource


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> main {text}')


class Interpreted:
    def __init__(self, model):
        self.model, self.random = model, RandomSource(seed=0)

    def run(self, feeds):
        shapes, pinned, sizes = {}, {}, {}
        while True:
            request = Request(shapes, None, set(default_names(self.model)) & set(feeds), pinned, sizes)
            try:
                program = import_model(self.model, TensorReader(None), request)
                break
            except NeedsFeeds as needs:
                shapes |= {name: containers.dynamic_shape(name, feeds[name]) for name in needs.ranks}
                pinned |= {name: np.asarray(feeds[name]) for name in needs.values}
                sizes |= {(name, axis): np.shape(feeds[name])[axis] for name, axis in needs.sizes}
        strings = StringTable(program.strings)

        def as_array(port, value):
            return strings.encode(np.asarray(value, object)) if port.dtype is STRING else np.asarray(value)

        inputs = [x for port in program.inputs for x in containers.pack(port, feeds[port.name], as_array)]
        graph = with_state_fed(program.graph)
        if takes_state(graph):
            inputs.append(self.random.next_state())
        outputs = iter(Interpreter(strings).run(graph, inputs))
        return [containers.unpack(port, outputs, strings) for port in program.outputs]
