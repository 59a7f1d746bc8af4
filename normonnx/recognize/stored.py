"""Finding the norms that use stored statistics alone: inference BatchNorm and mean-only."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from normonnx.choices import Kind
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node
from normonnx.norm import Norm, statistics_axes
from normonnx.recognize.affine import Affine, extensions, read_step, read_stored
from normonnx.recognize.match import Match


def stored_norms(graph: Graph, excluded: Container[Node] = ()) -> list[Match]:
    """BatchNormalization nodes, and the arithmetic that spells one. `excluded` holds the nodes of
    the norms that `find_norms` returned, of which such arithmetic may be a part."""
    matches, taken = [], set[Node]()
    for node in graph.nodes():
        match = None
        if node in excluded or node in taken:
            continue
        if node.op == "BatchNormalization":
            match = read_stored(graph, node)
        elif node.op == "Sub" and (step := read_step(graph, node)):
            chains = extensions(graph, step, excluded)
            spelled = [as_norm(graph, chain) for chain, _ in zip(chains, range(4), strict=False)]
            match = next(filter(None, reversed(spelled)), None)
        if match:
            matches.append(match)
            taken.update(match.nodes)
    return matches


def as_norm(graph: Graph, chain: Affine) -> Match | None:
    """The norm that the chain spells: a mean is subtracted per channel, and more follows."""
    first, *rest = chain.nodes
    if not rest:
        return read_stored(graph, first, None if chain.axis is None else 1 - chain.axis)
    rank = chain.x.rank
    if not rank or chain.axis != 1 - rank or first.op != "Sub" or first.inputs[0] is not chain.x:
        return None
    centring = read_step(graph, first)
    if chain.has_norm_op or not centring or centring.axis is None:
        return None
    mean, axes = -centring.shift, statistics_axes(Kind.BATCH, rank)
    parameters = {"bias": chain.shift + chain.scale * mean, "mean": mean}
    if all(node.op in ("Add", "Sub") for node in rest) and (chain.scale == 1).all():
        return Match(Norm(Kind.MEAN_ONLY, axes, parameters, 0.0), chain.x, chain.nodes)
    var, epsilon = _variance(graph, rest[0]) or (np.ones(()), 0.0)
    var = np.broadcast_to(var, mean.shape)
    parameters |= {"scale": chain.scale * np.sqrt(var + epsilon), "var": var}
    norm = Norm(Kind.BATCH, axes, parameters, epsilon)
    return Match(norm, chain.x, chain.nodes, has_true_statistics=epsilon > 0)


def _variance(graph: Graph, node: Node) -> tuple[np.ndarray, float] | None:
    """The operands of a division by sqrt(var + ε)."""
    root = node.inputs[1].producer if node.op == "Div" else None
    add = root.inputs[0].producer if root and root.op == "Sqrt" else None
    for var, epsilon in (add.inputs, add.inputs[::-1]) if add and add.op == "Add" else ():
        number, array = graph.constants.scalar(epsilon), graph.constants.get(var)
        if number is not None and array is not None:
            return array.astype(np.float64).reshape(-1), number
    return None
