"""Walks along a prompt's links, in time that grows only with its size."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from .messages import Graph


def sources(graph: Graph, node: str) -> dict[str, str]:
    """The nodes that its inputs are linked to, by the input's name."""
    inputs = graph[node]["inputs"]
    links = {name: value for name, value in inputs.items() if isinstance(value, list) and len(value) == 2}
    return {name: source for name, (source, _) in links.items() if isinstance(source, str) and source in graph}


def reached(starts: Iterable[str], following: Callable[[str], Iterable[str]]) -> list[str]:
    """Those nodes and all that follow from them, each once."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        new = [other for other in dict.fromkeys(following(node)) if other not in seen]
        seen.update(new)
        found += new
    return found


def with_upstream(graph: Graph, nodes: Iterable[str]) -> list[str]:
    return reached(nodes, lambda node: sources(graph, node).values())


def with_downstream(graph: Graph, nodes: Iterable[str]) -> list[str]:
    takers = defaultdict(list)
    for node in graph:
        for source in sources(graph, node).values():
            takers[source].append(node)
    return reached(nodes, takers.__getitem__)
