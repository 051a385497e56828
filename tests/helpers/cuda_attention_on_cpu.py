"""torch's CUDA attention operators, written out for the CPU from their schemas and meta kernels."""

import contextlib
import itertools
from collections import Counter
from unittest import mock

import torch
from torch.nn import functional

from codegen.runtime.kernels import attention, bands


def scores_of(query, key, scale, bias=None, left=-1, right=-1):
    """A window is aligned with the last query and the last key."""
    scores = query.float() @ key.float().repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale
    rows, columns = scores.shape[2:]
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
    hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
    return (scores if bias is None else scores + bias).masked_fill(hidden, -torch.inf)


def forward(query, key, value, *how):
    scores = scores_of(query, key, *how)
    output = scores.softmax(3) @ value.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return output.to(query.dtype), scores.logsumexp(3)


def backward(gradient, query, key, value, output, normaliser, scale, *how):
    weights, copies = (scores_of(query, key, scale, *how) - normaliser[..., None]).exp(), query.shape[1] // key.shape[1]
    gradient, keys, values = gradient.float(), *(each.float().repeat_interleave(copies, 1) for each in (key, value))
    grad_scores = scale * weights * (gradient @ values.mT - (gradient * output).sum(3, keepdim=True))
    shared = (
        each.unflatten(1, (-1, copies)).sum(2) for each in (grad_scores.mT @ query.float(), weights.mT @ gradient)
    )
    return [each.to(query.dtype) for each in (grad_scores @ keys, *shared)]


def sequences(tensors, of_queries, starts):
    """Flash attention's [batch, tokens, heads, width], or its [tokens, heads, width] with each sequence's start."""
    assert all(each.is_contiguous() and each.itemsize == 2 for each in tensors)
    if starts[0] is None:
        yield [each.transpose(1, 2) for each in tensors], None
        return
    assert starts[0].dtype == starts[1].dtype == torch.int32
    for rows, columns in zip(*(itertools.pairwise(each.tolist()) for each in starts), strict=True):
        spans = [slice(*rows) if is_query else slice(*columns) for is_query in of_queries]
        yield [each[None, span].transpose(1, 2) for each, span in zip(tensors, spans, strict=True)], spans[0]


def flash_settings(causal, scale, window_size_left=-1, window_size_right=-1):
    return scale, None, window_size_left, 0 if causal else window_size_right


def flash_forward(query, key, value, start_q, start_k, max_q, max_k, dropout, causal, debug, **options):
    how = flash_settings(causal, **options)
    parts = [forward(*each, *how) for each, _ in sequences((query, key, value), (1, 0, 0), (start_q, start_k))]
    assert all(len(output[0, 0]) <= max_q for output, _ in parts)
    output, normaliser = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    results = (output.transpose(1, 2), normaliser) if start_q is None else (output[0].transpose(0, 1), normaliser[0])
    return *(each.contiguous() for each in results), *[torch.empty(0)] * 3


def flash_backward(*given, **options):
    *tensors, normaliser, start_q, start_k, _, _, _, causal, _, _ = given
    assert normaliser.is_contiguous()
    parts = [
        backward(*each, normaliser if rows is None else normaliser[None, :, rows], *flash_settings(causal, **options))
        for each, rows in sequences(tensors, (1, 1, 0, 0, 1), (start_q, start_k))
    ]
    gradients = [torch.cat(each, 2).transpose(1, 2) for each in zip(*parts, strict=True)]
    return tuple(each if start_q is None else each[0] for each in gradients)


def cudnn_forward(query, key, value, bias, with_sums, dropout=0.0, causal=False, debug=False, *, scale):
    assert with_sums and min(query.shape[2], key.shape[2]) > 1 and query.itemsize == 2
    output, normaliser = forward(query, key, value, scale, bias, -1, 0 if causal else -1)
    return output, normaliser[..., None], *[torch.empty(0)] * 2, 0, 0, *[torch.empty(0)] * 3


def cudnn_backward(*given, scale):
    *tensors, normaliser = given[:6]
    assert normaliser.is_contiguous()
    return tuple(backward(*tensors, normaliser.squeeze(3), scale, None, -1, 0 if given[-1] else -1))


def efficient_forward(query, key, value, bias, with_sums, dropout=0.0, causal=False, *, scale):
    assert query.shape[1] == key.shape[1] and (bias is None or (bias.stride(2) % 16 == 0 and bias.dtype == query.dtype))
    output, normaliser = forward(query, key, value, scale, bias, -1, 0 if causal else -1)
    return output, functional.pad(normaliser, (0, -query.shape[2] % 32)), torch.empty(0), torch.empty(0)


def efficient_backward(gradient, query, key, value, bias, output, sums, _, __, dropout, wanted, causal=False, *, scale):
    assert sums.shape[2] % 32 == 0
    how = scale, bias, -1, 0 if causal else -1
    return *backward(gradient, query, key, value, output, sums[..., : query.shape[2]], *how), torch.empty(0)


OPERATORS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    "_scaled_dot_product_efficient_attention": efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
}


@contextlib.contextmanager
def cuda_attention(backend, **replaced):
    """Yields the count of each operator's calls."""
    calls = Counter()

    def counted(name, function):
        def run(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        return run

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(attention, "on_device", lambda _: True),
        mock.patch.object(torch, "_fused_sdp_choice", lambda *_, **__: backend.value),
    ):
        for name, function in (OPERATORS | replaced).items():
            library.impl(name, counted(name, function), "CPU")
        for module in (attention, bands):
            module._is_right.cache_clear()
        yield calls
