"""peft's LoRA on an installed model, whether it is added before install or after. peft itself is never imported."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.contracts import Port
from codegen.plan.errors import InstallError
from codegen.plan.placement import R
from codegen.plan.records import PP
from codegen.runtime.checkpoint.module_state import register_state_dict_hooks
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.full_tensors import FullView
from codegen.runtime.collectives.gradient_sums import ParameterSum
from codegen.runtime.collectives.ownership import guard_tensors, own
from codegen.runtime.install.calls import call_module
from codegen.runtime.integrations.peft_parameters import factor_splits
from codegen.runtime.kernels.quantized.tensor import Quantized
from codegen.runtime.parallel.pipeline.apply import place_on_stages
from codegen.runtime.sharding.installation import after_forward, before_forward, installation_of, installed, record_of
from codegen.runtime.sharding.modules import output_dim, overridden, owner_of
from codegen.runtime.sharding.parameters import shard_in_place, spec_of
from codegen.runtime.sharding.spec import ShardSpec, Splits

_BASE, _ORIGINAL = "base_layer", "original_module"
_LORA_LAYERS = ("Linear", "Embedding", "ParamWrapper")
_BLIND_INITS = (True, False, "gaussian", "orthogonal")  # the others read the base weight


@contextlib.contextmanager
def without_adapters(outer: Any) -> Iterator[nn.Module]:
    """Give the block the model without peft's wrappers, which is the one that a plan describes."""
    model = outer.get_base_model() if hasattr(type(outer), "get_base_model") else outer
    _refuse_prompts(vars(outer).get("_is_prompt_learning"))
    wrappers = _wrappers(model)
    for _, name, wrapper, _ in wrappers:
        if not (_is_lora(wrapper) or _keeps_copies(wrapper)) or getattr(wrapper, "lora_variant", None):
            raise InstallError(f"{name} has an adapter that is not plain LoRA; install before you add it")
    for parent, name, _, inner in reversed(wrappers):  # each of a module's parameters may have a wrapper of its own
        parent._modules[name] = parent._modules[name]._modules.get(_BASE, inner)  # type: ignore[union-attr]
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
    wrappers, copies = _wrappers(model), dict[Tensor, Tensor]()
    ties = _transposed_ties([parameter for _, _, wrapper, _ in wrappers for parameter in wrapper.parameters()])
    for _, _, wrapper, inner in wrappers:
        if _is_lora(wrapper):
            for adapter in wrapper.r:  # type: ignore[union-attr]
                _fit_lora(wrapper, adapter)
        elif _is_parallel(inner):
            _copy_again(wrapper, inner, copies)
    for source, target in ties:
        _tie_transposed(source, target)


def check_wrapper(wrapper: nn.Module, name: str, inner: nn.Module | None) -> None:
    """Runs as a wrapper takes hold of its layer, and so before it makes any parameter."""
    if name not in (_BASE, _ORIGINAL) or inner is None or not (record := installed(inner)):
        return
    # Trainable tokens only compute with the weight, from outside its boundary, and so they get it in full.
    is_outside = type(wrapper).__name__.startswith("TrainableTokens") and not (
        record.watched and record.watched.sees_shards
    )
    known = _is_lora(wrapper) or _keeps_copies(wrapper) or is_outside
    if type(wrapper).__module__.startswith("peft.") and not known and _is_parallel(inner):
        kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        raise InstallError(f"{record.path} is parallel, so it takes LoRA on a linear layer or an embedding, not {kind}")


def build_model(
    original: Callable[..., None], outer: nn.Module, model: nn.Module, peft_config: Any, *args: Any, **kwargs: Any
) -> None:
    _refuse_prompts(peft_config.is_prompt_learning and installation_of(model))
    original(outer, model, peft_config, *args, **kwargs)
    for wrapper in filter(_keeps_copies, model.modules()):  # the copies are there to be trained
        for weight in list(wrapper.get_submodule("modules_to_save").parameters()):
            _dequantize(weight, model.modules())


