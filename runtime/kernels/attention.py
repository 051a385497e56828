"""torch's fused attention kernels, called so that they give and take the log-sum-exp of each query's scores.

With that, the results for several blocks of keys can be merged. Tensors are [batch, heads, tokens, width], and a
*normaliser* is [batch, heads, tokens]. These operators are torch's private ones, so on a device each kernel has to
reproduce a small example before it is used.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from codegen.runtime.kernels.devices import acts_as

aten: Any = torch.ops.aten


@attrs.frozen
class Options:
    """`causal` is for equally many queries and keys, and `bias` is added to the scores."""

    scale: float
    causal: bool = False
    bias: Tensor | None = None


class Kernel(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """The output and the normaliser."""

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        """From the output's gradient, query, key, value and output, the gradients of query, key and value."""


def on_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def kernel_for(query: Tensor, key: Tensor, value: Tensor, with_bias: bool) -> Kernel | None:
    """The one that torch would choose."""
    if acts_as(query) == "cuda":  # one fused operator stands for all of a device's
        return _CPU
    if not on_device(query):
        return _CPU if (key.is_cpu or acts_as(key)) and key.shape[-1] == value.shape[-1] else None
    backend = torch._fused_sdp_choice(query, key, value, enable_gqa=query.shape[1] != key.shape[1])
    wanted: list[Any] = [] if with_bias or backend not in _BY_BACKEND else [_BY_BACKEND[backend]]
    wanted += [_EFFICIENT] * torch.backends.cuda.mem_efficient_sdp_enabled()  # it takes a bias, and fp32
    form = Form.of(query, key, value)
    return next((kernel for kernel in wanted if _is_right(kernel, form)), None)


@attrs.frozen
class Form:
    """All that decides whether a kernel takes some tensors."""

    device: torch.device
    dtype: torch.dtype
    widths: tuple[int, int]
    is_grouped: bool

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> "Form":
        return cls(query.device, query.dtype, (key.shape[3], value.shape[3]), query.shape[1] != key.shape[1])

    def is_reproduced(self, kernel: Kernel, seen: Tensor, options: Callable[[Tensor], Options]) -> bool:
        """Whether the kernel gives attention under the mask `seen`, for the options made from that mask's bias."""
        (batch, _, rows, columns), generator = seen.shape, torch.Generator().manual_seed(0)
        (width, value_width), groups = self.widths, 2 if self.is_grouped else 4
        shapes = (4, rows, value_width), (4, rows, width), (groups, columns, width), (groups, columns, value_width)
        exact = [torch.randn(batch, *shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes]
        given, bias = [each.to(self.device, self.dtype) for each in exact], torch.where(seen, 0.0, -torch.inf)
        want = _written_out(exact[0], exact[1], exact[2], exact[3], bias)
        try:
            chosen = attrs.evolve(options(bias.to(self.device, self.dtype)), scale=width**-0.5)
            output, normaliser = kernel.forward(given[1], given[2], given[3], chosen)
            got = [output, normaliser, *kernel.backward([*given, output], normaliser, chosen)]
            errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
            problem = "" if all(error < 0.03 for error in errors) else "its results differ"
        except (RuntimeError, TypeError) as error:
            problem = str(error).partition("\n")[0]
        if problem:
            warnings.warn(f"attention does without {type(kernel).__name__} for {self}: {problem}", stacklevel=1)
        return not problem


def _written_out(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> list[Tensor]:
    """The output, the normaliser and the gradients. Autograd may be switched off here."""
    copies, scale = query.shape[1] // key.shape[1], query.shape[3] ** -0.5
    key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    scores = query @ key.mT * scale + bias
    output = (weights := scores.softmax(3)) @ value
    grad_scores = scale * weights * (gradient @ value.mT - (gradient * output).sum(3, keepdim=True))
    shared = (each.unflatten(1, (-1, copies)).sum(2) for each in (grad_scores.mT @ query, weights.mT @ gradient))
    return [output, scores.logsumexp(3), grad_scores @ key, *shared]


@functools.cache
def _is_right(kernel: Kernel, form: Form) -> bool:
    everything = torch.ones(2, 1, 45, 77, dtype=torch.bool, device="cpu")
    cases: list[Any] = [(everything, lambda _: Options(1)), (everything[..., :45].tril(), lambda _: Options(1, True))]
    if kernel is _EFFICIENT:
        cases.append((everything.triu(), lambda bias: Options(1, bias=bias)))
    return all(form.is_reproduced(kernel, *case) for case in cases)


def by_token(tensor: Tensor) -> Tensor:
    """As [batch, tokens, heads, width] and contiguous, the layout that all CUDA kernels are tested with."""
    return tensor.transpose(1, 2).contiguous()


def no_dropout(like: Tensor) -> tuple[Tensor, Tensor]:
    """The random state that flash attention's backward takes, and does not read."""
    return like.new_empty(2, dtype=torch.uint64), like.new_empty(0)


class CpuAttention:
    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        output, normaliser = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, options.causal, attn_mask=options.bias, scale=options.scale
        )
        return output, normaliser

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        gradients: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, normaliser, 0.0, options.causal, attn_mask=options.bias, scale=options.scale
        )
        return gradients


