"""Runs experts whose weights are in host memory: some on the device, and the others on the CPU at the same time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import checkpoint

from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.parallel.experts import fetch
from codegen.runtime.parallel.experts.cache import ExpertCache
from codegen.runtime.parallel.experts.exchange import Pairs
from codegen.runtime.parallel.experts.weights import Weights, with_tensors
from codegen.runtime.parallel.experts.writes import reading
from codegen.runtime.transport.profile.offload_share import Share

# Runs a module that holds only some experts, given their pairs and how many of these each has.
Call = Callable[[nn.Module, Pairs, Sequence[int]], Tensor]

_STACKED_BYTES = 128 << 20  # small experts share one call on the device, for which their copies are stacked


@attrs.define(eq=False)
class Offload:
    """One layer's. `own` are this rank's experts. With `has_copies`, another rank runs them on the same tokens.

    `device_type` is the mesh's, and None on simulated ranks, which leave the weights where they are.
    """

    group: Collectives
    own: range
    share: Share
    cache: ExpertCache
    has_copies: bool
    device_type: str | None
    unstacked: frozenset[str]

    def run(self, needed: Mapping[int, Weights], pairs: Pairs, loads: Sequence[int], call: Call) -> Tensor:
        """One result for each of the pairs, which are sorted by expert. Experts count from the rank's first."""
        device, sources = pairs.rows.device, list(dict.fromkeys(needed.values()))
        with contextlib.ExitStack() as stack:
            found = {each: stack.enter_context(reading(each.tensors)) for each in sources if each.are_stored}
            versions = {expert: (v := found.get(weights)) and (v, device) for expert, weights in needed.items()}
            cached = {e: copies for e in needed if (copies := self.cache.get(self._key(e), versions[e])) is not None}
            on_device = self._choose([expert for expert in needed if loads[expert]], loads, cached)
            on_host = [expert for expert in needed if expert not in on_device]

            starts = list(itertools.accumulate(loads, initial=0))
            spans = [slice(start, stop) for start, stop in itertools.pairwise(starts)]
            there = _moved(pairs, sources[0].tensors[0].device) if on_host else pairs
            hosted, autocast = {expert: needed[expert] for expert in on_host}, _autocast_of(device)
            work = functools.partial(_run_on_host, hosted, there, spans, call, autocast)
            is_training = any(each.module.training for each in sources)
            results: dict[int, Tensor] = {}
            with _started(work, in_thread=bool(on_device and on_host) and not is_training) as from_host:
                for experts in _calls(on_device, needed):
                    sizes, weights = [loads[expert] for expert in experts], needed[experts[0]]
                    layout = weights.module, weights.names, weights.is_stacked
                    step = _OnDevice(self, *layout, experts, sizes, versions, call)
                    tensors = [tensor for e in experts for tensor in weights.of_expert(e % weights.count)]
                    result = step.run(_selected(pairs, experts, spans), tensors, cached)
                    results |= dict(zip(experts, result.split(sizes), strict=True))
                if parts := from_host():
                    results |= dict(zip(on_host, torch.cat(parts).to(device).split([*map(len, parts)]), strict=True))
        return torch.cat([results[expert] for expert in needed])

    def fetched(
        self, expert: int, version: Hashable | None, tensors: Sequence[Tensor], rows: Tensor
    ) -> Sequence[Tensor]:
        key, nbytes = self._key(expert), sum(tensor.nbytes for tensor in tensors)
        if (copies := self.cache.get(key, version)) is None:
            is_kept = version is not None and self.cache.make_room(key, nbytes)
            copies = fetch.start_copies(tensors, rows.device)
            if is_kept:
                self.cache.put(key, version, copies)
            self.group.note("memory", "fetch", rows, expert=self.own[expert], bytes=nbytes)
        return copies

    def _choose(self, busy: list[int], loads: Sequence[int], cached: Mapping[int, object]) -> list[int]:
        """The device's experts. The CPU's time grows with an expert's tokens, and that of a fetch does not.

        The CPU and the device round differently. So the cache has no say where another rank must choose alike, or
        where activation checkpointing may repeat this call.
        """
        held = [] if self.has_copies or torch.is_grad_enabled() else [expert for expert in busy if expert in cached]
        others = sorted((expert for expert in busy if expert not in held), key=lambda expert: -loads[expert])
        return sorted([*held, *others[: self.share.of(len(others))]])

    def _key(self, expert: int) -> Hashable:
        return self.group.boundary, expert


