"""The models of the GPU benchmarks. With `parts`, each is a plain model of the size of one rank's work."""

from typing import Any

import attrs
import torch
from transformers import AutoConfig, AutoModelForCausalLM

_LLAMA_8B = {"hidden_size": 4096, "head_dim": 128, "num_hidden_layers": 32, "max_position_embeddings": 131_072}
_SHARDED = {"intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
_MIXTURE = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
_NARROWED = ("hidden_size", "head_dim", "intermediate_size", "moe_intermediate_size", "vocab_size")


@attrs.frozen
class Models:
    """With `tiny`, widths and lengths are a sixteenth, and there are two layers."""

    device: str
    tiny: bool = False

    def llama(self, parts: int = 1, **changes: int) -> Any:
        return self._build("llama", _LLAMA_8B | {name: size // parts for name, size in _SHARDED.items()} | changes)

    def mixture(self, parts: int = 1) -> Any:
        """Its share of the experts and of their work, and all of the attention."""
        experts = {"num_experts": 128 // parts, "num_experts_per_tok": 8 // parts, "moe_intermediate_size": 768}
        return self._build("qwen3_moe", _MIXTURE | experts | {"num_hidden_layers": 4, "vocab_size": 1024})

    def tokens(self, length: int) -> torch.Tensor:
        return torch.randint(3, 60, (1, length // 16 if self.tiny else length), device=self.device)

    def _build(self, kind: str, sizes: dict[str, int]) -> Any:
        if self.tiny:
            sizes |= {name: sizes[name] // 16 for name in _NARROWED if name in sizes} | {"num_hidden_layers": 2}
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16).eval()
