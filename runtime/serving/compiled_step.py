"""`generate()` over a static cache, with one compiled call for each token after the prompt."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

from codegen.plan.errors import InstallError
from codegen.runtime.collectives.communicator import original_errors
from codegen.runtime.kernels.decode import OPTIONS, compile_for_cpu
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import installed, record_of, require_installation
from codegen.runtime.sharding.modules import generates

logger = logging.getLogger("codegen")

_CACHE_NAMES = ("cache", "past_key_values")
_ONE_TOKEN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_COUNTERS = ".*cumulative_length_int,.*max_cache_len"  # of a sliding window; each value would get a graph
_LENGTH_STEP = 64  # a CUDA graph is recorded for each length


@attrs.frozen
class Compilation:
    """With `cached`, the kernels came from disk, and `seconds` went into tracing the model."""

    seconds: float
    graphs: int
    cached: bool

    def __str__(self) -> str:
        kernels = "from the cache" if self.cached else "built"
        return f"compiled the decode step in {self.seconds:.1f} s: {self.graphs} graph(s), kernels {kernels}"


def compile_decode(model: nn.Module) -> list[Compilation]:
    installation = require_installation(model)
    if "cp" in installation.axes:
        raise InstallError("a compiled decode step needs a static cache, and under cp the ranks share a growing one")
    if installation.plan.parallel_dims.sequence_parallel:
        raise InstallError("a compiled decode step has one token, which it cannot shard; leave out sequence_parallel")
    generators = [module for module in model.modules() if generates(module) and installed(module)]
    if not generators:
        raise InstallError(f"{type(model).__name__} has no transformers' generate(); use torch.compile on it")
    for module in generators:
        if not module._can_compile_fullgraph:
            raise InstallError(f"transformers does not support compiling {type(module).__name__} over a static cache")
    compilations: list[Compilation] = []
    for module in generators:
        record_of(module).decode_step = _Decoder(module, installation.all_axes, compilations)
    return compilations


class _Decoder:
    def __init__(self, model: Any, axes: list[Axis], compilations: list[Compilation]) -> None:
        self._model, self._axes, self._compilations = model, axes, compilations

    def prepare_cache(self, config: Any, inputs: dict[str, Any], mode: Any, length: int) -> int:
        """Changes `config`, which is this call's own copy. Returns the length for the cache."""
        from transformers import CompileConfig

        given = [inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None]
        wanted = mode in _ONE_TOKEN_MODES and config.use_cache and not config.disable_compile
        if wanted and not given and config.cache_implementation is None:
            config.cache_implementation = "static"
            length += -length % _LENGTH_STEP
            vars(self._model).pop("_previous_max_cache_length", None)  # or one long request slows all later ones
        static = config.cache_implementation == "static" or any(cache.is_compileable for cache in given)
        if wanted and static:
            config.compile_config = CompileConfig()
            config.compile_config._compile_all_devices = True
        return length

    def compiled_call(self) -> Callable[..., Any]:
        routes = [route for axis in self._axes for route in axis.transport.routes]
        # A CUDA graph replays only kernels, so it would skip a collective that passes through the host.
        replayable = all(route.transport == "nccl" for route in routes)
        return functools.partial(self._step, _compiled(self._model.device.type, replayable))

    def _step(self, compiled: Callable[..., Any], **inputs: Any) -> Any:
        _free_length(inputs)
        (graphs, built), start = _counts(), time.perf_counter()
        with torch.compiler.config.patch(dynamic_sources=_COUNTERS), original_errors():  # type: ignore[attr-defined]
            result = compiled(self._model, inputs)
        if (now := _counts())[0] > graphs:
            self._compilations.append(Compilation(time.perf_counter() - start, now[0] - graphs, now[1] == built))
            logger.info("%s", self._compilations[-1])
        return result


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return nn.Module._call_impl(model, **inputs)  # `generate` is the call that the ranks have agreed on


@functools.cache
def _compiled(device_type: str, replayable: bool) -> Callable[..., Any]:
    if device_type == "cpu":
        return torch.compile(_call, backend=compile_for_cpu)
    return torch.compile(_call, options={**OPTIONS, "triton.cudagraphs": replayable})


def _counts() -> tuple[int, int]:
    inductor = counters["inductor"]
    return counters["stats"]["unique_graphs"], inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]


def _free_length(inputs: dict[str, Any]) -> None:
    """One graph for caches of all lengths."""
    mask = inputs.get("attention_mask")
    for tensor in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
    for cache in filter(None, map(inputs.get, _CACHE_NAMES)):
        if not vars(cache).get("_length_is_free"):
            cache._length_is_free = True
            for layer in cache.layers:
                for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
                    if isinstance(tensor, Tensor) and tensor.dim() == 4:
                        torch._dynamo.maybe_mark_dynamic(tensor, 2)
