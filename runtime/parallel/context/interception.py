"""Takes over a module's call of its attention function, and spells out what that call asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from codegen.plan.context import SDPA
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.sharding.attributes import LocalView
from codegen.runtime.sharding.modules import overridden

# From query, key and value as [batch, heads, tokens, width] to [batch, tokens, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, Terms], Tensor]

IMPLEMENTATIONS = ("eager", "sdpa")
_REGISTERED = "context_parallel"


def implementation_of(module: Any) -> str:
    return module.config._attn_implementation or "eager"


class Counted:
    def __init__(self, attend: Attend) -> None:
        self._attend, self.count = attend, 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        self.count += 1
        cast = not query.is_meta and torch.is_autocast_enabled(query.device.type)
        dtype = torch.get_autocast_dtype(query.device.type) if cast else value.dtype
        return self._attend(query.to(dtype), key.to(dtype), value.to(dtype), terms)


@contextlib.contextmanager
def intercepted(module: nn.Module, calls: str | None, attend: Attend) -> Iterator[Counted]:
    """`calls` is the injection's keyword: torch's function, or by default transformers' attention interface."""
    counted = Counted(attend)
    with _TorchCalls(counted) if calls == SDPA else _interface_calls(module, counted):
        yield counted


def interface_terms(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> Terms:
    """What transformers' function of this name computes. Both find windows and documents in the mask alone."""
    mask, causal = attention_mask, False
    if implementation == "sdpa":
        if softcap is not None:
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            # Some versions refuse it, and the others ignore it.
            sdpa_attention_forward(module, query[:, :, :1], key[:, :, :1], value[:, :, :1], None, softcap=softcap)
        softcap = s_aux = None
        causal = mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    elif mask is not None and mask.dtype == torch.bool:
        mask = mask.to(query.dtype)  # eager adds whatever it is given
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = position_bias.where(mask, torch.finfo(position_bias.dtype).min)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    return Terms(query.shape[-1] ** -0.5 if scaling is None else scaling, causal, _in_4d(mask), softcap, s_aux, dropout)


def register() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_REGISTERED, _interface)


def _interface_calls(module: Any, attend: Attend) -> contextlib.AbstractContextManager[None]:
    """Only this module sees another implementation, so the model builds its masks as ever."""
    if not torch.compiler.is_compiling():
        register()
    view: Any = LocalView(module.config)
    view._attn_implementation, view.taken_over = _REGISTERED, (implementation_of(module), attend)
    return overridden([(module, "config", view)])


def _interface(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    implementation, attend = module.config.taken_over
    terms = interface_terms(implementation, module, query, key, value, *args, **kwargs)
    return attend(query, key, value, terms), None


class _TorchCalls(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._sdpa if func is functional.scaled_dot_product_attention else func)(*args, **kwargs or {})

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        terms = Terms(scale, is_causal, _in_4d(attn_mask), dropout=dropout_p)
        return self._attend(query, key, value, terms).transpose(1, 2)


def _in_4d(mask: Tensor | None) -> Tensor | None:
    return mask if mask is None or mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
