"""The pass itself, which walks the graph and remembers how each tensor is stored."""

from __future__ import annotations

import functools

from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Graph, Node, Tensor, copy, is_effect
from tilewright.passes.layout import arrange, copies
from tilewright.passes.layout.merge_policy import MergePolicy, merge_policy
from tilewright.passes.layout.result_order import wanted_as_declared
from tilewright.passes.layout.stored import as_declared, restoring_steps
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target


def choose_layouts(graph: Graph, target: Target, knobs: Knobs, *, as_matrices: bool = False) -> Graph:
    """Returns the graph with every compute rewritten over the shapes in which tensors are stored.

    `as_matrices` joins a contraction's rows, and the axes of its sum, even where that takes divisions. A convolution is
    then a matmul. This suits a GPU, which works the divisions out once, on the way into shared memory.
    """
    policy = MergePolicy(as_matrices=True) if as_matrices else merge_policy(graph, target)
    wanted = set() if as_matrices else wanted_as_declared(graph)
    summed = copies.summed_axes(graph)
    # Equal layers get equal answers, so each is worked out once.
    plan = functools.cache(arrange.plan)
    plan_as_declared = functools.cache(functools.partial(arrange.plan_as_declared, target=target, knobs=knobs))
    steps_to_restore = functools.cache(restoring_steps)
    copy_for_dot_product = functools.cache(copies.copy_for_dot_product)
    copy_for_channels = functools.cache(copies.copy_for_channels)
    # For each tensor of the old graph: the new tensor that stores it, its layout there, and one in its declared order.
    stored = {tensor: tensor for tensor in graph.inputs}
    layout_of = {tensor: as_declared(tensor) for tensor in graph.inputs}
    declared = {tensor: tensor for tensor in graph.inputs}

    def in_declared_order(tensor: Tensor) -> Tensor:
        if tensor not in declared:
            result = stored[tensor]
            for step in steps_to_restore(tensor.type, layout_of[tensor]):
                result = Node(step, [result], result.node.origins).output
            declared[tensor] = result
        return declared[tensor]

    def place_compute(node: Node, definition: Compute) -> None:
        inputs = [stored[tensor] for tensor in node.inputs]
        layouts = [layout_of[tensor] for tensor in node.inputs]
        if not as_matrices and (shared_copy := copy_for_channels(definition, tuple(layouts), summed.get(node.output))):
            position, tensor = shared_copy.position, node.inputs[shared_copy.position]
            # Later readers take the copy too.
            stored[tensor] = inputs[position] = Node(shared_copy.compute, [inputs[position]], node.origins).output
            layout_of[tensor] = layouts[position] = shared_copy.layout
        operand_copy = None if as_matrices else copy_for_dot_product(definition, tuple(layouts))
        if operand_copy is not None:
            position = operand_copy.position
            inputs[position] = Node(operand_copy.compute, [inputs[position]], node.origins).output
            layouts[position] = operand_copy.layout
        planned = plan_as_declared(definition, tuple(layouts), policy) if node.output in wanted else None
        compute, layout = planned or plan(definition, tuple(layouts), policy)
        stored[node.output] = inputs[0] if compute is None else Node(compute, inputs, node.origins).output
        layout_of[node.output] = layout

    effects = []
    for node in graph.nodes:
        if isinstance(node.definition, Compute):
            place_compute(node, node.definition)
            continue
        new_node = copy(node, [in_declared_order(tensor) for tensor in node.inputs])
        if is_effect(new_node):
            effects.append(new_node)
        for old, new in zip(node.outputs, new_node.outputs, strict=True):
            stored[old] = declared[old] = new
            layout_of[old] = as_declared(new)
    return Graph(graph.inputs, tuple(map(in_declared_order, graph.outputs)), tuple(effects))
