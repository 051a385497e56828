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


def _config(kind: str, width: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": kind, **sizes, "num_key_value_heads": kv_heads, "head_dim": width // heads, **others}


_LLAMA = _config("llama", 512, 6, 8, 4, intermediate_size=1408, vocab_size=4096)
_MIXTRAL = _config("mixtral", 384, 4, 6, 2, intermediate_size=768, vocab_size=2048, num_local_experts=4)
TUNING = (
    Case("llama", _LLAMA, "--train --batch 4 --tokens 256"),
    Case("llama, selective", _LLAMA, "--train --batch 4 --tokens 256 --checkpointing selective --micro-batch 1"),
    Case("llama, LoRA", _LLAMA, "--train --batch 2 --tokens 512 --lora 8 --pp 1 --cp 1"),
    Case("mixtral", _MIXTRAL, "--train --batch 4 --tokens 256"),
    Case("llama, serving", _LLAMA, "--serve --batch 8 --tokens 256 --cp 1"),
)

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
_MIXTURE = _config("qwen3_moe", 384, 4, 6, 2, **_EXPERTS, vocab_size=3000)
_TIED = _config("qwen2", 448, 5, 7, 1, intermediate_size=1536, vocab_size=12_000, tie_word_embeddings=True)
_PHI = _config("phi3", 512, 8, 8, 8, intermediate_size=1024, vocab_size=6000, pad_token_id=0, eos_token_id=1)
HELD_OUT = (
    Case("qwen3_moe", _MIXTURE, "--train --batch 8 --tokens 128"),
    Case("our own", "benchmarks.layouts_cases:parallel_blocks", "--train --batch 4 --tokens 256"),
    Case("qwen2, checkpointed", _TIED, "--train --batch 2 --tokens 384 --checkpointing full --no-loss-parallel"),
    Case("phi3, serving", _PHI, "--serve --batch 4 --tokens 384 --cp 1"),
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


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, stream: Tensor) -> Tensor:
        heads = (part(stream).unflatten(-1, (-1, 64)).transpose(1, 2) for part in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ParallelBlocks(nn.Module):
    def __init__(self, width: int = 512, depth: int = 6, vocabulary: int = 2500) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(ParallelBlock(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        stream = self.embedding(input_ids)
        for block in self.blocks:
            stream = block(stream)
        return {"loss": functional.cross_entropy(self.head(self.norm(stream)).flatten(0, 1), labels.flatten())}


def parallel_blocks() -> tuple[nn.Module, dict[str, Tensor]]:
    ids = torch.arange(24, device="cpu").view(2, 12)
    return ParallelBlocks(), {"input_ids": ids, "labels": ids}
