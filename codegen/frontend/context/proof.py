"""The numerical proof that a layer treats its tokens independently, apart from its attention and its cuts.

The layer runs once on the whole sequence and once on each shard. Attention and the cuts give made-up answers, and
what they are asked, and what the layer returns, must be the same for each token.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from codegen.frontend.context.calls import INTERFACE
from codegen.frontend.context.layers import Fault, Layer, length_of, two_shards
from codegen.frontend.tracing.graph import Call, Op, Value
from codegen.frontend.tracing.recording import Recording, Snapshot
from codegen.frontend.tracing.skeleton import copy_with, hidden_tensors, is_hollow, noise
from codegen.frontend.tracing.tracer import Tracer, leaves
from codegen.harness.comparison import relative_error
from codegen.plan import paths
from codegen.plan.context import SDPA
from codegen.plan.errors import first_line
from codegen.runtime.parallel.context.interception import intercepted
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.wrapper import is_cache

_TOLERANCE = 1e-4
_CROWD = 96  # tokens that all choose the same experts


@attrs.frozen
class _Seen:
    """A tensor that the module of `call` asked with or gave, and its dimension of tokens."""

    call: Call
    tensor: Tensor
    dim: int | None
    decides: bool = True  # or else it only helps to name the module at fault


def prove(recording: Recording, layer: Layer, spread: Collection[str]) -> None:
    """Raises a Fault. `spread` are the modules whose experts another axis takes care of."""
    snapshots = recording.snapshots(layer.path)
    for call in {call.scenario: call for call in reversed(layer.long)}.values():
        whole = _Run(recording, layer, call, snapshots, None)
        whole.run(spread)
        for own in two_shards(length_of(call)):
            if own.sum() > 1:  # no rank ever holds a single token of a longer sequence
                shard = _Run(recording, layer, call, snapshots, own)
                shard.run(spread)
                shard.compare(whole)


class _Run:
    """`own` says which tokens it holds, and None means all."""

    def __init__(self, recording: Recording, layer: Layer, call: Call, snapshots: Any, own: Any) -> None:
        self._recording, self._layer, self._call, self._snapshots, self._own = recording, layer, call, snapshots, own
        self.seen: list[_Seen] = []
        self._running = [call]
        self._module = recording.model.get_submodule(layer.path)
        self._tracer = _RowWise(self._module, layer.path)

    def run(self, spread: Collection[str]) -> None:
        layer, model = self._layer, self._recording.model
        self._recording.scenarios[self._call.scenario].enter(model, self._module)
        args, kwargs, state = self._restored(self._snapshots[self._call.index, "entered"])
        for (name, attribute), tensor in state.items():
            vars(self._module.get_submodule(name))[attribute] = tensor
        children = (child.path for child in self._call.children if paths.is_under(child.path, layer.path))
        wrappers = dict.fromkeys([*children, *layer.reporters], self._reporting)
        wrappers |= {path: lambda *given: self._routing(spread, *given) for path in layer.routers if self._own is None}
        wrappers |= dict.fromkeys(layer.attentions, self._attending) | dict.fromkeys(layer.cuts, self._answering)
        with contextlib.ExitStack() as undo:
            for path, wrapper in wrappers.items():
                module = model.get_submodule(path)
                vars(module)["forward"] = self._wrapped(wrapper, module, iter(layer.calls_of(path, [self._call])))
                undo.callback(vars(module).pop, "forward")
            try:
                with self._keeping_nothing(self._call, args, kwargs), self._tracer:
                    result = self._module(*args, **kwargs)
            except Fault:
                raise
            except Exception as error:
                raise Fault(self._running[-1], f"it fails on a shard of the tokens ({first_line(error)})") from None
        self._note_results(self._call, result)

    def compare(self, whole: "_Run") -> None:
        if len(self.seen) != len(whole.seen):
            raise Fault(self._call, "it runs other code on a shard of the tokens")
        wrong = [
            got
            for got, want in zip(self.seen, whole.seen, strict=True)
            if relative_error(got.tensor, self._part(want.tensor, want.dim), floor=1e-6) > _TOLERANCE
        ]
        if any(each.decides for each in wrong):
            raise Fault(wrong[0].call, "it computes other numbers on a shard of the tokens")

    @contextlib.contextmanager
    def _keeping_nothing(self, call: Call, args: Any, kwargs: Any) -> Iterator[None]:
        """A cache of the model's own making would be left with a shard."""

        def held() -> list[Tensor]:
            with self._tracer.pause():
                stores = [value for value in (*args, *kwargs.values()) if not is_cache(value)]
                return hidden_tensors(stores, self._recording.shared())

        before = held()
        yield
        if list(map(id, held())) != list(map(id, before)):
            raise Fault(call, "it keeps tensors in one of its arguments")

    def _wrapped(self, wrapper: Any, module: nn.Module, calls: Iterator[Call]) -> Callable[..., Any]:
        forward = module.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            self._running.append(call := next(calls, self._running[-1]))
            result = wrapper(call, module, forward, args, kwargs)
            self._running.pop()
            return result

        return run

    def _reporting(self, call: Call, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if not any(paths.is_under(call.path, router) for router in self._layer.routers):
            self._note_results(call, result, call.path in self._layer.reporters)
        return result

    def _answering(self, call: Call, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        with self._tracer.pause():
            asked = self._snapshots[call.index, "arguments"].tensors
            for tensor, (value, _tensor) in zip(leaves((args, kwargs)), asked, strict=True):
                self.seen.append(_Seen(call.parent or call, tensor.clone(), self._dim(value)))
            return self._restored(self._snapshots[call.index, "returned"])

    def _attending(self, call: Call, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
            with self._tracer.pause():
                self.seen += [_Seen(call, tensor.clone(), 2) for tensor in (query, key, value)]
                numbers = torch.tensor([terms.scale, terms.causal, terms.softcap or 0, terms.mask is None])
                self.seen += [
                    _Seen(call, tensor.clone(), None) for tensor in leaves([numbers, terms.mask, terms.sinks])
                ]
                shape = len(query), length_of(self._call), query.shape[1], value.shape[3]
                return self._part(noise(shape, len(self.seen)), 1)

        calls = None if self._layer.attentions[call.path].kind == INTERFACE else SDPA
        with self._keeping_nothing(call, args, kwargs), intercepted(module, calls, attend) as counted:
            result = forward(*args, **kwargs)
        if not counted.count:
            raise Fault(call, "its attention function cannot be taken over")
        self._note_results(call, result)
        return result

    def _routing(self, spread: Collection[str], call: Call, _: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        """With a crowd of equal tokens, a capacity would drop some, and experts without a token would show."""
        asked = self._snapshots[call.index, "arguments"].tensors
        dims = {id(tensor): self._dim(value) for tensor, (value, _) in zip(leaves((args, kwargs)), asked, strict=True)}

        def crowd(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.clone() if dim is None else tensor.index_select(dim, torch.zeros(_CROWD, dtype=torch.long))

        with self._tracer.pause():
            many = copy_with((args, kwargs), lambda it: crowd(it, dims.get(id(it))), self._recording.shared())
        start = len(self._tracer.graph.ops)
        crowded = leaves(forward(*many[0], **many[1]))
        used = {value.weight for op in self._tracer.graph.ops[start:] for value in op.inputs}
        result = forward(*args, **kwargs)
        with self._tracer.pause():
            given = self._snapshots[call.index, "results"].tensors
            for got, tensor, (value, _tensor) in zip(crowded, leaves(result), given, strict=True):
                if relative_error(got, crowd(tensor, self._dim(value)), floor=1e-6) > _TOLERANCE:
                    raise Fault(call, "what it gives a token depends on the other tokens")
        for name, value in self._tracer.graph.tensors.items():
            whole_name = paths.join(self._layer.path, name)
            mine = paths.is_under(whole_name, call.path) and not any(paths.is_under(whole_name, at) for at in spread)
            if mine and value.weight and value.weight not in used:
                raise Fault(call, "it skips the experts that get no token, whose gradients the ranks could not sum")
        return result

    def _note_results(self, call: Call, result: Any, decides: bool = True) -> None:
        """Attention weights are left out: where they are asked for, the module runs on all tokens."""
        given = self._snapshots[call.index, "results"].tensors
        with self._tracer.pause():
            for tensor, (value, _) in zip(leaves(result), given, strict=False):
                if not (value and self._layer.is_reported(value)):
                    self.seen.append(_Seen(call, tensor.clone(), self._dim(value), decides))

    def _dim(self, value: Value | None) -> int | None:
        return self._layer.dim_of(value) if value else None

    def _part(self, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None or self._own is None:
            return tensor.clone()
        rows = np.flatnonzero(np.tile(self._own, tensor.shape[dim] // len(self._own)))
        return tensor.index_select(dim, torch.from_numpy(rows))

    def _restored(self, snapshot: Snapshot) -> Any:
        dims = {id(tensor): self._dim(value) for value, tensor in snapshot.tensors}
        return copy_with(snapshot.content, lambda it: self._part(it, dims[id(it)]), self._recording.shared())


class _RowWise(Tracer):
    """In place of a product with a weight that has no numbers, a cheap function of each row alone."""

    @property
    def needs_numbers(self) -> bool:
        return True

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        rows = args[1 if op.name in ("addmm", "baddbmm") else 0]
        if not op.weight or op.name in ("embedding", "convolution") or is_hollow(rows):
            return op.func(*args, **kwargs)

        def make(like: Tensor) -> Tensor:
            width = like.shape[-1]
            picked = rows[..., torch.arange(width) % rows.shape[-1]] + rows.mean(-1, keepdim=True)
            return (picked * 2 * noise((width,), width)).expand(like.shape).to(like.dtype).contiguous()

        return self._like(op, args, kwargs, make)
