"""What install does for pipeline parallelism, once the other axes have sharded the model."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from codegen.plan import paths
from codegen.plan.errors import ShardError
from codegen.plan.stages import layers_of, stages_of_names
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.guarded_tensors import Guarded
from codegen.runtime.parallel.pipeline.gradients import Gradients
from codegen.runtime.parallel.pipeline.joint import Joint
from codegen.runtime.parallel.pipeline.layers import staged_record
from codegen.runtime.parallel.pipeline.staged import Staged, running, value_of
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, record_of
from codegen.runtime.sharding.modules import named_tensors, overridden
from codegen.runtime.sharding.parameters import shard_in_place
from codegen.runtime.sharding.recomputation import recomputing
from codegen.runtime.sharding.spec import ShardSpec
from codegen.runtime.sharding.split import Split


def apply_pipeline_parallel(model: nn.Module, installation: Installation) -> None:
    if (axis := installation.pipeline) is None:
        return
    layers, named = layers_of(installation.plan), stages_of_names(installation.plan)

    def stages_of(name: str) -> set[int]:
        return set().union(*(named.get(outer, ()) for outer in (name, *paths.ancestors(name))))

    for path, module in model.named_modules(remove_duplicate=False):
        record = record_of(module)
        record.layer = layers.get(path, record.layer)
        if next(module.parameters(), None) is not None:
            record.stages = tuple(sorted({*record.stages, *stages_of(path)}))
    held: dict[int, set[int]] = defaultdict(set)
    places: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for name, owner, attribute, tensor in named_tensors(model):
        if attribute not in owner._non_persistent_buffers_set:
            held[id(tensor)] |= stages_of(name)
            places[id(tensor)].append((owner, attribute))
    for key, stages in held.items():
        place_on_stages(places[key], stages, axis)
    for module in model.modules():
        if any(record_of(inner).stages for inner in module.modules()):
            vars(module)["_call_impl"] = functools.partial(_call, module)
    Gradients(model, axis).hooked()


def place_on_stages(places: list[tuple[nn.Module, str]], stages: Collection[int], axis: Axis) -> None:
    """For one tensor under all its names. The other ranks keep it with no rows. A scalar stays on all ranks."""
    owner, attribute = places[0]
    tensor: Tensor = getattr(owner, attribute)
    if not (stages and tensor.dim()):
        return
    ranks, rows = {stage % axis.size for stage in stages}, len(tensor)
    split = Split(0, rows, tuple(((0, rows),) if rank in ranks and rows else () for rank in range(axis.size)))
    before = record_of(owner).specs.get(attribute)
    name = before.name if before else paths.join(record_of(owner).path, attribute)
    if axis.rank not in ranks:
        shard_in_place(tensor, ShardSpec.of(tensor.detach()[:0], ((axis, split),)))
    spec = ShardSpec.of(tensor, (*(before.splits if before else ()), (axis, split)), name)
    for owner, attribute in places:
        record_of(owner).specs[attribute] = spec


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling():
        return _call_eagerly(module, args, kwargs)
    if module._installed.stages and Guarded.between_layers is None:  # type: ignore[union-attr]
        return type(module)._call_impl(module, *args, **kwargs)
    return _call_outside_graph(module, args, kwargs)


def _call_eagerly(module: nn.Module, args: Any, kwargs: Any) -> Any:
    record, forward = record_of(module), running.get()
    call = functools.partial(type(module)._call_impl, module)
    if forward is not None and forward.installation is not record.installation:
        args, kwargs = forward.for_another_model((args, kwargs))
        forward = None
    if forward is None and recomputing() and not record.stages:
        raise ShardError("an activation checkpoint cannot hold several pipeline stages; checkpoint each layer")
    if recomputing() if forward is None else forward.is_computing:
        # An activation checkpoint has kept the arguments as the code between layers had them.
        args, kwargs = map_tensors(value_of, (args, kwargs)) if forward is None else (args, kwargs)
        return call(*args, **kwargs)
    if forward is not None:
        return forward.call_layer(module, call, args, kwargs) if record.stages else call(*args, **kwargs)
    joint = Joint(record.installation, module)
    if record.stages:
        return joint.run(joint.call_layer, module, call, args, kwargs)
    # Inside the module's own hooks, which so get plain tensors.
    with overridden(
        [(module, "forward", functools.wraps(module.forward)(functools.partial(joint.run, module.forward)))]
    ):
        return call(*args, **kwargs)


_call_outside_graph = torch._disable_dynamo(_call_eagerly)


def apply_function(original: Callable[..., Any], function: type, /, *args: Any, **kwargs: Any) -> Any:
    """An autograd function never asks a tensor subclass, and would leave a staged tensor out of its graph."""
    forward = running.get()
    has_staged = any(isinstance(each, Staged) for each in args)
    is_checkpoint = function.__module__ == "torch.utils.checkpoint"
    if forward is None or forward.is_computing or (is_checkpoint and function.__name__ != "CheckpointFunction"):
        plain = map_tensors(value_of, args) if has_staged and not is_checkpoint else args
        return original(function, *plain, **kwargs)
    if is_checkpoint and (has_staged or _checkpointed_layer(args[0])):
        return _reentrant_checkpoint(forward, functools.partial(original, function), *args)
    if not has_staged and not any(map(forward.is_placed, args)):
        return original(function, *args, **kwargs)

    def apply(*given: Any, **options: Any) -> Any:
        return original(function, *given, **options)

    apply.__name__ = function.__name__
    return forward.operator(apply, args, kwargs)


def _checkpointed_layer(run: Any) -> nn.Module | None:
    inner = getattr(run, "func", run)
    module = getattr(inner, "__self__", inner)
    is_call = module is inner or inner.__name__ != "forward"
    return module if isinstance(module, nn.Module) and is_call and staged_record(module) else None


def _reentrant_checkpoint(forward: Any, apply: Callable[..., Any], run: Any, *args: Any) -> Any:
    """The checkpoint as a whole becomes the layer's event."""
    if (layer := _checkpointed_layer(run)) is None:
        raise ShardError("under pp, a reentrant checkpoint takes a layer itself; pass use_reentrant=False")
    inner = functools.partial(run.func, *run.args) if isinstance(run, functools.partial) else run

    def checkpointed(*given: Any, **keywords: Any) -> Any:
        return apply(functools.partial(inner, **keywords), *given)

    return forward.call_layer(layer, checkpointed, args, getattr(run, "keywords", {}))
