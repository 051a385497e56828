"""Runs experts in full and as a region's ranks would, on made-up weights, and compares."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.frontend.experts.side_effects import outside_state, written_otherwise
from codegen.frontend.tracing.graph import Unsafe
from codegen.frontend.tracing.skeleton import copy_with
from codegen.frontend.tracing.tracer import by_name
from codegen.harness.comparison import EXPERTS_PROOF, Results, first_mismatch
from codegen.harness.weights import noise
from codegen.plan import paths
from codegen.plan.errors import first_line
from codegen.plan.experts import ARGUMENTS, DENSE, LISTED, ROUTED, SORTED, Settings, shares
from codegen.plan.placement import P
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.parallel.experts.exchange import Ranks
from codegen.runtime.parallel.experts.gradients import Sums
from codegen.runtime.parallel.experts.region import Region
from codegen.runtime.sharding.modules import named_tensors

Arguments = dict[str, Any]

_TOKENS, _SHIFT = 5, 16
_APART = "their results change when each expert's tokens are computed apart from the rest"
# batched_mm copies a matrix for every pair, and reads the same attributes as grouped_mm.
_IMPLEMENTATIONS = ("eager", "grouped_mm")
_TRAINING = "eager, in training"

_fresh = functools.partial(map_tensors, Tensor.clone)  # a forward may change its arguments


@attrs.frozen
class Candidate:
    """`tensors` are those whose first dimension runs over the experts."""

    path: str
    kind: str
    settings: Settings
    tensors: tuple[str, ...]


def prove(candidate: Candidate, module: nn.Module, args: Any, kwargs: Any, ranks: int) -> Candidate:
    """Returns the candidate with all its settings. Raises Unsafe."""
    try:
        stand_in = _with_numbers(module, candidate.tensors)
        if candidate.kind == LISTED:
            return attrs.evolve(candidate, settings=_prove_listed(candidate.settings, stand_in, args, kwargs))
        return attrs.evolve(candidate, settings=_prove_stacked(candidate, stand_in, args, kwargs, ranks))
    except Unsafe:
        raise
    except Exception as error:
        raise Unsafe(f"they fail on made-up tokens ({first_line(error)})") from error


def _prove_stacked(candidate: Candidate, full: nn.Module, args: Any, kwargs: Any, ranks: int) -> Settings:
    settings, given = candidate.settings, by_name(full, args, kwargs)
    named = {name for name, p in inspect.signature(full.forward).parameters.items() if p.kind != p.VAR_KEYWORD}
    if not named.issuperset(getattr(settings, role) for role in ARGUMENTS[candidate.kind]):
        raise Unsafe("their forward does not name its arguments")
    usual, odd = _probes(candidate, given)
    cases: list[tuple[str, Arguments, Tensor]] = []
    draws = _draws_in_training(_using("eager", full), lambda module: module.forward(**_fresh(usual[0])))
    if not draws:
        cases += [(_TRAINING, probe, _using(_TRAINING, full).forward(**_fresh(probe))) for probe in usual]
    for implementation in _IMPLEMENTATIONS if _configs(full) else _IMPLEMENTATIONS[:1]:
        for probe in (*usual, *(odd if implementation == "eager" else ())):
            try:
                cases.append((implementation, probe, _using(implementation, full).forward(**_fresh(probe))))
            except Exception:
                if implementation == "eager" and not any(probe is other for other in odd):
                    raise
    widths = given[settings.rows or ""].shape[-1], cases[0][2].shape[-1]
    settings = attrs.evolve(settings, widths=widths if widths[0] != widths[1] else (), draws=draws)
    # Offloaded experts run one at a time, and several at once.
    counts = dict.fromkeys([max(ranks, 2), settings.experts] if settings.offload else [ranks])
    layouts = [[_shard(full, candidate, own) for own in shares(settings.experts, count)] for count in counts]

    faults = []
    slots = given[settings.index].shape[-1] if settings.index else 1
    for counters, per_token in _attribute_choices(full, settings.experts, slots):
        tried = attrs.evolve(settings, counters=counters, slots=per_token)
        try:
            for locals_, (implementation, probe, want) in itertools.product(layouts, cases):
                modules = enumerate(_using(implementation, local) for local in locals_)
                regions = (_region(module, candidate.kind, tried, rank, len(locals_)) for rank, module in modules)
                _require_equal(want, *(_through(region, _fresh(probe)) for region in regions))
            break
        except Exception as error:
            faults.append(error)
    else:
        first = faults[0]
        raise first if isinstance(first, Unsafe) else Unsafe(f"a part of them cannot run alone ({first_line(first)})")
    # One expert is enough to see this, and autocast copies all that it touches.
    one = _region(_using("eager", _shard(full, candidate, range(1))), candidate.kind, tried, 0, settings.experts)
    return attrs.evolve(tried, autocast=_follows_autocast(lambda: _through(one, _fresh(usual[0]), raw=True)))


def _prove_listed(settings: Settings, block: nn.Module, args: Any, kwargs: Any) -> Settings:
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if first is None or not first.dim():
        raise Unsafe("the module that calls them takes no tensor")
    experts = _region(block, LISTED, settings, 0, 1).experts
    rows, draws = noise((_TOKENS, settings.widths[0]), 0), False
    for expert in {tuple(map(type, member.modules())): member for member in experts}.values():
        noisy = _draws_in_training(expert, lambda module: module(rows.clone()))
        draws |= noisy
        for training in (not noisy, False):
            expert.train(training)
            _require_equal(expert(rows.clone()), torch.cat([expert(part.clone()) for part in rows.split(2)]))
    settings = attrs.evolve(
        settings,
        widths=() if {*settings.widths} == {first.shape[-1]} else settings.widths,
        autocast=_follows_autocast(lambda: experts[0](rows)),
    )
    for training in (False, True):
        results, changes, writes = [], [], []
        for spread in (False, True):
            local = _with_own_state(block).train(training)
            local.get_submodule(settings.container).train(training and not draws)
            given, named = copy_with((args, kwargs), Tensor.clone)
            torch.default_generator.manual_seed(0)
            before = outside_state(local, settings.container)
            if spread:
                route = _region(local, LISTED, settings, 0, 1).route(local.forward, *given, **named)
                answers = route.combine(route.local_experts(route.dispatch()))
                output = route.finish(answers, local.forward, *given, **named)
            else:
                output = local.forward(*given, **named)
            results.append([output, given, named])
            changes.append(_changes(local, block))
            writes.append((before, outside_state(local, settings.container)))
        _require_equal(*changes, cause="the module that calls them would change a submodule's state twice")
        if place := written_otherwise(*writes):
            raise Unsafe(f"the module that calls them runs twice, and would change {place} twice")
        _require_equal(*results)
    return attrs.evolve(settings, draws=draws)


def _probes(candidate: Candidate, given: Arguments) -> tuple[list[Arguments], list[Arguments]]:
    """Tokens that are spread out, and that crowd. Then odd ones, which count only if the full module takes them."""
    settings, count = candidate.settings, candidate.settings.experts
    rows = given[settings.rows or ""]
    generator = torch.Generator("cpu").manual_seed(0)

    def tokens(*leading: int) -> Arguments:
        shape = (*leading[:-1], *[1] * (rows.dim() - 1 - len(leading)), leading[-1], rows.shape[-1])
        return given | {settings.rows or "": torch.randn(shape, generator=generator)}

    if candidate.kind == DENSE:
        return [tokens(count * n) if rows.dim() == 2 else tokens(count, n) for n in (3, 1)], []
    if candidate.kind == SORTED:
        like = given[settings.sizes or ""]
        spread, crowded = [(1 + expert) % 3 for expert in range(count)], [0] * (count - 1) + [_TOKENS]
        sizes = [(each, like.new_tensor(each) if isinstance(like, Tensor) else each) for each in (spread, crowded)]
        return [tokens(sum(each)) | {settings.sizes or "": value} for each, value in sizes], []

    like = given[settings.index or ""]
    slots = like.shape[-1]

    def routed(index: Tensor) -> Arguments:
        index = index.view(*[1] * (like.dim() - 2), -1, slots).to(like.dtype)
        weights = {settings.weights: torch.rand(index.shape, generator=generator)} if settings.weights else {}
        return tokens(index.shape[-2]) | {settings.index or "": index} | weights

    spread_ids = torch.stack([torch.randperm(count, generator=generator)[:slots] for _ in range(_TOKENS)])
    crowded_ids = torch.arange(count - 1, count - 1 - slots, -1).repeat(4 * _TOKENS, 1)
    beyond = spread_ids.index_fill(1, torch.tensor([0]), count)
    return [routed(torch.cat([spread_ids, torch.arange(slots)[None]])), routed(crowded_ids)], [routed(beyond)]


def _through(region: Region, arguments: Arguments, raw: bool = False) -> Tensor:
    """The steps of the generated forward. With `raw`, what the model's own forward gives inside them."""
    names = [getattr(region.settings, role) for role in ARGUMENTS[region.kind]]
    route: Any = region.route(*(arguments[name] for name in names[:2]))
    sent = route.dispatch(*(arguments[name] for name in names[:: 2 if region.kind == ROUTED else 3]))
    seen = []

    def forward(**local: Any) -> Tensor:
        seen.append(region.module.forward(**local))
        return seen[0]

    local = dict(zip(names, sent if isinstance(sent, tuple) else [sent], strict=True))
    results = route.local_experts(forward, **arguments | local)
    return seen[0] if raw else route.combine(results)


