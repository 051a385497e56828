"""The recorded dataflow as a graph: modules are nodes, and each tensor between two of them is an edge."""

from typing import TYPE_CHECKING

from codegen.plan import paths
from codegen.plan.records import Edge, Plan

if TYPE_CHECKING:
    import networkx


def pairs(edge: Edge) -> list[tuple[str, str]]:
    """The (producer, consumer) paths that one record stands for: none if its two sides do not pair up."""
    producers, consumers = paths.expand(edge.producer), paths.expand(edge.consumer)
    if len(producers) == 1:
        producers = producers * len(consumers)
    elif len(consumers) == 1:
        consumers = consumers * len(producers)
    return list(zip(producers, consumers, strict=True)) if len(producers) == len(consumers) else []


def build_graph(plan: Plan) -> "networkx.MultiDiGraph":
    """Each edge carries the plan's record under the key `edge`."""
    import networkx  # slow to import, and a hand-written plan has no graph

    graph = networkx.MultiDiGraph()
    for edge in plan.dataflow:
        for producer, consumer in pairs(edge):
            graph.add_edge(producer, consumer, edge=edge)
    return graph
