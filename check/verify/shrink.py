"""A smaller model of the same structure: one layer of each kind, and narrower weights."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from codegen.check.verify.carry import Unfaithful, with_layers, with_widths
from codegen.check.verify.subject import stage_sizes
from codegen.harness import examples
from codegen.harness.models import Built, build_recorded
from codegen.harness.steps import meta_inputs, without_numbers
from codegen.plan import Plan, paths
from codegen.plan.contracts import resolve
from codegen.plan.errors import first_line
from codegen.plan.records import ExampleInput
from codegen.plan.stages import layers_of, stage_of_layers
from codegen.runtime.install.model_checks import live_inventory

# Configs say what a number is only by its name. Every guess is checked on the model that it builds.
_LAYERS = re.compile(r"(^|_)(layers?|blocks)$|\.depth$")
_VOCABULARY = re.compile(r"vocab_size$")
_MLP = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|(^|\.)(d_ff|n_inner)$")
_HEAD = re.compile(r"head_dim|head_size|(^|\.)(d_kv|kv_channels)$")
_HIDDEN = re.compile(r"(^|\.)(hidden_size|d_model|n_embd|embed_dim|word_embed_proj_dim)$")
_WITH_HEADS = re.compile(r"rotary_dim$|lora_rank$")
_COUNT = re.compile(r"(^|[._])(n|num)_\w*(heads?|groups)$|_heads$")
_TOKEN = ("token_id", "token_index")
_NARROWEST_HEAD, _ALIGNMENT = 16, 8


@attrs.frozen
class Scaled:
    """A plan with its meta model. `layers` holds the original indices of each stack's layers."""

    plan: Plan
    model: nn.Module
    changes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    layers: Mapping[str, Sequence[int]] = attrs.field(factory=dict)

    def named(self, path: str) -> str:
        for stack, kept in self.layers.items():
            if place := _place(path, stack):
                return paths.join(stack, str(kept[place[0]]), place[1])
        return paths.shown(path)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(_flattened(self.plan.source.config))

    def numbers(self, pattern: re.Pattern[str]) -> dict[str, int]:
        return {k: v for k, v in self.settings.items() if type(v) is int and v > 0 and pattern.search(k)}

    @property
    def ranks(self) -> int:
        """Among which a width may be divided."""
        return math.prod(stage_sizes(self.plan).values())


Attempt = Callable[[Scaled], Scaled]


def shrink(scaled: Scaled) -> Scaled:
    if scaled.plan.source.factory:
        return attrs.evolve(scaled, notes=("a model from a factory has no config to shrink",))
    for depth in sorted(set(scaled.numbers(_LAYERS).values())):
        scaled = _first_faithful(scaled, "the number of layers", _layer_attempts(scaled, depth))
    for pattern, least in ((_VOCABULARY, 256), (_MLP, 64)):
        # Equal widths may have to stay equal, so they change together.
        for width in sorted(set(scaled.numbers(pattern).values())):
            keys = [key for key, value in scaled.numbers(pattern).items() if value == width]
            if (narrow := least + (width - least) % (_ALIGNMENT * scaled.ranks)) < width:
                attempt = functools.partial(_narrowed, changes=dict.fromkeys(keys, narrow))
                scaled = _first_faithful(scaled, ", ".join(keys), [attempt])
    return _first_faithful(scaled, "the hidden size and head width", _head_attempts(scaled))


def _first_faithful(scaled: Scaled, what: str, attempts: Sequence[Attempt]) -> Scaled:
    reason = ""
    for attempt in attempts:
        try:
            return attempt(scaled)
        except Exception as error:  # a model may refuse a config in any way
            reason = str(error) if isinstance(error, Unfaithful) else first_line(error)
    return attrs.evolve(scaled, notes=(*scaled.notes, f"{what} stayed at full size: {reason}")) if reason else scaled


def _layer_attempts(scaled: Scaled, depth: int) -> list[Attempt]:
    lists = [path for path, m in scaled.model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    stacks = [path for path in lists if not any(map(str.isdecimal, path.split(".")))]
    per_layer = {key: value for key, value in scaled.settings.items() if type(value) is list and len(value) == depth}
    sites = resolve(scaled.plan, live_inventory(scaled.model, scaled.plan))
    decisions: list[list[object]] = [[values[index] for values in per_layer.values()] for index in range(depth)]
    for path, site in sites.items():
        for stack in stacks:
            if place := _place(path, stack):
                decisions[place[0]].append((stack, place[1], site.entry, site.contract.injection))
            for parameter in site.parameters:  # an entry further out may place them
                if place := _place(paths.join(path, parameter.name), stack):
                    decisions[place[0]].append((stack, place[1], parameter.placements, parameter.summed))
    stages = stage_of_layers(scaled.plan)
    for path, layer in layers_of(scaled.plan).items():  # so every stage keeps a layer, and every split stays
        for stack in stacks:
            if place := _place(path, stack):
                decisions[place[0]].append((stack, place[1], stages.get(path), layer.uses, layer.leaves))
    kinds = [(decisions[index], _layer_kind(scaled.model, stacks, index)) for index in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})

    def keep(kept: Sequence[int], scaled: Scaled) -> Scaled:
        def rename(path: str) -> str | None:
            for stack in stacks:
                if place := _place(path, stack):
                    return paths.join(stack, str(kept.index(place[0])), place[1]) if place[0] in kept else None
            return path

        counts = {key: len(kept) for key, value in scaled.numbers(_LAYERS).items() if value == depth}
        lists = {key: [values[index] for index in kept] for key, values in per_layer.items()}
        small = _rebuilt(scaled, counts | lists, lambda _: with_layers(scaled.plan, scaled.model, rename))
        if any(_layer_kind(small.model, stacks, new) != kinds[old][1] for new, old in enumerate(kept)):
            raise Unfaithful("the layers would be of other kinds")
        which = f"kept layer{'s' * (len(kept) > 1)} {', '.join(map(str, kept))}"
        change = f"{', '.join(counts)} {depth} -> {len(kept)} ({which}{''.join(f'; {key} follows' for key in lists)})"
        layers = {**scaled.layers, **dict.fromkeys(stacks, kept)}
        return attrs.evolve(small, changes=(*scaled.changes, change), layers=layers)

    # Where a layer's kind follows from its index, all layers before it have to stay.
    choices = (firsts, list(range(firsts[-1] + 1)), list(range(firsts[-1] + 2)))
    return [functools.partial(keep, kept) for kept in choices if stacks and len(kept) < depth]