def _region(module: nn.Module, kind: str, settings: Settings, rank: int, ranks: int) -> Region:
    """One rank that talks to nobody, so that the caller has to add up."""
    collectives = dict.fromkeys(("sum_grad", "all_reduce"), lambda value: value)
    axis = SimpleNamespace(watchers=())
    group: Any = SimpleNamespace(rank=rank, size=ranks, axis=axis, boundary="the block", **collectives)
    settings = attrs.evolve(settings, few_tokens=2**62)
    return Region(module, kind, settings, Ranks(group, group, shares(settings.experts, ranks)), Sums(group))


def _attribute_choices(module: nn.Module, experts: int, slots: int) -> Iterator[tuple[tuple[str, ...], ...]]:
    """Which numbers count the experts, and which those of one token. Names only say what to try first."""

    def subsets(number: int) -> list[tuple[str, ...]]:
        owners = module.named_modules()
        names = [paths.join(at, n) for at, m in owners for n, v in vars(m).items() if type(v) is int and v == number]
        every = [chosen for size in range(len(names[:4]) + 1) for chosen in itertools.combinations(names[:4], size)]
        return [tuple(name for name in names if "expert" in name.rpartition(".")[2] and "dim" not in name), *every]

    for per_token in dict.fromkeys([(), *(subsets(slots) if slots > 1 else ())]):
        for counters in dict.fromkeys(subsets(experts)):
            if not set(counters) & set(per_token):
                yield counters, per_token


