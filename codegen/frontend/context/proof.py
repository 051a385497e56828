"""The numerical proof that a layer treats its tokens independently, apart from its attention and gathered modules.

The layer runs once on the full sequence and once on each shard. Attention and the gathered modules give made-up
answers, and what they are asked, and what the layer returns, must be the same for each token.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from codegen.frontend.context.layers import Fault, Layer
from codegen.frontend.tracing.graph import Call, Op, Value
from codegen.frontend.tracing.propagate import Mask
from codegen.frontend.tracing.recording import Recording, recorded_value
from codegen.frontend.tracing.rerun import Handler, Rerun
from codegen.frontend.tracing.skeleton import copy_with, hidden_tensors, is_hollow
from codegen.frontend.tracing.tracer import Tracer, passed
from codegen.harness.comparison import CONTEXT_PROOF, Results, compare, first_mismatch
from codegen.harness.weights import noise
from codegen.plan import paths
from codegen.plan.errors import first_line
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.parallel.context.interception import intercepted
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.wrapper import is_cache
from codegen.runtime.sharding.modules import named_tensors

_CROWD = 96  # tokens that all choose the same experts

# A tensor's dimension of tokens, and which of them each shard holds.
Tokens = tuple[int, Mask] | None


@attrs.frozen
class _Seen:
    """A tensor that the module of `call` asked with or gave."""

    call: Call
    tensor: Tensor
    tokens: Tokens
    decides: bool = True  # or else it only helps to name the module at fault


def prove(recording: Recording, layer: Layer, spread: Collection[str]) -> None:
    """Raises a Fault. `spread` are the modules whose experts another axis takes care of."""
    for call in layer.samples:
        full = _Run(recording, layer, call, None, spread).run()
        for shard, own in enumerate(layer.shards(call)):
            if own.sum() > 1:  # no rank ever holds a single token of a longer sequence
                _Run(recording, layer, call, shard, spread).require_equal(full)


class _Run(Tracer):
    """`shard` says which of the layer's shards it holds, and None means all tokens."""

    def __init__(
        self, recording: Recording, layer: Layer, call: Call, shard: int | None, spread: Collection[str]
    ) -> None:
        self._layer, self._call, self._own_shard, self._spread = layer, call, shard, spread
        self._rerun = Rerun(recording, call, lambda value, tensor: self._shard(tensor, self._tokens_of(value)))
        super().__init__(self._rerun.module, layer.path)
        for name, _, _, tensor in named_tensors(self._rerun.module):
            self.own(paths.join(layer.path, name), tensor)
        self._seen: list[_Seen] = []

    def run(self) -> list[_Seen]:
        layer = self._layer
        children = (child.path for child in self._call.children if paths.is_under(child.path, layer.path))
        handlers: dict[str, Handler] = dict.fromkeys([*children, *layer.reporters], self._reporting)
        handlers |= dict.fromkeys(layer.routers if self._own_shard is None else (), self._routing)
        handlers |= dict.fromkeys(layer.attentions, self._attending) | dict.fromkeys(layer.gathered, self._answering)
        with self._rerun.entered(handlers) as (args, kwargs):
            try:
                with self._keeping_nothing(self._call, args, kwargs), self:
                    result = self._rerun.module(*args, **kwargs)
            except Fault:
                raise
            except Exception as error:
                at_fault = self._rerun.running[-1]
                raise Fault(at_fault, f"it fails on a shard of the tokens ({first_line(error)})") from None
        self._note_results(self._call, result)
        return self._seen

    def require_equal(self, full: list[_Seen]) -> None:
        if len(seen := self.run()) != len(full):
            raise Fault(self._call, "it runs other code on a shard of the tokens")
        wrong = [
            got
            for got, want in zip(seen, full, strict=True)
            if compare(got.call.path, [got.tensor], self._shard(want.tensor, want.tokens), CONTEXT_PROOF).mismatch
        ]
        if any(each.decides for each in wrong):
            raise Fault(wrong[0].call, "it computes other numbers on a shard of the tokens")

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        """In place of a matmul with a weight that has no numbers, a cheap function of each row alone."""
        rows = args[1 if op.name in ("addmm", "baddbmm") else 0]
        if not op.weight or op.name in ("embedding", "convolution") or is_hollow(rows):
            return op.func(*args, **kwargs)

        def make(like: Tensor) -> Tensor:
            width = like.shape[-1]
            picked = rows[..., torch.arange(width) % rows.shape[-1]] + rows.mean(-1, keepdim=True)
            return (picked * 2 * noise((width,), width)).expand(like.shape).to(like.dtype).contiguous()

        return self._like(op, args, kwargs, make)

    @contextlib.contextmanager
    def _keeping_nothing(self, call: Call, args: Any, kwargs: Any) -> Iterator[None]:
        """A cache of the model's own making would be left with a shard."""

        def held() -> list[Tensor]:
            with self.pause():
                stores = [value for value in (*args, *kwargs.values()) if not is_cache(value)]
                return hidden_tensors(stores, self._rerun.recording.shared())

        before = held()
        yield
        if list(map(id, held())) != list(map(id, before)):
            raise Fault(call, "it keeps tensors in one of its arguments")

    def _reporting(self, call: Call, forward: Any, args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if not any(paths.is_under(call.path, router) for router in self._layer.routers):
            self._note_results(call, result, call.path in self._layer.reporters)
        return result

    def _answering(self, call: Call, forward: Any, args: Any, kwargs: Any) -> Any:
        with self.pause():
            asked = zip(passed(args, kwargs), self._recorded(call, "arguments"), strict=True)
            self._seen += [_Seen(call.parent or call, it.clone(), self._tokens_of(value)) for it, value in asked]
            return self._rerun.restored(call.index, "returned")

    def _attending(self, call: Call, forward: Any, args: Any, kwargs: Any) -> Any:
        def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
            with self.pause():
                shards = self._layer.shards(self._call)
                self._seen += [_Seen(call, tensor.clone(), (2, shards)) for tensor in (query, key, value)]
                numbers = torch.tensor([terms.scale, terms.causal, terms.softcap or 0, terms.mask is None])
                self._seen += [
                    _Seen(call, it.clone(), None) for _, it in tensors_in([numbers, terms.mask, terms.sinks])
                ]
                shape = len(query), shards.shape[1], query.shape[1], value.shape[3]
                return self._shard(noise(shape, len(self._seen)), (1, shards))

        module, calls = self._rerun.module_of(call), self._layer.attentions[call.path].calls
        with self._keeping_nothing(call, args, kwargs), intercepted(module, calls, attend) as counted:
            result = forward(*args, **kwargs)
        if not counted.count:
            raise Fault(call, "its attention function cannot be taken over")
        self._note_results(call, result)
        return result

    def _routing(self, call: Call, forward: Any, args: Any, kwargs: Any) -> Any:
        """With a crowd of equal tokens, a capacity would drop some, and experts without a token would show."""
        dims = dict(zip(map(id, passed(args, kwargs)), self._dims(call, "arguments"), strict=True))

        def crowd(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.clone() if dim is None else tensor.index_select(dim, torch.zeros(_CROWD, dtype=torch.long))

        with self.pause():
            many = copy_with((args, kwargs), lambda it: crowd(it, dims.get(id(it))), self._rerun.recording.shared())
        start = len(self.graph.ops)
        crowded = Results.of(forward(*many[0], **many[1]))
        used = {value.weight for op in self.graph.ops[start:] for value in op.inputs}
        result = forward(*args, **kwargs)
        with self.pause():
            given = zip(tensors_in(result), self._dims(call, "results"), strict=True)
            if first_mismatch(Results({name: crowd(it, dim) for (name, it), dim in given}), [crowded], CONTEXT_PROOF):
                raise Fault(call, "what it gives a token depends on the other tokens")
        for name, value in self.graph.tensors.items():
            mine = paths.is_under(name, call.path) and not any(paths.is_under(name, at) for at in self._spread)
            if mine and value.weight and value.weight not in used:
                raise Fault(call, "it skips the experts that get no token, whose gradients the ranks could not sum")
        return result

    def _note_results(self, call: Call, result: Any, decides: bool = True) -> None:
        """Attention weights are left out: where they are asked for, the module runs on all tokens."""
        given = self._recorded(call, "results")
        with self.pause():
            for (_, tensor), value in zip(tensors_in(result), given, strict=False):
                if not (value and self._layer.is_reported(value)):
                    self._seen.append(_Seen(call, tensor.clone(), self._tokens_of(value), decides))

    def _recorded(self, call: Call, moment: str) -> list[Value | None]:
        return list(map(recorded_value, self._rerun.snapshots[call.index, moment]))

    def _dims(self, call: Call, moment: str) -> list[int | None]:
        return list(map(self._layer.dim_of, self._recorded(call, moment)))

    def _tokens_of(self, value: Value | None) -> Tokens:
        return next(iter(self._layer.split.masks(value).items()), None) if value else None

    def _shard(self, tensor: Tensor, tokens: Tokens) -> Tensor:
        if tokens is None or self._own_shard is None:
            return tensor.clone()
        dim, mask = tokens
        return tensor.index_select(dim, torch.from_numpy(np.flatnonzero(mask[self._own_shard])))
