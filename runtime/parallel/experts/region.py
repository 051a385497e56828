"""`self.parallel_experts` in generated code, and the steps of one pass through it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.experts import DENSE, LISTED, PICKED, ROUTED, SORTED, Settings
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.eager import Eager
from codegen.runtime.collectives.generators import dropout_rates, generator_for
from codegen.runtime.collectives.ports import Values, by_key, call_with
from codegen.runtime.kernels.quantized import Quantized
from codegen.runtime.parallel.experts.exchange import AllToAll, InPlace, Masked, Pairs, Ranks
from codegen.runtime.parallel.experts.fsdp import cast_as_fsdp_would
from codegen.runtime.parallel.experts.gradients import Sums, tied
from codegen.runtime.parallel.experts.host import move_to_host
from codegen.runtime.parallel.experts.offload import Call, Offload
from codegen.runtime.parallel.experts.two_passes import TwoPasses, expert_modules
from codegen.runtime.parallel.experts.weights import Weights
from codegen.runtime.sharding.attributes import set_local
from codegen.runtime.sharding.installation import record_of
from codegen.runtime.sharding.modules import overridden, owner_of
from codegen.runtime.transport import cuda_graphs

REGION = "parallel_experts"
# Shapes follow the routing. What cannot be one operator, such as a list of experts, breaks a compiled graph.
_eager = torch._disable_dynamo
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Gives the model's arguments for these pairs, of which each expert has so many.
_Form = Callable[[Pairs, Sequence[int]], tuple[Any, ...]]


class Region:
    def __init__(self, module: nn.Module, kind: str, settings: Settings, ranks: Ranks, sums: Sums) -> None:
        self.module, self.kind, self.settings, self.ranks, self.sums = module, kind, settings, ranks, sums
        local = _local_values(settings, len(ranks.own))
        self.local_values = [(*owner_of(module, name), value) for name, value in local.items()]
        self.around: Sequence[nn.Module] = ()  # nearest first, where the experts are hidden from FSDP
        self.offload: Offload | None = None
        self.as_operator = Eager(self._from_operator)

    @property
    def experts(self) -> list[nn.Module]:
        """The modules whose work is spread over the ranks."""
        if self.kind != LISTED:
            return [self.module]
        return list(expert_modules(self.module.get_submodule(self.settings.container)).values())

    def route(self, /, *arguments: Any, **keywords: Any) -> Any:
        is_traced = torch.compiler.is_compiling() and self.kind != LISTED
        if is_traced and all(isinstance(each, Tensor) for each in arguments):
            return _Traced(self, arguments)
        return self._route(*arguments, **keywords)

    @_eager
    def _route(self, /, *arguments: Any, **keywords: Any) -> "Routing":
        return _ROUTINGS[self.kind](self, *arguments, **keywords)

    @_eager
    def in_one_go(self, places: Sequence[Any], routed: int, forward: Callable[..., Tensor], values: Values) -> Tensor:
        """The generated forward's steps. `places` are the keys of what is dispatched, first the route's."""
        given = [values[place] for place in places]
        route: Any = self._route(*given[:routed])
        arrived = route.dispatch(given[0], *given[routed:])
        values = values | dict(zip(places, arrived if len(places) > 1 else [arrived], strict=True))
        run = route.fetch_and_run if self.offload else route.local_experts
        combined: Tensor = route.combine(call_with(functools.partial(run, forward), values))
        return combined

    def parameter_places(self) -> list[tuple[nn.Module, str]]:
        """Of the operator's operands. A quantized weight gets no gradient, and would arrive there in floats."""
        places = [(owner, name) for owner in self.module.modules() for name in owner._parameters]
        return [place for place in places if not isinstance(getattr(*place), (NoneType, Quantized))]

    def _from_operator(self, tensors: list[Tensor], numbers: list[float], names: str) -> Tensor:
        keys = [int(name) if name.isdecimal() else name for name in names.split()]
        routed, *places = map(int, numbers)
        parameters = zip(self.parameter_places(), tensors[len(keys) :], strict=True)
        forward = super(record_of(self.module).generated_class, self.module).forward  # type: ignore[arg-type]
        with overridden([(*place, parameter) for place, parameter in parameters]):
            return self.in_one_go([keys[at] for at in places], routed, forward, dict(zip(keys, tensors, strict=False)))


