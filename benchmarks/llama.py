"""The models that the benchmarks run."""

from typing import Any

import torch
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

RANKS = 2
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FULL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": 32_000}
_TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 512}
_SPLIT = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size")


def build(tiny: bool, parts: int = 1) -> Any:
    """The same fp32 weights in every process. With `parts`, a plain model of the size of one rank's share."""
    sizes = (_TINY if tiny else _FULL) | {"num_attention_heads": 8, "num_key_value_heads": 4}
    sizes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    sizes |= {name: sizes[name] // parts for name in _SPLIT}
    torch.manual_seed(0)
    # With no end-of-text token, `generate` always runs to its limit.
    return LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None, max_position_embeddings=32_768)).eval()


def smollm2(parts: int = 1) -> Any:
    """With `parts`, random weights in the shape of the largest share: its 3 KV heads do not divide evenly."""
    config = AutoConfig.from_pretrained(SMOLLM2)
    if parts == 1:
        model = LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    else:
        group = config.num_attention_heads // config.num_key_value_heads
        sizes = {name: -(-getattr(config, name) // parts) for name in _SPLIT}
        config.update(sizes | {"num_attention_heads": group * sizes["num_key_value_heads"]})
        model = LlamaForCausalLM(config).float()
    model.generation_config.eos_token_id = None
    return model.eval()


def token_ids(model: Any, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(1))
