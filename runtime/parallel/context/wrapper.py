"""`self.cp_attention` in generated code: an attention module's own forward, on a shard of the tokens."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.context import CALLS, CP, SDPA
from codegen.plan.contracts import Contract, Site
from codegen.plan.placement import Zigzag
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.eager import Eager
from codegen.runtime.collectives.ports import Outputs, Values, by_key, call_with, ports_by_key
from codegen.runtime.parallel.context import exchange
from codegen.runtime.parallel.context.decode.view import CacheView
from codegen.runtime.parallel.context.interception import (
    IMPLEMENTATIONS,
    Attend,
    implementation_of,
    intercepted,
    register,
)
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.tokens import Tokens, zigzag
from codegen.runtime.sharding.recomputation import recomputing
from codegen.runtime.sharding.split import Split

Forward = Callable[..., Any]
_EXCHANGES = {"all_gather": exchange.all_gather, "ulysses": exchange.ulysses, "ring": exchange.ring}


def is_cache(value: object) -> bool:
    # torch 2.11's compiler cannot ask a built-in class.
    return hasattr(value, "get_seq_length") and hasattr(type(value), "get_seq_length")


class ShardedAttention:
    def __init__(self, module: nn.Module, site: Site, tokens: Tokens) -> None:
        self._module, self._tokens, self._cp = module, tokens, tokens.collectives
        contract, at = site.contract, site.contract.axes.index(CP)
        assert contract.injection and contract.injection.inner_wrapper
        self._calls = contract.injection.inner_wrapper.keywords.get(CALLS)
        self._outputs = {port.name: port.src[at] for port in contract.outputs}
        self._inputs = sharded_inputs(module, contract)
        if self._calls != SDPA:
            register()  # now, as a compiled forward cannot
        self._as_operator = Eager(self._from_operator)

    def all_gather(self, forward: Forward, /, *args: Any, decode_merge: Any = None, **kwargs: Any) -> Any:
        return self._run("all_gather", decode_merge, forward, by_key(args, kwargs))

    def ulysses(self, forward: Forward, /, *args: Any, decode_merge: Any = None, **kwargs: Any) -> Any:
        return self._run("ulysses", decode_merge, forward, by_key(args, kwargs))

    def ring(self, forward: Forward, /, *args: Any, decode_merge: Any = None, **kwargs: Any) -> Any:
        return self._run("ring", decode_merge, forward, by_key(args, kwargs))

    def _run(self, route: str, merge: Any, forward: Forward, values: Values) -> Any:
        holder = next(iter([key for key, value in values.items() if is_cache(value)]), None)
        if holder is not None and torch.compiler.is_compiling():  # a sharded cache's shapes follow its contents
            return torch.compiler.disable(self._run)(route, merge, forward, values)
        split = self._split_of(values)
        cache, current = values.get(holder), self._tokens.current
        reports = current.reported_with_grad if recomputing() else current.reports_attentions

        if reports or values.get("output_attentions") or not self._can_take_over(cache):
            return self._on_all_tokens(split, values, functools.partial(call_with, forward))
        if cache is not None and (current.has_past or (split.has_copies and not torch.is_grad_enabled())):
            view = CacheView(cache, self._cp)
            step = functools.partial(view.attend, decode_merge=merge)
            return self._on_all_tokens(split, values | {holder: view}, lambda it: self._with(step, forward, it))
        if split.has_copies:
            return call_with(forward, values)
        if cache is not None:
            values[holder] = CacheView(cache, self._cp, [[range(*span) for span in own] for own in split.spans])

        def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
            self._require_fit(query, key, terms.mask, split)
            if not torch.compiler.is_compiling():
                return _EXCHANGES[route](query, key, value, terms, split, self._cp)
            # Its work follows the mask's contents.
            given = [(name, each) for name, each in (("mask", terms.mask), ("sinks", terms.sinks)) if each is not None]
            tensors = [query, key, value, query.new_empty(split.extent, 0), *[each for _, each in given]]
            numbers = [float(n) for n in (terms.scale, terms.causal, terms.softcap or 0, terms.dropout)]
            shape = len(query), query.shape[2], query.shape[1], value.shape[3]
            return self._as_operator(tensors, numbers, " ".join([route, *[n for n, _ in given]]), shape, query.dtype)

        return self._with(attend, forward, values)

    def _from_operator(self, tensors: list[Tensor], numbers: list[float], text: str) -> Tensor:
        (query, key, value, tokens, *given), (scale, causal, softcap, dropout) = tensors, numbers
        route, *names = text.split()
        terms = Terms(
            scale, bool(causal), softcap=softcap or None, dropout=dropout, **dict(zip(names, given, strict=True))
        )
        return _EXCHANGES[route](query, key, value, terms, zigzag(len(tokens), self._cp.size), self._cp)

    def _split_of(self, values: Values) -> Split:
        given = {
            z.part: (values[key], z.dim) for key, z in [*self._inputs.items()][::-1] if torch.is_tensor(values.get(key))
        }
        if None in given:
            return self._tokens.split_of(*given[None])
        tokens = sum(shard.shape[dim] for shard, dim in given.values())
        return self._tokens.split_of(next(iter(given.values()))[0].new_empty(tokens, 0), 0)

    def _can_take_over(self, cache: Any) -> bool:
        if self._calls != SDPA and (name := implementation_of(self._module)) not in IMPLEMENTATIONS:
            obstacle = f"attn_implementation={name!r}; use 'sdpa' or 'eager'"
        elif hasattr(cache, "self_attention_cache"):
            obstacle = f"a {type(cache).__name__}"
        else:
            return True
        warnings.warn(f"each cp rank attends over the full sequence, because of {obstacle}", stacklevel=1)
        return False

    def _with(self, attend: Attend, forward: Forward, values: Values) -> Any:
        with intercepted(self._module, self._calls, attend) as calls:
            result = call_with(forward, values)
        if not calls.count:
            raise self._error("it did not call its attention function, so it saw only this rank's tokens")
        return result

    def _on_all_tokens(self, split: Split, values: Values, run: Callable[[Values], Any]) -> Any:
        """The work stays rank-local: a rank answers for the gradients of its own tokens."""
        if split.has_copies and not torch.is_grad_enabled():
            return run(values)
        for key, placement in self._inputs.items() if not split.has_copies else ():
            if key in values:
                values[key] = map_tensors(functools.partial(self._joined, placement, split), values[key])
        outputs = Outputs(run(values), *self._outputs)
        for name, made in self._outputs.items():
            if not isinstance(made, Zigzag):
                outputs[name] = self._cp.share_grad(outputs[name])
            elif not split.has_copies:
                own = (split if made.part is None else self._tokens.of_part(made.part)).along(made.dim)
                outputs[name] = map_tensors(functools.partial(own.shard, rank=self._cp.rank), outputs[name])
        return outputs.pack()

    def _joined(self, placement: Zigzag, split: Split, shard: Tensor) -> Tensor:
        if placement.part is not None:
            split = self._tokens.split_of(shard, placement.dim, placement.part)
        elif shard.shape[placement.dim] == 1:
            return shard
        return self._tokens.join(shard, placement.dim, split, sum_grad=True)

    def _require_fit(self, query: Tensor, key: Tensor, mask: Tensor | None, split: Split) -> None:
        own = split.sizes[self._cp.rank]
        if (query.shape[2], key.shape[2]) != (own, own):
            raise self._error(f"it has {query.shape[2]} queries and {key.shape[2]} keys for this rank's {own} tokens")
        if mask is not None and (mask.shape[3] < split.extent or mask.shape[2] not in (1, split.extent)):
            raise self._error(f"its mask of shape {list(mask.shape)} does not cover all {split.extent} tokens")

    def _error(self, problem: str) -> RuntimeError:
        return RuntimeError(f"{self._cp.boundary}: {problem}")


def sharded_inputs(module: nn.Module, contract: Contract) -> dict[int | str, Zigzag]:
    """By each argument's position and by its name."""
    ports, at = ports_by_key(module, contract.inputs), contract.axes.index(CP)
    return {key: placement for key, port in ports.items() if isinstance(placement := port.dst[at], Zigzag)}