class _Traced:
    """Under torch.compile, where no shape may follow the routing, all steps run as one operator."""

    def __init__(self, region: Region, routed: Sequence[Tensor]) -> None:
        self._region, self._routed, self._dispatched = region, len(routed), list(routed)

    def dispatch(self, rows: Tensor, *others: Tensor) -> Any:
        self._dispatched = [tensor.view_as(tensor) for tensor in (*self._dispatched, *others)]  # each its own object
        return tuple(self._dispatched) if len(self._dispatched) > 1 else self._dispatched[0]

    def local_experts(self, forward: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
        region, values, rows = self._region, by_key(arguments, keywords), self._dispatched[0]
        keys, tensors = list(values), list(values.values())
        places = [next(at for at, value in enumerate(tensors) if value is each) for each in self._dispatched]
        if not all(isinstance(value, Tensor) for value in tensors):
            return region.in_one_go([keys[at] for at in places], self._routed, forward, values)
        width, dtype = _result_form(region.settings, rows)
        shape = self._dispatched[1].shape if region.kind == PICKED else rows.shape[:-1]
        tensors += [getattr(owner, name) for owner, name in region.parameter_places()]
        numbers, names = [float(n) for n in (self._routed, *places)], " ".join([str(key) for key in keys])
        return region.as_operator(tensors, numbers, names, (*shape, width), dtype)

    fetch_and_run = local_experts

    def combine(self, results: Tensor) -> Tensor:
        return results


class Routing:
    """Subclasses translate between the model's arguments and a list of pairs."""

    _pairs: Pairs
    _form: _Form
    takes_any_order = False  # the experts are told each row's expert, and sort the rows themselves

    def __init__(
        self,
        region: Region,
        rows: Tensor,
        index: Tensor,
        tokens: int,
        asked: Sequence[bool] = (),
        flags: Sequence[bool] = (),
    ) -> None:
        ranks, settings = region.ranks, region.settings
        few = ranks.batch_group is ranks.group and tokens <= settings.few_tokens
        self._region = region
        self._exchange: InPlace | AllToAll
        any_order = self.takes_any_order and not region.offload
        if not few:
            self._exchange = AllToAll(ranks, index, asked, flags, sorts=not any_order)
        elif any_order and cuda_graphs.has_graphs(index.device) and not ranks.group.axis.watchers:
            self._exchange = Masked(ranks, index)
        else:
            self._exchange = InPlace(ranks, index, asked, flags)
        self._shape = rows.shape
        # A rank that gets no token has to know the form of a result too.
        self._width, self._dtype = _result_form(settings, rows)

    @_eager
    def local_experts(self, forward: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
        return self._run(lambda: forward(*arguments, **keywords), any(self._exchange.loads))

    @_eager
    def fetch_and_run(self, forward: Any, /, *arguments: Any, **keywords: Any) -> Tensor:
        """In place of `local_experts`, for offloaded ones."""
        region, values = self._region, by_key(arguments, keywords)
        keys = [next(key for key, value in values.items() if value is each) for each in self._arguments]
        others = values | dict.fromkeys(keys)
        call = functools.partial(_call_stack, forward.__func__, region.settings, self._form, keys, others)
        needed = [expert for expert, load in enumerate(self._exchange.loads) if load]
        return self._run_offloaded(dict.fromkeys(needed, region.module), len(region.ranks.own), call)

    @_eager
    def combine(self, results: Tensor) -> Tensor:
        return self._exchange.combine(results).view(*self._shape[:-1], self._width)

    def _dispatch(self, rows: Tensor, weights: Tensor | None = None) -> Pairs:
        self._pairs = self._exchange.dispatch(_matrix(rows), None if weights is None else _matrix(weights))
        return self._pairs

    def _as_arguments(self, form: _Form) -> tuple[Any, ...]:
        self._form, self._arguments = form, form(self._pairs, self._exchange.loads)
        return self._arguments

    def _run_offloaded(self, needed: Mapping[int, nn.Module], count: int, call: Call) -> Tensor:
        """`needed` has each expert's module, which holds `count` of them."""
        region, offload, modules = self._region, self._region.offload, dict.fromkeys(needed.values())
        assert offload is not None
        for module in modules if offload.device_type else ():  # a script may have put new tensors there
            move_to_host(module, offload.device_type or "")

        def work() -> Tensor:
            weights = {module: Weights.of(module, count, offload.unstacked) for module in modules}
            return offload.run(
                {e: weights[module] for e, module in needed.items()}, self._pairs, self._exchange.loads, call
            )

        if offload.device_type == "cuda" and record_of(region.module).installation.lockstep:
            # With one thread for the CPU and one for the device, each rank's backward would order its collectives anew.
            torch.autograd.set_multithreading_enabled(False)
        draws_on_host = region.module.training and self._pairs.rows.is_cuda
        with _own_randomness(region, torch.device("cpu")) if draws_on_host else contextlib.nullcontext():
            return self._run(work, bool(needed))

    def _run(self, work: Callable[[], Tensor], busy: bool) -> Tensor:
        region, pairs = self._region, self._pairs
        if region.ranks.group.axis.watchers:
            for expert, rows in zip(region.ranks.own, pairs.rows.split(self._exchange.loads), strict=False):
                region.ranks.group.note("math", "expert", rows, expert=expert, tokens=len(rows))

        def cast_work() -> Tensor:
            with cast_as_fsdp_would(region.experts, region.around):
                return work()

        def results() -> Tensor:
            with _own_randomness(region, pairs.rows.device) if region.module.training else contextlib.nullcontext():
                if not busy:
                    return pairs.rows.new_empty(0, self._width, dtype=self._dtype)
                with overridden(region.local_values):  # only for the call, since code outside may read them too
                    result = cast_work() if region.around else work()
                return result.reshape(len(pairs.rows), self._width).to(self._dtype)

        if not torch.is_grad_enabled():
            return results()
        with region.sums.watching(region.experts) as parameters:
            return tied(results(), [pairs.rows, *([] if pairs.weights is None else [pairs.weights]), *parameters])


class _Routed(Routing):
    """forward(rows, index, weights) gives each token's weighted sum. Here it gets pairs, as tokens of one expert."""

    takes_any_order = True

    def __init__(self, region: Region, rows: Tensor, index: Tensor) -> None:
        self._index = index
        by_token = _matrix(index)
        super().__init__(region, rows, by_token, len(by_token))

    @_eager
    def dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        self._dispatch(rows, weights)
        return self._as_arguments(
            functools.partial(_with_ids, self._index.dtype, (rows.dim(), self._index.dim(), weights.dim()))
        )


class _Picked(Routing):
    """forward(rows, index) gives one result for each pair."""

    takes_any_order = True

    def __init__(self, region: Region, rows: Tensor, index: Tensor) -> None:
        self._index = index
        super().__init__(region, rows, index.reshape(-1, 1), len(_matrix(index)))
        self._shape = torch.Size([*index.shape, rows.shape[-1]])

    @_eager
    def dispatch(self, rows: Tensor) -> tuple[Tensor, ...]:
        self._dispatch(_matrix(rows).repeat_interleave(self._index.shape[-1], 0))
        return self._as_arguments(functools.partial(_with_ids, self._index.dtype, (rows.dim(), self._index.dim())))


class _Sorted(Routing):
    """forward(rows, sizes) takes rows that are sorted by expert, and how many each expert has."""

    def __init__(self, region: Region, rows: Tensor, sizes: Tensor | Sequence[int]) -> None:
        self._sizes = sizes
        index = _index_of(sizes, len(rows), rows.device)
        super().__init__(region, rows, index, len(rows))

    @_eager
    def dispatch(self, rows: Tensor) -> tuple[Any, ...]:
        self._dispatch(rows)
        return self._as_arguments(functools.partial(_with_sizes, self._sizes))


class _Dense(Routing):
    """forward(rows) takes equally many rows for each expert, one expert after another."""

    def __init__(self, region: Region, rows: Tensor) -> None:
        experts, count = region.settings.experts, len(_matrix(rows))
        super().__init__(region, rows, _index_of([count // experts] * experts, count, rows.device), count // experts)

    @_eager
    def dispatch(self, rows: Tensor) -> Any:
        self._dispatch(rows)
        return self._as_arguments(functools.partial(_by_expert, rows.dim()))[0]


class _Listed(Routing):
    """The block calls expert modules in its own loop. A first pass finds what it gives them, and a second answers."""

    def __init__(self, region: Region, forward: Any, /, *arguments: Any, **keywords: Any) -> None:
        self._modules = region.experts
        self._passes = TwoPasses(region.module, self._modules, region.ranks.group.boundary)
        self._calls = self._passes.first(forward, arguments, keywords, functools.partial(_zeros_for, region.settings))
        given = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
        self._sources = [tensor for tensor in (*given, *self._passes.earlier_tensors) if tensor.requires_grad]
        parts = [_matrix(rows) for calls in self._calls for rows in calls]
        width = (region.settings.widths or given[0].shape[-1:])[0]
        self._rows = torch.cat(parts) if parts else given[0].new_zeros(0, width)
        sizes = [sum(len(_matrix(rows)) for rows in calls) for calls in self._calls]
        index = _index_of(sizes, len(self._rows), self._rows.device)
        asked = [bool(calls) or index.is_meta for calls in self._calls]  # a trace makes up the loads of all experts
        form = [self._rows.requires_grad, *(bool(parts) and self._rows.dtype == dtype for dtype in _DTYPES)]
        super().__init__(region, self._rows, index, len(_matrix(given[0])), asked, form)
        if not parts:  # only the other ranks can tell the rows' dtype, and whether gradients travel back
            differentiable, *dtypes = self._exchange.flags
            self._rows = self._rows.to(next(itertools.compress(_DTYPES, dtypes), self._rows.dtype))
            self._width, self._dtype = _result_form(region.settings, self._rows)
            if differentiable:
                self._rows = self._with_sources(self._rows.requires_grad_())

    @_eager
    def dispatch(self) -> Tensor:
        return self._dispatch(self._rows).rows

    @_eager
    def local_experts(self, rows: Tensor) -> Tensor:  # type: ignore[override]
        exchange = self._exchange
        work = list(zip(self._region.ranks.own, rows.split(exchange.loads), exchange.asked, strict=False))
        return self._run(
            lambda: torch.cat([self._modules[expert](part.clone()) for expert, part, asked in work if asked]),
            any(exchange.asked),
        )

    @_eager
    def fetch_and_run(self, rows: Tensor) -> Tensor:
        own, asked = self._region.ranks.own, self._exchange.asked
        needed = {at: self._modules[expert] for at, expert in enumerate(own) if asked[at]}
        return self._run_offloaded(needed, 1, lambda expert, pairs, _: expert(pairs.rows.clone()))

    @_eager
    def finish(self, results: Tensor, forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        parts = iter(results.split([len(_matrix(rows)) for calls in self._calls for rows in calls] or [0]))
        answers = [[next(parts).view(*rows.shape[:-1], self._width).clone() for rows in calls] for calls in self._calls]
        output = self._passes.second(forward, arguments, keywords, answers)
        if len(results):
            return output
        # The other ranks' tokens still send their gradients through this rank's experts.
        return map_tensors(lambda t: self._with_sources(tied(t, [results])) if t.is_floating_point() else t, output)

    def _with_sources(self, tensor: Tensor) -> Tensor:
        """With no token the router's gradient must still be zeros, as other ranks wait to add it to theirs."""
        return tensor + sum(source.flatten()[:0].sum().to(tensor.dtype) for source in self._sources)


_ROUTINGS: dict[str, Callable[..., Routing]] = {
    ROUTED: _Routed,
    PICKED: _Picked,
    SORTED: _Sorted,
    DENSE: _Dense,
    LISTED: _Listed,
}


def _with_ids(dtype: torch.dtype, dims: Sequence[int], pairs: Pairs, _: Sequence[int]) -> tuple[Tensor, ...]:
    """Rows, ids and any weights, each with as many dimensions as the model's code expects."""
    matrices = [pairs.rows, pairs.ids[:, None].to(dtype), *([] if pairs.weights is None else [pairs.weights[:, None]])]
    return tuple(m if dim == 2 else m.view(*[1] * (dim - 2), *m.shape) for m, dim in zip(matrices, dims, strict=True))


def _with_sizes(like: Tensor | Sequence[int], pairs: Pairs, loads: Sequence[int]) -> tuple[Any, ...]:
    if not isinstance(like, Tensor):
        return pairs.rows, loads
    return pairs.rows, like.new_tensor(loads, device="cpu" if pairs.rows.is_cpu else like.device)


def _by_expert(dims: int, pairs: Pairs, loads: Sequence[int]) -> tuple[Tensor]:
    shape = len(loads), *[1] * (dims - 3), max(loads, default=0), pairs.rows.shape[-1]
    return (pairs.rows if dims == 2 else pairs.rows.view(shape),)


def _call_stack(
    forward: Callable[..., Tensor],
    settings: Settings,
    form: _Form,
    keys: Sequence[Any],
    values: Values,
    module: nn.Module,
    pairs: Pairs,
    loads: Sequence[int],
) -> Tensor:
    """`module` is a copy that holds some of the experts. `keys` are the places of their pairs among the `values`."""
    for name, value in _local_values(settings, len(loads)).items():
        set_local(module, name, value)
    values = values | dict(zip(keys, form(pairs, loads), strict=True))
    return _matrix(call_with(functools.partial(forward, module), values))


def _local_values(settings: Settings, experts: int) -> dict[str, int]:
    return dict.fromkeys(settings.counters, experts) | dict.fromkeys(settings.slots, 1)


def _result_form(settings: Settings, rows: Tensor) -> tuple[int, torch.dtype]:
    cast = settings.autocast and not rows.is_meta and torch.is_autocast_enabled(rows.device.type)
    dtype = torch.get_autocast_dtype(rows.device.type) if cast else rows.dtype
    return settings.widths[1] if settings.widths else rows.shape[-1], dtype


def _zeros_for(settings: Settings, rows: Tensor) -> Tensor:
    width, dtype = _result_form(settings, rows)
    return rows.new_zeros(*rows.shape[:-1], width, dtype=dtype)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _index_of(sizes: Tensor | Sequence[int], rows: int, device: torch.device) -> Tensor:
    if device.type == "meta" and (isinstance(sizes, Tensor) or sum(sizes) != rows):
        return torch.empty(rows, 1, dtype=torch.long, device=device)
    counts = torch.as_tensor(sizes, dtype=torch.long, device="cpu")
    index = torch.repeat_interleave(counts, output_size=rows)[:, None]
    return index.to(device)


@contextlib.contextmanager
def _own_randomness(region: Region, device: torch.device) -> Iterator[None]:
    """Dropout in experts draws as many numbers as the rank has rows, which must not part the ranks' random states."""
    rates = (getattr(owner, name) for expert in region.experts for _, owner, name in dropout_rates(expert))
    if device.type == "meta" or not (region.settings.draws or any(rates)):
        yield
        return
    generator = generator_for(device)
    seed = int(torch.randint(2**55, (), device=device)) + region.ranks.group.rank
    shared = generator.get_state()
    try:
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state(shared)