def _with_numbers(module: nn.Module, stacked: Sequence[str]) -> nn.Module:
    """A copy whose matrices are windows on one stretch of noise, so that it takes the memory of one expert."""
    layouts = {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        shape = tuple(parameter.shape)
        if parameter.is_floating_point() and len(shape) > 1:
            strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
            strides[0] = min(strides[0], _SHIFT) if name in stacked and math.prod(shape) > 2**20 else strides[0]
            layouts[parameter] = shape, strides, _SHIFT * 7 * number
    ends = (
        start + 1 + sum((n - 1) * step for n, step in zip(*layout, strict=True)) for *layout, start in layouts.values()
    )
    widest = max((max(shape[-2:]) for shape, _, _ in layouts.values()), default=1)
    stretch = noise((2**16 + 1,), 0) * 2 * widest**-0.5
    pool = stretch.repeat(max(ends, default=0) // len(stretch) + 1)
    memo: dict[int, Any] = {id(p): nn.Parameter(pool.as_strided(*layout), False) for p, layout in layouts.items()}
    stand_in: nn.Module = copy_with(module, Tensor.clone, memo).eval()
    for inner in stand_in.modules():
        for name, value in vars(inner).items():
            if type(value) is float and "drop" in f"{type(inner).__name__}.{name}".lower():
                vars(inner)[name] = 0.0
    return stand_in


def _shard(full: nn.Module, candidate: Candidate, own: range) -> nn.Module:
    """A copy that shares the weights' memory."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in full.parameters()}
    for name, _, _, tensor in named_tensors(full):
        if name in candidate.tensors:
            unit = len(tensor) // candidate.settings.experts
            shard = tensor[own.start * unit : own.stop * unit]
            memo[id(tensor)] = nn.Parameter(shard, False) if isinstance(tensor, nn.Parameter) else shard
    return copy.deepcopy(full, memo)


def _configs(module: nn.Module) -> list[Any]:
    configs = (vars(inner).get("config") for inner in module.modules())
    return [config for config in configs if hasattr(config, "_experts_implementation")]


def _using(implementation: str, module: nn.Module) -> nn.Module:
    for config in _configs(module):
        config._experts_implementation = "eager" if implementation == _TRAINING else implementation
    return module.train(implementation == _TRAINING)


def _draws_in_training(experts: nn.Module, run: Callable[[nn.Module], object]) -> bool:
    """Raises Unsafe for experts that keep statistics, which only their own rank would see."""
    local, state = _with_own_state(experts).train(), torch.default_generator.get_state()
    run(local)
    if any(change.any() for change in _changes(local, experts).values()):
        raise Unsafe("they change a buffer or a parameter in training")
    return not torch.equal(state, torch.default_generator.get_state())


def _with_own_state(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters() if parameter.dim() > 1})


def _changes(changed: nn.Module, original: nn.Module) -> dict[str, Tensor]:
    """Differences, since a small update would vanish beside the values. Tensors that the two share have none."""
    before = {name: tensor for name, _, _, tensor in named_tensors(original)}
    found = {}
    for name, _, _, tensor in named_tensors(changed):
        if (old := before.get(name)) is not tensor:
            start = old.double() if old is not None and old.shape == tensor.shape else 0
            found[name] = (tensor.double() - start).nan_to_num()
    return found


def _follows_autocast(run: Callable[[], Tensor]) -> bool:
    try:
        with torch.autocast("cpu", torch.bfloat16):
            return run().dtype == torch.bfloat16
    except RuntimeError:  # then it does not run under autocast in one process either
        return False


def _require_equal(full: Any, *parts: Any, cause: str = _APART) -> None:
    """Several `parts` are the ranks' partial sums of one tensor."""
    if first_mismatch(Results.of(full), list(map(Results.of, parts)), EXPERTS_PROOF, {"output": [(P, len(parts))]}):
        raise Unsafe(cause)
