"""peft's LoRA on an installed model, whether it is added before install or after. peft itself is never imported."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.plan.contracts import Port
from codegen.plan.errors import InstallError
from codegen.plan.placement import R
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.gradient_sums import ParameterSum
from codegen.runtime.integrations.saving import is_peft_model
from codegen.runtime.sharding import parameters as shards
from codegen.runtime.sharding.installation import Place, place_of
from codegen.runtime.sharding.modules import named_tensors
from codegen.runtime.sharding.split import Cuts
from codegen.runtime.training.randomness import output_dim

_BASE, _ORIGINAL = "base_layer", "original_module"
_BLIND_INITS = (True, False, "gaussian", "orthogonal")  # the others read the base weight


@functools.cache
def watch_for_adapters() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    nn.modules.module.register_module_module_registration_hook(_on_peft_model)


@contextlib.contextmanager
def without_adapters(outer: Any) -> Iterator[nn.Module]:
    """Give the block the model without peft's wrappers, which is the one that a plan describes."""
    model = outer.get_base_model() if hasattr(type(outer), "get_base_model") else outer
    _refuse_prompts(outer)
    wrappers = _wrappers(model)
    for _, name, wrapper, _ in wrappers:
        if not (_is_lora(wrapper) or _keeps_copies(wrapper)) or getattr(wrapper, "lora_variant", None):
            raise InstallError(f"{name} has an adapter that is not plain LoRA; install before you add it")
    for parent, name, _, inner in wrappers:
        parent._modules[name] = inner
    try:
        yield model
    finally:
        for parent, name, wrapper, _ in wrappers:
            parent._modules[name] = wrapper


@contextlib.contextmanager
def set_aside(outer: Any) -> Iterator[nn.Module]:
    """As `without_adapters`, and then fit them to whatever the block has installed."""
    with without_adapters(outer) as model:
        yield model
    if model is not outer:
        outer.base_model = outer.base_model  # the hooks that notice peft see it take hold of an installed model
    for _, _, wrapper, inner in _wrappers(model):
        if _is_lora(wrapper):
            wrapper.update_layer = _UpdateLayer(wrapper)  # type: ignore[assignment]
            for adapter in wrapper.r:  # type: ignore[union-attr]
                _fit_lora(wrapper, adapter)
        elif _is_touched(inner):
            _copy_again(wrapper, inner)


def _wrappers(model: nn.Module) -> list[tuple[nn.Module, str, nn.Module, nn.Module]]:
    """Each after its parent and its name there, and before the layer that it wraps."""
    return [
        (parent, name, child, inner)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and type(child).__module__.startswith("peft.")
        if (inner := child._modules.get(_BASE, child._modules.get(_ORIGINAL))) is not None
    ]


def _is_lora(wrapper: nn.Module) -> bool:
    return type(wrapper).__module__ == "peft.tuners.lora.layer" and type(wrapper).__name__ in ("Linear", "Embedding")


def _keeps_copies(wrapper: nn.Module) -> bool:
    return type(wrapper).__name__ == "ModulesToSaveWrapper"


def _is_touched(module: nn.Module) -> bool:
    places = filter(None, map(place_of, module.modules()))
    return any(place.own_site or place.rank_local for place in places) or _is_cut(module)


def _is_cut(module: nn.Module) -> bool:
    return any(shards.cuts_of(owner, attribute) for _, owner, attribute, _ in named_tensors(module))


def _on_wrapping(wrapper: nn.Module, name: str, inner: nn.Module | None) -> None:
    """Runs as a wrapper takes hold of its layer, and so before it makes any parameter."""
    if name not in (_BASE, _ORIGINAL) or not (place := place_of(inner)) or inner is None:
        return
    if _is_lora(wrapper):
        vars(wrapper)["update_layer"] = _UpdateLayer(wrapper)
    elif type(wrapper).__module__.startswith("peft.") and not _keeps_copies(wrapper) and _is_touched(inner):
        kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        raise InstallError(f"{place.path} is parallel, so it takes LoRA on a linear layer or an embedding, not {kind}")


def _on_peft_model(outer: nn.Module, name: str, inner: nn.Module | None) -> None:
    if name == "base_model" and inner is not None and is_peft_model(outer) and any(map(place_of, inner.modules())):
        _refuse_prompts(outer)
        if hasattr(type(inner), "add_weighted_adapter"):
            vars(inner)["add_weighted_adapter"] = functools.partial(_combine, inner)


def _refuse_prompts(outer: nn.Module) -> None:
    """Their parameters lie outside the plan, and a prefix reaches the heads through the cache, past every sum."""
    if vars(outer).get("_is_prompt_learning"):
        raise InstallError("a parallel model takes LoRA, and no prompt or prefix tuning")


def _combine(tuner: Any, *args: Any, **kwargs: Any) -> None:
    combine = type(tuner).add_weighted_adapter
    given = inspect.signature(combine).bind(tuner, *args, **kwargs)
    given.apply_defaults()
    if (kind := given.arguments["combination_type"]) not in ("cat", "linear") and _is_cut(tuner):
        raise InstallError(f"combination_type={kind!r} needs whole adapters; use 'cat' or 'linear', or combine first")
    combine(tuner, *args, **kwargs)