class FlashAttention:
    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        lengths = None, None, query.shape[2], key.shape[2]
        output, normaliser, *_ = aten._flash_attention_forward(
            *map(by_token, (query, key, value)), *lengths, 0.0, options.causal, False, scale=options.scale
        )
        return output.transpose(1, 2), normaliser

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        given = *map(by_token, tensors), normaliser.contiguous(), None, None, tensors[1].shape[2], tensors[2].shape[2]
        gradients = aten._flash_attention_backward(
            *given, 0.0, options.causal, *no_dropout(normaliser), scale=options.scale
        )
        return [each.transpose(1, 2) for each in gradients]


class CudnnAttention:
    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        output, normaliser, *_ = aten._scaled_dot_product_cudnn_attention(
            *_laid_out((query, key, value)), None, True, 0.0, options.causal, scale=options.scale
        )
        return output, normaliser.view(output.shape[:3])

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        unread = normaliser.new_empty((), dtype=torch.long)
        given = *_laid_out(tensors), normaliser.contiguous()[..., None], unread, unread, None, None, None
        gradients: Sequence[Tensor] = aten._scaled_dot_product_cudnn_attention_backward(
            *given, tensors[1].shape[2], tensors[2].shape[2], 0.0, options.causal, scale=options.scale
        )
        return gradients


class EfficientAttention:
    """It knows no grouped queries, and aligns the rows of its normaliser to 32 and those of its bias to 16."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        given = *_laid_out(self._repeated((query, key, value))), self._bias(query, key, options)
        output, normaliser, *_ = aten._scaled_dot_product_efficient_attention(
            *given, True, 0.0, options.causal, scale=options.scale
        )
        return output, normaliser[..., : query.shape[2]]

    def backward(self, tensors: Sequence[Tensor], normaliser: Tensor, options: Options) -> Sequence[Tensor]:
        *inputs, output = _laid_out(self._repeated(tensors))
        padded = functional.pad(normaliser, (0, -normaliser.shape[2] % 32), value=torch.inf).contiguous()
        unread, wanted = torch.zeros((), dtype=torch.long, device="cpu"), [True, True, True, False]
        given = *inputs, self._bias(tensors[1], tensors[2], options), output, padded, unread, unread
        grad_query, *others, _ = aten._scaled_dot_product_efficient_attention_backward(
            *given, 0.0, wanted, options.causal, scale=options.scale
        )
        return [grad_query, *(each.unflatten(1, (tensors[2].shape[1], -1)).sum(2) for each in others)]

    def _repeated(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        heads = tensors[0].shape[1]
        return [t if t.shape[1] == heads else t.repeat_interleave(heads // t.shape[1], 1) for t in tensors]

    def _bias(self, query: Tensor, key: Tensor, options: Options) -> Tensor | None:
        if options.bias is None:
            return None
        columns = key.shape[2]
        padded = functional.pad(options.bias.expand(-1, -1, query.shape[2], columns), (0, -columns % 16))
        return padded.contiguous()[..., :columns].expand(*query.shape[:3], columns)


def _laid_out(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [by_token(tensor).transpose(1, 2) for tensor in tensors]


_CPU, _EFFICIENT = CpuAttention(), EfficientAttention()
_BY_BACKEND: dict[int, Kernel] = {
    SDPBackend.CUDNN_ATTENTION.value: CudnnAttention(),
    SDPBackend.FLASH_ATTENTION.value: FlashAttention(),
}
