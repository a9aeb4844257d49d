"""Putting a graph's nodes in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

from anyshape.errors import ModelError


def node_name(node: NodeProto) -> str:
    """A node's name. One that lacks it is named for its first output, which no other node makes."""
    return str(node.name) or f"{node.op_type}:{next(filter(None, node.output), '')}"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g


def reads(node: NodeProto) -> list[str]:
    """The names that a node reads, in its subgraphs too."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {y for inner in graph.node for y in inner.output}
        read = [*(name for inner in graph.node for name in reads(inner)), *(y.name for y in graph.output)]
        names += [name for name in read if name not in own]
    return names


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str] = ()) -> list[NodeProto]:
    """The nodes on which `outputs` depend, each after those that it reads. `given` names the graph's own inputs."""
    nodes = list(nodes)
    maker: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in maker or name in given:
                raise ModelError(f"node '{node_name(node)}' makes '{name}', which is already defined")
            maker[name] = position
    sources: dict[int, list[int]] = {}
    pending = [maker[name] for name in outputs if name in maker]
    while pending:
        if (position := pending.pop()) not in sources:
            sources[position] = [maker[name] for name in reads(nodes[position]) if name in maker]
            pending += sources[position]
    if all(source < position for position in sources for source in sources[position]):
        return [nodes[position] for position in sorted(sources)]
    return _sorted(nodes, sources)


def _sorted(nodes: list[NodeProto], sources: dict[int, list[int]]) -> list[NodeProto]:
    import networkx as nx  # slow to import, and most files are sorted already

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(sources)
    graph.add_edges_from((source, position) for position in sources for source in sources[position])
    try:
        return [nodes[position] for position in nx.lexicographical_topological_sort(graph)]
    except nx.NetworkXUnfeasible:
        cycle = [f"'{node_name(nodes[edge[0]])}'" for edge in nx.find_cycle(graph)]
        raise ModelError(f"the graph has a cycle through the nodes {', '.join(cycle[:8])}") from None
