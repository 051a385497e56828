"""Finds in a trace the calls that context parallelism takes over: attention functions, and updates of a cache."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import attrs
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from codegen.frontend.tracing.graph import Call, Graph, Value
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.rules import Links
from codegen.frontend.tracing.tracer import Tracer, passed
from codegen.harness.comparison import ATTENTION_PROOF, compare
from codegen.harness.examples import Inputs
from codegen.harness.weights import noise
from codegen.plan.context import SDPA
from codegen.plan.errors import first_line
from codegen.runtime.parallel.context.interception import implementation_of, interface_terms
from codegen.runtime.parallel.context.tiles import Forward

INTERFACE, CACHE = "interface", "cache"
_LOUD = 30  # scores large enough to show a soft cap


@attrs.frozen
class Taken:
    """One such call, which made the operators from `start` to `stop`. `along` are the dimensions of its tokens."""

    kind: str
    call: Call
    start: int
    stop: int
    along: list[tuple[Value, int]]
    full: list[Value] = attrs.field(factory=list)
    heads: tuple[int, int] = (0, 0)
    fault: str = ""

    @property
    def links(self) -> Links:
        """An attention's keys are not linked to its queries: two sequences may be equally long by chance."""
        along = self.along if self.kind == CACHE else [self.along[0], self.along[-1]]
        extents = {value.shape[dim] for value, dim in along}
        return Links(same=[along] if len(extents) == 1 and max(extents) > 1 else [])

    @property
    def calls(self) -> str | None:
        """The torch function to intercept, where the module does not go through transformers' interface."""
        return SDPA if self.kind == SDPA else None

    def is_in(self, calls: Iterable[Call]) -> bool:
        return any(call.start <= self.start < call.stop for call in calls)


def record(model: nn.Module, inputs: Sequence[Inputs]) -> tuple[Recording, list[Taken]]:
    found: list[tuple[Graph, Taken]] = []
    with _watching(found):
        recording = Recording(model, inputs, shards_tokens=True)
    taken = [each for graph, each in found if graph is recording.graph]
    inside = {index for each in taken for index in range(each.start, each.stop)}
    for op in recording.graph.ops:
        if op.name == SDPA and op.index not in inside:
            along = [(value, 2) for value in (*op.inputs[:3], op.outputs[0])]
            if all(len(value.shape) == 4 for value, _ in along):
                heads = op.inputs[0].shape[1], op.inputs[1].shape[1]
                taken.append(Taken(SDPA, op.call, op.index, op.index + 1, along, op.inputs[3:], heads))
    return recording, taken


@contextlib.contextmanager
def _watching(found: list[tuple[Graph, Taken]]) -> Iterator[None]:
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import AttentionInterface, Cache

    get_interface, update = AttentionInterface.get_interface, Cache.update

    def watched(function: Any, describe: Callable[..., dict[str, Any] | None]) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            tracer = _get_current_dispatch_mode()
            if not isinstance(tracer, Tracer):
                return function(*args, **kwargs)
            start, result = len(tracer.graph.ops), function(*args, **kwargs)
            with tracer.pause():
                if fields := describe(tracer, function, result, args, kwargs):
                    taken = Taken(call=tracer.current, start=start, stop=len(tracer.graph.ops), **fields)
                    found.append((tracer.graph, taken))
            return result

        return run

    with (
        mock.patch.object(AttentionInterface, "get_interface", lambda *a: watched(get_interface(*a), _attention)),
        mock.patch.object(Cache, "update", watched(update, _update)),
    ):
        yield


def _update(tracer: Tracer, _: Any, result: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    tensors = passed([*args[1:3], result], {})
    if len(tensors) != 4 or any(tensor.dim() != 4 for tensor in tensors):
        return None
    return {"kind": CACHE, "along": [(tracer.value(tensor), 2) for tensor in tensors]}


def _attention(tracer: Tracer, function: Any, result: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    tensors = passed([*args[1:4], result[0]], {})
    if len(tensors) != 4 or any(tensor.dim() != 4 for tensor in tensors):
        return None
    module, query, key, value, *rest = args
    try:
        fault = _difference(function, module, (query, key, value), rest, kwargs) if query.shape[2] > 1 else ""
    except Exception as error:
        fault = f"its attention function cannot be taken over ({first_line(error)})"
    read = [*rest, *(kwargs.get(name) for name in ("attention_mask", "position_bias", "s_aux"))]
    return {
        "kind": INTERFACE,
        "along": list(zip(map(tracer.value, tensors), (2, 2, 2, 1), strict=True)),
        "full": tracer.values_in(read),
        "heads": (query.shape[1], key.shape[1]),
        "fault": fault,
    }


def _difference(function: Any, module: nn.Module, tensors: tuple[Tensor, ...], rest: Any, kwargs: Any) -> str:
    """Why the model's attention function is not the one that the ranks would compute together."""
    if tensors[0].shape[2] != tensors[1].shape[2]:
        return "its keys are not those of its own tokens"
    named = list(inspect.signature(function).parameters)[5:]
    known = inspect.signature(interface_terms).parameters
    for name in (name for name in named if name not in known and kwargs.get(name) is not None):
        return f"its attention function reads `{name}`"
    kwargs = kwargs | {"dropout": 0.0}
    for loudness in (1, _LOUD):
        query, key, value = (noise(tuple(tensor.shape), seed) for seed, tensor in enumerate(tensors))
        given: Any = module, query * loudness, key, value, *rest
        terms = interface_terms(implementation_of(module), *given, **kwargs)
        everywhere = ((0, query.shape[2]),)
        running = Forward(given[1], everywhere, terms, 0, value.shape[3])
        running.add(key, value, everywhere)
        ours, theirs = running.finish().transpose(1, 2), function(*given, **kwargs)[0]
        if compare("attention", [ours], theirs, ATTENTION_PROOF).mismatch:
            return "its attention function is not softmax attention with a mask, a soft cap and sinks"
    return ""