def _layer_kind(model: nn.Module, stacks: Sequence[str], index: int) -> list[object]:
    """Numbers are left out: many, such as the layer's index, differ without making another kind."""
    return [
        (
            name,
            type(module),
            [parameter.shape for parameter in module.parameters(recurse=False)],
            {k: v for k, v in vars(module).items() if isinstance(v, bool | str | None) and not k.startswith("_")},
        )
        for stack in stacks
        for name, module in model.get_submodule(f"{stack}.{index}").named_modules()
    ]


def _head_attempts(scaled: Scaled) -> list[Attempt]:
    """One divisor for all, since a hidden size is often the head count times the head width."""
    hidden, heads = scaled.numbers(_HIDDEN), scaled.numbers(_HEAD)
    widths = hidden | heads | scaled.numbers(_WITH_HEADS)
    count = max(scaled.numbers(_COUNT).values(), default=1)
    head_widths = list(heads.values()) or [width // count for width in hidden.values()]
    divisors = [
        divisor
        for divisor in range(min(head_widths, default=0) // _NARROWEST_HEAD, 1, -1)
        if all(width % (divisor * _ALIGNMENT) == 0 for width in head_widths)
        and all(width % divisor == 0 and (width - width // divisor) % scaled.ranks == 0 for width in widths.values())
    ]
    return [functools.partial(_narrowed, changes={k: v // d for k, v in widths.items()}) for d in divisors]


def _narrowed(scaled: Scaled, changes: Mapping[str, int]) -> Scaled:
    plan, settings = scaled.plan, scaled.settings
    if vocabulary := min((size for key, size in changes.items() if _VOCABULARY.search(key)), default=0):
        ids = {key: value for key, value in settings.items() if key.endswith(_TOKEN) and type(value) is int}
        changes = {**changes, **{key: value % vocabulary for key, value in ids.items() if value >= vocabulary}}
        inputs = {name: _with_vocabulary(name, spec, vocabulary) for name, spec in plan.source.inputs.items()}
        plan = attrs.evolve(plan, source=attrs.evolve(plan.source, inputs=inputs))
    small = _rebuilt(scaled, changes, lambda model: with_widths(plan, scaled.model, model))
    if _counts(small.model) != _counts(scaled.model):
        raise Unfaithful("a count of heads or groups would change")
    said = (f"{key} {settings[key]} -> {value}" for key, value in changes.items())
    return attrs.evolve(small, changes=(*scaled.changes, *said))


def _with_vocabulary(name: str, spec: ExampleInput, size: int) -> ExampleInput:
    if (spec.high or 0) < size or (spec.runs and not examples.is_text(name)):
        return spec
    runs = tuple((value % size if value and value > 0 else value, count) for value, count in spec.runs)
    return attrs.evolve(spec, low=0, high=size - 1, runs=runs)


def _rebuilt(scaled: Scaled, changes: Mapping[str, Any], carry: Callable[[nn.Module], Plan]) -> Scaled:
    config = _changed(scaled.plan.source.config, changes)
    with torch.device("meta"):
        model = build_recorded(attrs.evolve(scaled.plan.source, config=config)).model.eval()
    plan = carry(model)
    live = live_inventory(model, plan)
    source = attrs.evolve(
        plan.source,
        config=config,
        modules=dict(live.classes),  # type: ignore[arg-type]
        shapes=dict(live.shapes),  # type: ignore[arg-type]
        structure={},
        units={},
        attributes={},
        unreached={},
    )
    small = attrs.evolve(scaled, plan=attrs.evolve(plan, source=source, dataflow=(), replicated={}), model=model)
    # Some models cannot run without values at any size.
    if (failure := _failure(small)) and not _failure(scaled):
        raise Unfaithful(f"the model would not run: {failure}")
    return small


def _failure(scaled: Scaled) -> str:
    inputs = meta_inputs(Built(scaled.model), scaled.plan)
    try:
        with without_numbers(scaled.plan), torch.no_grad():
            examples.call(scaled.model, inputs)
    except Exception as error:
        return first_line(error)
    return ""


def _counts(model: nn.Module) -> dict[object, int]:
    attributes = ((path, key, value) for path, module in model.named_modules() for key, value in vars(module).items())
    return {(path, key): value for path, key, value in attributes if type(value) is int and _COUNT.search(key)}


def _place(path: str, stack: str) -> tuple[int, str] | None:
    """The index of the layer that holds this path, and the path within it."""
    index, _, rest = path.removeprefix(f"{stack}.").partition(".")
    return (int(index), rest) if path.startswith(f"{stack}.") and index.isdecimal() else None


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        key: _changed(value, changes, f"{prefix}{key}.")
        if isinstance(value, dict)
        else changes.get(prefix + key, value)
        for key, value in config.items()
    }
