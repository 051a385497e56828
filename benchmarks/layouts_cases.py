"""The models and jobs on which `layouts` is compared with real runs.

The estimator was developed against TUNING. Nothing in it was changed to suit HELD_OUT.
"""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional


@attrs.frozen
class Case:
    """`model` is a config of transformers, or the name of a factory. `options` are those of `layouts`."""

    name: str
    model: dict[str, Any] | str
    options: str


def config_of(kind: str, width: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": kind, **sizes, "num_key_value_heads": kv_heads, "head_dim": width // heads, **others}


_LLAMA = config_of("llama", 384, 4, 6, 2, intermediate_size=1024, vocab_size=4096)
_MIXTRAL = config_of("mixtral", 256, 4, 4, 2, intermediate_size=512, vocab_size=2048, num_local_experts=4)
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_MIXTURE = config_of("qwen3_moe", 384, 3, 6, 2, **_EXPERTS, vocab_size=3000)
_TIED = config_of("qwen2", 448, 3, 7, 1, intermediate_size=1024, vocab_size=8000, tie_word_embeddings=True)
_PHI = config_of("phi3", 512, 8, 8, 8, intermediate_size=1024, vocab_size=6000, pad_token_id=0, eos_token_id=1)
_OLMOE = config_of("olmoe", 320, 4, 5, 5, intermediate_size=320, vocab_size=3500, num_experts=6, num_experts_per_tok=2)
_GEMMA = config_of("gemma2", 384, 4, 6, 3, intermediate_size=1280, vocab_size=7000)
_MISTRAL = config_of("mistral", 640, 6, 10, 2, intermediate_size=1792, vocab_size=5000)
_QWEN = config_of("qwen3", 576, 7, 9, 3, intermediate_size=1536, vocab_size=7500)
_OLMO = config_of("olmo2", 768, 5, 12, 4, intermediate_size=2048, vocab_size=4000, eos_token_id=1)
TUNING = (
    Case("llama", _LLAMA, "--train --batch 4 --tokens 192"),
    Case("llama, selective", _LLAMA, "--train --batch 4 --tokens 128 --checkpointing selective --micro-batch 1"),
    Case("llama, LoRA", _LLAMA, "--train --batch 2 --tokens 384 --lora 8 --pp 1 --cp 1"),
    Case("mixtral", _MIXTRAL, "--train --batch 4 --tokens 192"),
    Case("llama, serving", _LLAMA, "--serve --batch 8 --tokens 256"),
    Case("qwen3_moe", _MIXTURE, "--train --batch 6 --tokens 128"),
    Case("parallel blocks", "benchmarks.layouts_cases:parallel_blocks", "--train --batch 4 --tokens 192"),
    Case("qwen2, checkpointed", _TIED, "--train --batch 2 --tokens 256 --checkpointing full --no-loss-parallel"),
    Case("phi3, serving", _PHI, "--serve --batch 4 --tokens 384"),
    Case("olmoe", _OLMOE | {"eos_token_id": 1}, "--train --batch 4 --tokens 160 --loss-parallel"),
    Case("gated blocks", "benchmarks.layouts_cases:gated_blocks", "--train --batch 6 --tokens 128"),
    Case("gemma2, checkpointed", _GEMMA, "--train --batch 2 --tokens 224 --checkpointing full --no-sequence-parallel"),
    Case("mistral, serving", _MISTRAL, "--serve --batch 2 --tokens 320"),
    Case("qwen3, serving", _QWEN, "--serve --batch 2 --tokens 288"),
    Case("olmo2, serving", _OLMO, "--serve --batch 12 --tokens 96"),
)

_GRANITE = config_of("granitemoe", 352, 4, 4, 2, intermediate_size=384, vocab_size=4200, num_local_experts=6)
_STARCODER = config_of("starcoder2", 416, 5, 8, 2, intermediate_size=1664, vocab_size=9000, eos_token_id=1)
_COHERE = config_of("cohere", 704, 6, 11, 11, intermediate_size=1920, vocab_size=6500, eos_token_id=1)
_HELIUM = config_of("helium", 896, 4, 14, 2, intermediate_size=2560, vocab_size=5500)
_ARCEE = config_of("arcee", 320, 9, 4, 2, intermediate_size=1280, vocab_size=3000, bos_token_id=0, eos_token_id=1)
HELD_OUT = (
    Case("granitemoe", _GRANITE, "--train --batch 6 --tokens 112 --no-sequence-parallel"),
    Case("our own mixture", "benchmarks.layouts_cases:routed_blocks", "--train --batch 4 --tokens 208 --loss-parallel"),
    Case("starcoder2, checkpointed", _STARCODER, "--train --batch 4 --tokens 96 --checkpointing full"),
    Case("cohere, serving", _COHERE, "--serve --batch 2 --tokens 160"),
    Case("helium, serving", _HELIUM, "--serve --batch 10 --tokens 80"),
    Case("arcee, serving", _ARCEE, "--serve --batch 6 --tokens 200"),
)


class ParallelBlock(nn.Module):
    """Attention and an MLP side by side, on one norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))

    def forward(self, stream: Tensor) -> Tensor:
        normed = self.norm(stream)
        return stream + self.attention(normed) + self.mlp(normed)


class GatedBlock(nn.Module):
    """Attention and then a gated MLP, each with a norm after its sum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width), GatedMlp(width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, stream: Tensor) -> Tensor:
        stream = self.first_norm(stream + self.attention(stream))
        return self.second_norm(stream + self.mlp(stream))


class GatedMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, stream: Tensor) -> Tensor:
        gate, value = self.up(stream).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


class RoutedBlock(nn.Module):
    """Attention and then a mixture, which loops over its experts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.mixture = Attention(width), Mixture(width, 5)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.attention(self.first_norm(stream))
        return stream + self.mixture(self.second_norm(stream))


class Mixture(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(count)
        )

    def forward(self, stream: Tensor) -> Tensor:
        rows = stream.flatten(0, 1)
        scores, picked = self.router(rows).topk(2)
        weights, total = scores.softmax(1), torch.zeros_like(rows)
        for expert, mask in zip(self.experts, functional.one_hot(picked, len(self.experts)).unbind(2), strict=True):
            tokens, slots = mask.nonzero(as_tuple=True)
            total.index_add_(0, tokens, expert(rows[tokens]) * weights[tokens, slots, None])
        return total.view_as(stream)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, stream: Tensor) -> Tensor:
        heads = (part(stream).unflatten(-1, (-1, 64)).transpose(1, 2) for part in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Language(nn.Module):
    def __init__(self, block: type[nn.Module], width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        stream = self.embedding(input_ids)
        for block in self.blocks:
            stream = block(stream)
        return {"loss": functional.cross_entropy(self.head(self.norm(stream)).flatten(0, 1), labels.flatten())}


def _with_example(model: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    ids = torch.arange(24, device="cpu").view(2, 12)
    return model, {"input_ids": ids, "labels": ids}


def parallel_blocks() -> tuple[nn.Module, dict[str, Tensor]]:
    return _with_example(Language(ParallelBlock, 384, 5, 2500))


def gated_blocks() -> tuple[nn.Module, dict[str, Tensor]]:
    return _with_example(Language(GatedBlock, 320, 4, 4500))


def routed_blocks() -> tuple[nn.Module, dict[str, Tensor]]:
    return _with_example(Language(RoutedBlock, 256, 4, 3300))