@attrs.frozen
class _OnDevice:
    """One call on the device. Autograd keeps this record until the backward pass, so it holds no tensor."""

    offload: Offload
    module: nn.Module
    names: Sequence[str]
    is_stacked: Sequence[bool]
    experts: Sequence[int]
    loads: Sequence[int]
    versions: Mapping[int, Hashable | None]
    call: Call

    def run(self, pairs: Pairs, tensors: Sequence[Tensor], cached: dict[int, Sequence[Tensor]]) -> Tensor:
        """`tensors` are those of one expert after another. `cached` holds copies that a fetch must not displace."""
        held = {expert: cached.pop(expert) for expert in self.experts if expert in cached}
        arguments: tuple[Any, ...] = pairs.rows, pairs.ids, pairs.weights, *tensors
        if not torch.is_grad_enabled():
            return self._run(held, *arguments)
        # The backward pass fetches again. Otherwise the copies of all layers would stay on the device until then.
        work, draws = functools.partial(self._run, held), self.module.training
        result: Tensor = checkpoint(work, *arguments, use_reentrant=False, preserve_rng_state=draws)
        return result

    def _run(
        self, held: dict[int, Sequence[Tensor]], rows: Tensor, ids: Tensor, weights: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        count, copies = len(self.names), list[Tensor]()
        for at, expert in enumerate(self.experts):
            own = tensors[at * count : (at + 1) * count]
            copies += held.pop(expert, ()) or self.offload.fetched(expert, self.versions[expert], own, rows)
        with fetch.arrived(copies, rows.device):
            linked = list(map(fetch.in_place_of, tensors, copies))
            stacks = {
                name: torch.cat(linked[at::count]) if stacked and len(self.experts) > 1 else linked[at]
                for at, (name, stacked) in enumerate(zip(self.names, self.is_stacked, strict=True))
            }
            return self.call(with_tensors(self.module, stacks), Pairs(rows, ids, weights), self.loads)


def _run_on_host(
    experts: Mapping[int, Weights], pairs: Pairs, spans: Sequence[slice], call: Call, autocast: torch.dtype | None
) -> list[Tensor]:
    """One at a time, over views, so that a module that dequantizes its weights does so for no idle expert."""
    results = []
    with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
        for expert, weights in experts.items():
            tensors = dict(zip(weights.names, weights.of_expert(expert % weights.count), strict=True))
            own = _selected(pairs, [expert], spans)
            results.append(call(with_tensors(weights.module, tensors), own, [len(own.rows)]))
    return results


def _calls(experts: Sequence[int], needed: Mapping[int, Weights]) -> Iterator[list[int]]:
    for weights, alike in itertools.groupby(experts, needed.__getitem__):
        is_narrow = any(map(is_traceable_wrapper_subclass, weights.tensors))  # stacking would dequantize them
        members, most = list(alike), 1 if is_narrow else max(1, _STACKED_BYTES // max(1, weights.expert_bytes))
        yield from (members[at : at + most] for at in range(0, len(members), most))


def _selected(pairs: Pairs, experts: Sequence[int], spans: Sequence[slice]) -> Pairs:
    """These experts' pairs, with ids that count only them. An id past the last expert stays past the last."""

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    ids = joined([pairs.ids[spans[expert]] + (at - expert) for at, expert in enumerate(experts)])
    rows = joined([pairs.rows[spans[expert]] for expert in experts])
    return Pairs(rows, ids, None if pairs.weights is None else joined([pairs.weights[spans[e]] for e in experts]))


def _moved(pairs: Pairs, device: torch.device) -> Pairs:
    weights = None if pairs.weights is None else pairs.weights.to(device)
    return Pairs(pairs.rows.to(device), pairs.ids.to(device), weights)


def _autocast_of(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextlib.contextmanager
def _started(work: Callable[[], list[Tensor]], in_thread: bool) -> Iterator[Callable[[], list[Tensor]]]:
    """Yields what waits for the result. Autograd's hooks and dispatch modes do not follow work to another thread."""
    if not in_thread or torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
        yield work
        return
    is_inference, threads = torch.is_inference_mode_enabled(), torch.get_num_threads()

    def alike() -> list[Tensor]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.inference_mode(is_inference), torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            return work()

    future = _worker().submit(alike)
    try:
        yield future.result
    finally:
        wait([future])


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "codegen-experts")