class _UpdateLayer:
    """peft makes each adapter whole, as in one process, and it is then cut."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        wrapper, update = self._wrapper, type(self._wrapper).update_layer
        given = inspect.signature(update).bind(wrapper, *args, **kwargs).arguments
        base, config = wrapper.get_base_layer(), given["config"]
        if _is_touched(base):
            variant = wrapper.resolve_lora_variant(config=config)
            if variant is not None or config.init_lora_weights not in _BLIND_INITS:
                what = type(variant).__name__ if variant else f"init_lora_weights={config.init_lora_weights!r}"
                raise InstallError(f"{_place(base).path} is parallel, and {what} needs its whole weight")
        for pieces, _ in shards.cuts_of(base, "weight"):
            setattr(wrapper, "out_features" if pieces.dim == output_dim(base) else "in_features", pieces.extent)
        update(wrapper, *args, **kwargs)
        _fit_lora(wrapper, given["adapter_name"])


def _place(module: nn.Module) -> Place:
    place = place_of(module)
    assert place is not None
    return place


def _fit_lora(wrapper: Any, adapter: str) -> None:
    """The factor on the side where the weight is cut is cut alike. The other is whole, and its gradient is summed."""
    base = wrapper.get_base_layer()
    place, cuts = _place(base), shards.cuts_of(base, "weight")
    site, collectives = place.own_site, place.open(wrapper)
    if any(on_axis.wire.axis.name != "tp" for _, on_axis in cuts) or (site and site.contract.injection):
        raise InstallError(f"{place.path} is an expert or an injection, which takes no adapter")
    if site and site.entry.holds_logits:
        raise InstallError(f"{place.path} keeps its logits sharded, so it takes no adapter; leave out loss_parallel")
    inner, outer = (
        tuple((attrs.evolve(pieces, dim=dim), c) for pieces, c in cuts if (pieces.dim == output_dim(base)) == is_out)
        for dim, is_out in ((1, False), (0, True))
    )

    def fit(owner: nn.Module, attribute: str, cuts: Cuts, rank_local: tuple[str, ...]) -> None:
        parameter = owner._parameters[attribute]
        assert parameter is not None
        _agree(parameter, collectives)
        if cuts:
            shards.remember(owner, attribute, cuts)
            shards.shrink(parameter, cuts, release=True)
        summed = set(rank_local) - ({"tp"} if cuts else set())
        summed |= {"tp" for pieces, _ in cuts if sum(pieces.sizes) > pieces.extent}
        if summed:
            hook = ParameterSum(owner, attribute, [collectives[axis] for axis in sorted(summed)])
            for user in (wrapper, owner):  # FSDP may gather the factor only when that is called
                user.register_forward_pre_hook(hook)

    if isinstance(base, nn.Embedding):
        if _is_touched(base) and not (site and site.contract.lookup_axis and _gives_whole(site.contract.outputs[0])):
            raise InstallError(
                f"{place.path}: an adapter needs this embedding whole, or cut by rows with a whole result"
            )
        fit(wrapper.lora_embedding_A, adapter, inner, ())
        fit(wrapper.lora_embedding_B, adapter, (), ())
        if inner:
            wrapper._embed = _Lookup(wrapper)
        return
    first, second = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
    if second.bias is not None and inner:
        raise InstallError(f"{place.path} gives a partial sum, which would count lora_bias on every rank")
    fit(first, "weight", inner, place.rank_local)
    for attribute, _ in second.named_parameters():
        fit(second, attribute, outer, place.rank_local)
    if site:  # the wrapper lies outside the boundary, so its branch has to cross too
        contract = site.contract
        entering = contract.inputs[0] if contract.inputs else contract.other_inputs
        leaving = contract.outputs[0] if contract.outputs else contract.other_outputs
        first.register_forward_pre_hook(_Crossing(entering, collectives).before)
        second.register_forward_hook(_Crossing(leaving, collectives).after)


def _gives_whole(port: Port) -> bool:
    return not port.summed and all(placement == R for placement in port.dst)


def _agree(parameter: Tensor, collectives: Mapping[str, Collectives]) -> None:
    """The first rank's values, as the ranks may have been seeded differently."""
    for on_axis in () if parameter.is_meta else collectives.values():
        value = parameter.detach()
        sizes = [len(value)] + [0] * (on_axis.size - 1)
        value.copy_(on_axis.gather(value[: sizes[on_axis.rank]], 0, sizes))


class _Crossing:
    def __init__(self, port: Port, collectives: Mapping[str, Collectives]) -> None:
        self._port, self._engine = port, Engine(collectives, [port])

    def before(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        return (self._engine.cross(args[0], self._port),)

    def after(self, _: nn.Module, args: object, result: Tensor) -> Tensor:
        return self._engine.cross(result, self._port)


class _Lookup:
    """The first factor's rows for these tokens, from whichever ranks hold them."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __call__(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tp = self._wrapper.get_base_layer().tp
        rows, outside = tp.local_rows(tokens)
        found = type(self._wrapper)._embed(self._wrapper, rows, *args, **kwargs)
        return tp.all_reduce(tp.zero_rows(found, outside))


def _copy_again(wrapper: Any, installed: nn.Module) -> None:
    """`modules_to_save` holds copies of a module, which were made while it was whole."""
    for adapter, whole in list(wrapper.modules_to_save.items()):
        fitted = wrapper.modules_to_save[adapter] = copy.deepcopy(installed)
        fitted.load_state_dict(whole.state_dict())
        for name, parameter in whole.named_parameters():
            fitted.get_parameter(name).requires_grad_(parameter.requires_grad)
