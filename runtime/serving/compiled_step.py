"""`compile_decode`: `generate()` with a compiled step for each token after the prompt.

Greedy search and sampling run in our own loop. Whatever that loop does not cover runs in transformers', over a static
cache.
"""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from transformers import CompileConfig, GenerationMixin

from codegen.plan.errors import InstallError
from codegen.runtime.serving.fixed_cache import ALIGNMENT, can_fix
from codegen.runtime.serving.generation import cache_name
from codegen.runtime.serving.segments import OPTIONS, compile_in_segments
from codegen.runtime.serving.token_loop import TokenLoop, step
from codegen.runtime.sharding.installation import installed, record_of, require_installation
from codegen.runtime.sharding.modules import generates

logger = logging.getLogger("codegen")

_OWN_MODES = ("greedy_search", "sample")
_ONE_TOKEN_MODES = (*_OWN_MODES, "beam_search", "beam_sample")
_BETWEEN_TOKENS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_COUNTERS = ".*cumulative_length_int,.*max_cache_len"  # of a static sliding window; each value would get a graph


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
    if installation.pipeline:
        raise InstallError("a compiled decode step cannot hold several pipeline stages; compile each layer")
    if "cp" in installation.axes:
        raise InstallError("a compiled decode step needs a static cache, and under cp the ranks share a growing one")
    generators = [module for module in model.modules() if generates(module) and installed(module)]
    if not generators:
        raise InstallError(f"{type(model).__name__} has no transformers' generate(); use torch.compile on it")
    for module in generators:
        if not module._can_compile_fullgraph:
            raise InstallError(f"transformers does not support compiling {type(module).__name__} over a static cache")
    compilations: list[Compilation] = []
    for module in generators:
        record_of(module).decode_step = _Decoder(module, compilations)
    return compilations


class _Decoder:
    def __init__(self, model: Any, compilations: list[Compilation]) -> None:
        self._model, self._compilations = model, compilations

    def prepare_cache(
        self, prepare: Callable[[int], Any], config: Any, inputs: dict[str, Any], mode: Any, length: int
    ) -> None:
        """Chooses the loop. It changes `config`, which is this call's own copy."""
        given = inputs.get(cache_name(inputs))
        wanted = mode in _ONE_TOKEN_MODES and config.use_cache and not config.disable_compile
        if wanted and config.cache_implementation is None:
            prepare(length)
            if mode in _OWN_MODES and self._is_plain(config) and can_fix(inputs.get(cache_name(inputs))):
                config._runs_own_loop = True
                return
            if given is None:
                inputs.pop(cache_name(inputs), None)
                config.cache_implementation = "static"
                length += -length % ALIGNMENT  # a CUDA graph is recorded for each length
                vars(self._model).pop("_previous_max_cache_length", None)  # or one long request slows all later ones
        if wanted and (config.cache_implementation == "static" or (given is not None and given.is_compileable)):
            config.compile_config = CompileConfig()
            config.compile_config._compile_all_devices = True
        prepare(length)

    def loop(self, config: Any, streamer: Any) -> TokenLoop:
        return TokenLoop(self._model, functools.partial(self._timed, _compiled(step, False)), config, streamer)

    def compiled_call(self) -> Callable[..., Any]:
        """For transformers' loop."""
        compiled = _compiled(_call, self._model.device.type == "cuda")

        def call(**inputs: Any) -> Any:
            _free_length(inputs)
            with torch.compiler.config.patch(dynamic_sources=_COUNTERS):  # type: ignore[attr-defined]
                return self._timed(compiled, self._model, inputs)

        return call

    def _is_plain(self, config: Any) -> bool:
        """Whether nothing happens between two tokens that our loop does not know of."""
        methods = ((getattr(self._model, name), getattr(GenerationMixin, name)) for name in _BETWEEN_TOKENS)
        reports = config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states)
        usual = all(getattr(own, "__func__", None) is theirs for own, theirs in methods)
        return usual and not (reports or config.is_assistant)

    def _timed(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        (graphs, built), start = _counts(), time.perf_counter()
        with torch._dynamo.config.patch(specialize_float=True, skip_nnmodule_hook_guards=False):
            result = compiled(*arguments)
        if (now := _counts())[0] > graphs:
            self._compilations.append(Compilation(time.perf_counter() - start, now[0] - graphs, now[1] == built))
            logger.info("%s", self._compilations[-1])
        return result


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return nn.Module._call_impl(model, **inputs)  # `generate` is the call that the ranks have agreed on


@functools.cache
def _compiled(function: Callable[..., Any], with_cuda_graphs: bool) -> Callable[..., Any]:
    if with_cuda_graphs:
        return torch.compile(function, options={**OPTIONS, "triton.cudagraphs": True})
    return torch.compile(function, backend=compile_in_segments)


def _counts() -> tuple[int, int]:
    inductor = counters["inductor"]
    return counters["stats"]["unique_graphs"], inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]


def _free_length(inputs: dict[str, Any]) -> None:
    """One graph for caches of all lengths."""
    mask = inputs.get("attention_mask")
    for tensor in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
    cache = inputs.get(cache_name(inputs))
    if cache is not None and not vars(cache).get("_length_is_free"):
        cache._length_is_free = True
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
                if isinstance(tensor, Tensor) and tensor.dim() == 4:
                    torch._dynamo.maybe_mark_dynamic(tensor, 2)
