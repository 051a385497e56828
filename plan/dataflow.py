"""The recorded dataflow: each tensor between two modules is an edge."""

from codegen.plan import paths
from codegen.plan.records import Edge


def pairs(edge: Edge) -> list[tuple[str, str]]:
    """The (producer, consumer) paths that one record stands for: none if its two sides do not pair up."""
    producers, consumers = paths.expand(edge.producer), paths.expand(edge.consumer)
    if len(producers) == 1:
        producers = producers * len(consumers)
    elif len(consumers) == 1:
        consumers = consumers * len(producers)
    return list(zip(producers, consumers, strict=True)) if len(producers) == len(consumers) else []