def update_layer(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """peft makes each adapter in full, as in one process, and it is then sharded."""
    if not _is_lora(wrapper) or not (record := installed(base := wrapper.get_base_layer())):
        return original(wrapper, *args, **kwargs)
    given = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
    if _is_parallel(base):
        variant, init = wrapper.resolve_lora_variant(config=given["config"]), given["config"].init_lora_weights
        if variant is not None or init not in _BLIND_INITS:
            what = type(variant).__name__ if variant else f"init_lora_weights={init!r}"
            raise InstallError(f"{record.path} is parallel, and {what} needs its full weight")
    for _, split in () if _is_on_parameter(wrapper) else _weight_splits(base):
        setattr(wrapper, "out_features" if split.dim == output_dim(base) else "in_features", split.extent)
    # With `ensure_weight_tying`, the head's factors are transposed views of the embedding's.
    adapter, tied = given["adapter_name"], kwargs.get("tied_adapter") or {}
    sources = {name: view._loan.shard if isinstance(view, FullView) else view.t() for name, view in tied.items()}
    if tied:
        kwargs["tied_adapter"] = {name: view.detach().clone() for name, view in tied.items()}
    original(wrapper, *args, **kwargs)
    _fit_lora(wrapper, adapter)
    for name, source in sources.items():
        _tie_transposed(source, getattr(wrapper, name)[adapter].weight)
    return None


def _transposed_ties(parameters: list[nn.Parameter]) -> list[tuple[Tensor, Tensor]]:
    first: dict[int, Tensor] = {}
    pairs = ((first.setdefault(p.data_ptr(), p), p) for p in parameters if p.dim() == 2 and p.data_ptr())
    return [(source, target) for source, target in pairs if source.stride()[::-1] == target.stride() != source.stride()]


def _tie_transposed(source: Tensor, target: Tensor) -> None:
    if source.shape[::-1] != target.shape:
        raise InstallError("the plan shards the embedding and the head differently, so their adapters cannot be tied")
    target.data = source.detach().t().copy_(target.detach())  # peft initialises the target last


def embed(original: Callable[..., Tensor], wrapper: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The first factor's rows for these tokens, from whichever ranks hold them."""
    tp = getattr(wrapper.get_base_layer(), "tp", None)
    if not isinstance(tp, Collectives) or tp.row_of_token is None:
        return original(wrapper, tokens, *args, **kwargs)
    rows, outside = tp.local_rows(tokens)
    with overridden(record_of(wrapper.get_base_layer()).inner_attributes):
        return tp.all_reduce(tp.zero_rows(original(wrapper, rows, *args, **kwargs), outside))


def add_weighted_adapter(original: Callable[..., None], tuner: nn.Module, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(tuner, *args, **kwargs)
    given.apply_defaults()
    is_sharded = any(record and record.specs for record in map(installed, tuner.modules()))
    if (kind := given.arguments["combination_type"]) not in ("cat", "linear") and is_sharded:
        raise InstallError(f"combination_type={kind!r} needs full adapters; use 'cat' or 'linear', or combine first")
    original(tuner, *args, **kwargs)


def _refuse_prompts(has_prompts: object) -> None:
    """Their parameters lie outside the plan, and a prefix reaches the heads through the cache, past every sum."""
    if has_prompts:
        raise InstallError("a parallel model takes LoRA, and no prompt or prefix tuning")


def _is_parallel(module: nn.Module, with_stages: bool = True) -> bool:
    records = list(filter(None, map(installed, module.modules())))
    specs = (spec for record in records for spec in record.specs.values())
    return any(r.own_site or r.rank_local for r in records) or any(with_stages or s.within_stage for s in specs)


def _weight_splits(layer: nn.Module) -> Splits:
    spec = spec_of(layer, "weight")
    return spec.within_stage.splits if spec and spec.within_stage else ()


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
    return type(wrapper).__module__ == "peft.tuners.lora.layer" and type(wrapper).__name__ in _LORA_LAYERS


def _is_on_parameter(wrapper: nn.Module) -> bool:
    return hasattr(wrapper, "parameter_name")


def _keeps_copies(wrapper: nn.Module) -> bool:
    return type(wrapper).__name__ == "ModulesToSaveWrapper"


def _fit_lora(wrapper: Any, adapter: str) -> None:
    """The factor on the side where the weight is sharded is sharded alike. The other has its gradient summed."""
    base = wrapper.get_base_layer()
    record, splits = record_of(base), _weight_splits(base)
    site, installation = record.own_site, record.installation
    collectives = {axis.name: Collectives(axis, paths.shown(record.path), wrapper) for axis in installation.own_axes}
    for path, module in wrapper.named_modules():
        installation.add(module, paths.join(f"{record.path}.adapter", path), is_adapter=True)
    if isinstance(_adapted_weight(wrapper), Quantized):
        vars(wrapper)["merge"] = functools.partial(_merge_in_floats, wrapper)
    if _is_on_parameter(wrapper):
        _fit_on_parameter(wrapper, adapter, collectives)
        return
    if any(axis.name != "tp" for axis, _ in splits) or (site and site.contract.injection):
        raise InstallError(f"{record.path} is an expert or an injection, which takes no adapter")
    if site and site.entry.holds_logits:
        raise InstallError(f"{record.path} keeps its logits sharded, so it takes no adapter; leave out loss_parallel")
    inner, outer = (
        tuple((axis, split.along(dim)) for axis, split in splits if (split.dim == output_dim(base)) == is_out)
        for dim, is_out in ((1, False), (0, True))
    )

    around = [each for _, each in installation.boundaries if base in each.module.modules() and each is not record]
    users = [record_of(wrapper)] * bool(site) + [each for each in around if each.rank_local or base in each.owned]

    def fit(owner: nn.Module, attribute: str, splits: Splits, rank_local: tuple[str, ...]) -> None:
        _fit_factor(wrapper, owner, attribute, splits, rank_local, collectives)
        for boundary in users:
            own(boundary, [owner])

    if isinstance(base, nn.Embedding):
        result = site.contract.outputs[0] if site and site.contract.lookup_axis else None
        if _is_parallel(base, False) and (result is None or result.summed or set(result.dst) != {R}):
            raise InstallError(
                f"{record.path}: an adapter needs this embedding replicated, or sharded by rows with a full result"
            )
        fit(wrapper.lora_embedding_A, adapter, inner, ())
        fit(wrapper.lora_embedding_B, adapter, (), ())
        return
    first, second = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
    if second.bias is not None and inner:
        raise InstallError(f"{record.path} gives a partial sum, which would count lora_bias on every rank")
    fit(first, "weight", inner, record.rank_local)
    for attribute, _ in second.named_parameters():
        fit(second, attribute, outer, record.rank_local)
    if site:  # the wrapper lies outside the boundary, so its branch has to cross too
        contract = site.contract
        entering = contract.inputs[0] if contract.inputs else contract.other_inputs
        leaving = contract.outputs[0] if contract.outputs else contract.other_outputs
        vars(wrapper)["_call_impl"] = functools.partial(call_module, type(wrapper)._call_impl, wrapper)
        engine = Engine({name: collectives[name] for name in contract.axes}, [entering, leaving])
        before_forward(first, functools.partial(_cross, engine, entering))
        after_forward(second, functools.partial(_cross, engine, leaving))


def _adapted_weight(wrapper: Any) -> Any:
    return wrapper.get_base_layer()._parameters.get(getattr(wrapper, "parameter_name", "weight"))


def _merge_in_floats(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Rounding the sum to the old codes would lose most of the adapter."""
    _dequantize(_adapted_weight(wrapper), (each.module for each in record_of(wrapper).installation.modules.values()))
    type(wrapper).merge(wrapper, *args, **kwargs)


def _dequantize(weight: Tensor, modules: Iterable[nn.Module]) -> None:
    """In each of these modules that holds it."""
    if isinstance(weight, Quantized):
        with torch.inference_mode(False):
            floats = nn.Parameter(weight.dequantized(), weight.requires_grad)
        for module in modules:
            for attribute in [name for name, held in module._parameters.items() if held is weight]:
                module._parameters[attribute] = floats
                guard_tensors(module)


def _fit_on_parameter(wrapper: Any, adapter: str, collectives: Mapping[str, Collectives]) -> None:
    """The factors have the sums of the weight, and one for each axis that shards the weight and not them."""
    base, weight = wrapper.get_base_layer(), wrapper.get_param()
    summed = {on_axis.axis.name for on_axis in getattr(weight, "_summed_over", ())}
    summed |= (
        {axis.name for axis in spec.axes if axis.name != PP}
        if (spec := spec_of(base, wrapper.parameter_name))
        else set()
    )
    for factor, splits in zip((wrapper.lora_A, wrapper.lora_B), factor_splits(wrapper, adapter), strict=True):
        _fit_factor(wrapper, factor[adapter], "weight", splits, tuple(summed), collectives)
        record_of(factor[adapter]).ignored_by = record_of(base).ignored_by


def _fit_factor(
    wrapper: nn.Module,
    owner: nn.Module,
    attribute: str,
    splits: Splits,
    rank_local: tuple[str, ...],
    collectives: Mapping[str, Collectives],
) -> None:
    parameter = owner._parameters[attribute]
    assert parameter is not None
    _agree(parameter, collectives)
    if splits:
        spec = record_of(owner).specs[attribute] = ShardSpec.of(
            parameter, splits, paths.join(record_of(owner).path, attribute)
        )
        shard_in_place(parameter, spec)
        register_state_dict_hooks(owner)
    summed = set(rank_local) - {axis.name for axis, _ in splits}
    summed |= {axis.name for axis, split in splits if split.has_copies}
    if summed:
        hook = ParameterSum(owner, attribute, [collectives[axis] for axis in sorted(summed)])
        for user in (wrapper, owner):  # FSDP may gather the factor only when that is called
            before_forward(user, hook)
    base = record_of(wrapper.get_base_layer())  # type: ignore[operator]
    if axis := base.installation.pipeline:
        place_on_stages([(owner, attribute)], base.stages, axis)
        register_state_dict_hooks(owner)
    guard_tensors(owner)


def _agree(parameter: Tensor, collectives: Mapping[str, Collectives]) -> None:
    """The first rank's values, as the ranks may have been seeded differently."""
    for on_axis in () if parameter.is_meta else collectives.values():
        value = parameter.detach()
        sizes = [len(value)] + [0] * (on_axis.size - 1)
        value.copy_(on_axis.gather(value[: sizes[on_axis.rank]], 0, sizes))


def _cross(engine: Engine, port: Port, _: nn.Module, args: tuple[Tensor], result: Tensor | None = None) -> Any:
    """A hook for a factor's input, or its result."""
    return engine.cross(args if result is None else result, port)


def _copy_again(wrapper: Any, installed: nn.Module, copies: dict[Tensor, Tensor]) -> None:
    """`modules_to_save` holds copies of a module, which were made before it was sharded. `copies` keeps ties."""
    for adapter, full in list(wrapper.modules_to_save.items()):
        fitted = wrapper.modules_to_save[adapter] = copy.deepcopy(installed)
        fitted.load_state_dict(full.state_dict())
        for name, parameter in full.named_parameters():
            own = fitted.get_parameter(name).requires_grad_(parameter.requires_grad)
            if copies.setdefault(parameter, own) is not own:
                setattr(*owner_of(fitted, name), copies[parameter])
