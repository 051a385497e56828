"""Layers that join several arguments into one sequence for their attention, as text and image in a diffusion model."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from codegen.frontend.context.calls import CACHE, Taken
from codegen.frontend.layers import TOKENS
from codegen.frontend.tracing.graph import Call, Graph, Value
from codegen.frontend.tracing.propagate import Split
from codegen.frontend.tracing.rules import links_of

# For each argument, where its tokens lie in the joined sequence.
Streams = dict[Value, range]


def find_streams(graph: Graph, call: Call, taken: Sequence[Taken]) -> Streams:
    """Nothing, unless the queries of an attention are exactly some arguments end to end."""
    sequences = [value for value in call.input_values if len(value.shape) > 2]
    queries = [each.along[0] for each in taken if each.kind != CACHE and each.is_in([call])]
    length = max((value.shape[dim] for value, dim in queries), default=0)
    if len(sequences) < 2 or length <= call.input_values[0].shape[:2][-1]:
        return {}
    # Each row of the mask holds one bit of the tokens' positions, and so they can be read off wherever it spreads.
    powers = 2 ** np.arange(length.bit_length())
    bits = np.arange(length) & powers[:, None] > 0
    inside = {index for each in taken for index in range(each.start, each.stop)}
    linked = [(op, links_of(op)) for op in graph.ops_of(call) if op.index not in inside]
    split = Split(linked, {dim: np.concatenate([bits, ~bits]) for dim in queries if dim[0].shape[dim[1]] == length})
    streams = {}
    for value in sequences:
        if (mask := split.mask((value, TOKENS))) is not None and value.shape[TOKENS] < length:
            positions = (powers @ mask[: len(powers)]).tolist()
            if positions != list(place := range(positions[0], positions[0] + len(positions))):
                return {}
            streams[value] = place
    edges = [range(0), *parts_of(streams), range(length, length)]
    return streams if all(before.stop == after.start for before, after in pairwise(edges)) else {}


def parts_of(streams: Streams) -> list[range]:
    return sorted(set(streams.values()), key=lambda place: place.start)
