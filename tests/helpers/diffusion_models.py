"""Tiny diffusers transformers, each with a batch."""

import torch
from equality import perturbed


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 24, "pooled_projection_dim": 20}
    model = FluxTransformer2DModel(in_channels=8, num_layers=2, num_single_layers=2, axes_dims_rope=(4, 6, 6), **sizes)
    return model, {
        "hidden_states": torch.randn(2, 15, 8),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "pooled_projections": torch.randn(2, 20),
        "timestep": torch.tensor([0.2, 0.7]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(3.0), torch.arange(5.0)),
        "txt_ids": torch.zeros(7, 3),
    }


def sd3():
    from diffusers import SD3Transformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 24, "pooled_projection_dim": 20}
    model = SD3Transformer2DModel(
        sample_size=16, in_channels=4, out_channels=4, num_layers=3, caption_projection_dim=64, **sizes
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 6, 10),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "pooled_projections": torch.randn(2, 20),
        "timestep": torch.tensor([200, 700]),
    }


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"attention_head_dim": 12, "num_attention_heads": 4, "text_dim": 24, "freq_dim": 16, "ffn_dim": 97}
    model = WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=3, rope_max_seq_len=32, **sizes)
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 2, 10),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "timestep": torch.tensor([200, 700]),
    }


def build(name):
    torch.manual_seed(0)
    model, batch = globals()[name]()
    return perturbed(model), batch
