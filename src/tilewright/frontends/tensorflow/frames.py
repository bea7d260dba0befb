"""Rewrites the loops of TensorFlow 1 as While nodes.

Such a loop is a *frame*, with a cycle of five nodes for each value that it carries:

    initial -> Enter -> Merge -> Switch -> (body) -> NextIteration -> back to the Merge
                          |       ^  \\-> Exit -> final
                          \\-> (condition) -> LoopCond

So the outputs of the Merges are the parameters of both the condition and the body. A value that the loop only reads
comes through an Enter with no Merge.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode

_ENTERS = ("Enter", "RefEnter")
MERGES = ("Merge", "RefMerge")
SWITCHES = ("Switch", "RefSwitch")


@dataclass
class _Frame:
    enters: dict[Edge, TfNode] = field(default_factory=dict)  # by the parameter that each gives a value
    updates: dict[Edge, Edge] = field(default_factory=dict)  # the next value of each parameter that changes
    switches: dict[str, TfNode] = field(default_factory=dict)
    exits: list[TfNode] = field(default_factory=list)


def with_while_nodes(function: Function) -> Function:
    frames = {name: frame for name, frame in _frames_of(function).items() if frame.switches}
    if not frames:
        return function
    # The bodies share this table, so that an inner loop is rewritten for the outer one too, in whichever order.
    nodes = dict(function.nodes)
    for name, frame in frames.items():
        _rewrite(f"<{name}>", frame, function, nodes)
    return replace(function, nodes=nodes)


def _frames_of(function: Function) -> dict[str, _Frame]:
    def nodes_of(*operators: str) -> list[TfNode]:
        return [node for node in function.nodes.values() if node.operator in operators and node.inputs]

    frames: dict[str, _Frame] = defaultdict(_Frame)
    owners: dict[str, _Frame] = {}  # of the nodes on the cycles
    for enter in nodes_of(*_ENTERS):
        owners[enter.name] = frames[enter.attributes.get("frame_name", "")]
        owners[enter.name].enters[Edge(enter.name)] = enter
    for merge in nodes_of(*MERGES):
        enter_edge = next((e for e in merge.inputs if e.node in owners and e in owners[e.node].enters), None)
        steps = [node for node in map(function.producer, merge.inputs) if node and "NextIteration" in node.operator]
        if enter_edge is not None and len(steps) == len(merge.inputs) - 1:
            frame = owners[merge.name] = owners[enter_edge.node]
            frame.enters[Edge(merge.name)] = function.nodes[enter_edge.node]
            if steps:
                frame.updates[Edge(merge.name)] = steps[0].inputs[0]
    for switch in nodes_of(*SWITCHES):
        test = function.producer(switch.inputs[-1])
        if switch.inputs[0].node in owners and test is not None and test.operator == "LoopCond":
            owners[switch.name] = owners[switch.inputs[0].node]
            owners[switch.name].switches[switch.name] = switch
    for node in nodes_of("Exit", "RefExit"):
        if (owner := owners.get(node.inputs[0].node)) is not None and node.inputs[0].node in owner.switches:
            owner.exits.append(node)
    return frames


def _rewrite(name: str, frame: _Frame, original: Function, nodes: dict[str, TfNode]) -> None:
    parameters, enters = tuple(frame.enters), frame.enters.values()
    test = original.nodes[next(iter(frame.switches.values())).inputs[-1].node]
    attributes = {
        "cond": Function(parameters, nodes, test.inputs),
        "body": Function(parameters, nodes, tuple(frame.updates.get(edge, edge) for edge in parameters)),
    }
    initial = tuple(enter.inputs[0] for enter in enters)
    controls = tuple(control for enter in enters for control in enter.controls)
    nodes[name] = TfNode(name, "While", initial, attributes, controls, is_stateful=True)
    for switch in frame.switches.values():
        nodes[switch.name] = passing_data(switch)
    for node in frame.exits:
        position = parameters.index(frame.switches[node.inputs[0].node].inputs[0])
        nodes[node.name] = TfNode(node.name, "Identity", (Edge(name, position),))
    for edge in parameters:
        del nodes[edge.node]


def passing_data(switch: TfNode) -> TfNode:
    """Returns a node that gives a Switch's data on both of its outputs."""
    return TfNode(switch.name, "IdentityN", (switch.inputs[0], switch.inputs[0]), controls=switch.controls)
