"""torch's modules and autograd: replacing a parameter, compiling a model, and the backward pass."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from codegen.plan.errors import ShardError
from codegen.runtime.checkpoint.module_state import register_state_dict_hooks
from codegen.runtime.collectives.guarded_tensors import UNGUARDED, for_autograd_function, spec_on, starts_backward
from codegen.runtime.collectives.ownership import guard_tensors, replacing_tensors
from codegen.runtime.install.calls import call
from codegen.runtime.kernels.quantized import Quantized
from codegen.runtime.parallel.pipeline.chain import ORIGINS
from codegen.runtime.sharding.installation import installed, installed_modules
from codegen.runtime.sharding.lockstep import backward_as_call
from codegen.runtime.sharding.modules import setting
from codegen.runtime.sharding.parameters import shard_in_place
from codegen.runtime.sharding.spec import ShardSpec
from codegen.runtime.transport.cuda_graphs import release_compiled_graphs


def apply_to_tensors(original: Callable[..., Any], module: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
    if not installed(module):
        return original(module, fn, *args, **kwargs)
    with replacing_tensors(module), _applying_to_quantized(module, fn):
        return original(module, fn, *args, **kwargs)


@contextlib.contextmanager
def _applying_to_quantized(module: nn.Module, fn: Callable[[Any], Any]) -> Iterator[None]:
    """torch would swap a subclass for a new object, which it cannot while a graph or a compiled step holds it."""
    quantized: dict[str, Any] = {name: held for name, held in module._parameters.items() if isinstance(held, Quantized)}
    module._parameters.update(dict.fromkeys(quantized))
    try:
        yield
        for name, held in quantized.items():
            with torch.no_grad():
                changed = fn(held)
            if changed.is_meta:
                quantized[name] = nn.Parameter(changed, requires_grad=False)
            elif changed is not held:
                held.data = changed
    finally:
        module._parameters.update(quantized)


def register_parameter(module: nn.Module, attribute: str, parameter: nn.Parameter | None) -> None:
    """A parameter takes the place of a sharded one, or a sharded one is handed to a module of the script's own."""
    if parameter is None:
        return
    record, own = installed(module), spec_on(parameter)
    if record and (spec := record.specs.get(attribute)):
        if not own and parameter.shape == spec.shape:
            shard_in_place(parameter, spec)
        if parameter.shape != spec.local_shape:
            raise ShardError(
                f"{spec.name} is sharded, so its replacement must have the shape {list(spec.shape)}, not "
                f"{list(parameter.shape)}; change its size before freeze and install, or replace its whole module"
            )
    elif isinstance(own, ShardSpec):
        home = next((each for each in installed_modules() if any(own is spec for spec in each.specs.values())), None)
        if home is None:
            return
        record = home.installation.add(module, own.name.rpartition(".")[0], is_new=True)
        record.specs[attribute] = own
        register_state_dict_hooks(module)
    if record:
        module._parameters[attribute] = parameter
        guard_tensors(module)


def wrap_compiled(wrapper: nn.Module, name: str, inner: nn.Module | None) -> None:
    """A compiled graph cannot hold a call, so the module that `torch.compile` returns makes it."""
    record = installed(inner) if name == "_orig_mod" and inner is not None else None
    if record and record.installation.lockstep and "_call_impl" in vars(inner):
        vars(wrapper)["_call_impl"] = functools.partial(_call_compiled, wrapper)


def _call_compiled(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    record, work = wrapper._orig_mod._installed, functools.partial(nn.Module._call_impl, wrapper, *args, **kwargs)
    if torch.compiler.is_compiling() or record.installation.lockstep.is_inside():
        return work()
    return call(record, "calls", work, args, kwargs)


def shut_down(original: Callable[..., None], group: Any) -> None:
    release_compiled_graphs()
    original(group)


def function_arguments(original: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`Function.apply` passes its arguments through here, and never asks a tensor subclass."""
    if not UNGUARDED.keys().isdisjoint(map(type, args)):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        apply = next(frame for frame in frames if frame.f_globals["__package__"] != __package__)
        if apply.f_code.co_name == "apply" and apply.f_back:
            args = for_autograd_function(args, apply.f_back)
    return original(args)


def run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if ORIGINS and args[3:4] and args[3] and not any(each is origin for origin in ORIGINS.values() for each in args[3]):
        return _with_origins(functools.partial(run_backward, original, outputs), *args, **kwargs)
    if not starts_backward.get():
        return backward_as_call(functools.partial(original, outputs, *args, **kwargs), outputs)
    with torch._C._EnableTorchFunction(), setting(starts_backward, False):
        return run_backward(original, outputs, *args, **kwargs)


def _with_origins(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a pass that wants only some gradients. The engine would leave out transfers that another stage waits for."""
    (*leading, inputs), is_strict = args[:4], args[4:] == (False,)
    gradients = run(*leading, (*inputs, *ORIGINS.values()), *[True] * len(args[4:]), **kwargs)
    if is_strict and any(each is None for each in gradients[: len(inputs)]):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph")
    return gradients and gradients[: len(inputs)]
