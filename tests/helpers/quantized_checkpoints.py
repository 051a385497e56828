"""Quantized checkpoints, and the float ones that they stand for. compressed-tensors itself packs its formats."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

# For compressed-tensors: its format, and the settings of the weights.
SCHEMES = {
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8-tensor": ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    "int8-packed": ("pack-quantized", {"num_bits": 8, "strategy": "group", "group_size": 16, "symmetric": False}),
    "int4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
    "int4-zeros": ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
    "float8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
}
FP8_BLOCK = 24, 40  # it divides no size of the test models


def in_fp8(weight, block=FP8_BLOCK):
    """The stored tensors by suffix, and the floats that they stand for."""
    scales = torch.empty(
        *weight.shape[:-2], *(math.ceil(n / size) for n, size in zip(weight.shape[-2:], block, strict=True))
    )
    codes, rounded = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    for row in range(scales.shape[-2]):
        for column in range(scales.shape[-1]):
            at = ..., slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
            scale = weight[at].abs().amax((-2, -1), keepdim=True).clamp(min=1e-6) / 448
            scales[..., row, column], codes[at] = scale[..., 0, 0], (weight[at] / scale).to(codes.dtype)
            rounded[at] = codes[at].float() * scale
    return {"": codes, "_scale_inv": scales}, rounded


def compressed(weight, name, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    layout, settings = SCHEMES[name]
    args = QuantizationArgs(**settings | changes)
    groups = (
        weight.view(1, 1, -1)
        if args.strategy == "tensor"
        else weight.view(len(weight), -1, args.group_size or weight.shape[1])
    )
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args)
    if args.strategy == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(layout),
    )
    stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    rounded = compressor.decompress(stored, scheme)["weight"]
    return {key.removeprefix("weight"): tensor.contiguous() for key, tensor in stored.items()}, rounded


def settings_of(name, **changes):
    if name == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(changes.get("block", FP8_BLOCK))}
    layout, weights = SCHEMES[name]
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | changes}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def write(model, folder, name, is_quantized=lambda key: True, **changes):
    """Into `quantized` and `floats`. Every matrix is quantized, so also embeddings, routers and experts."""
    stored, floats = {}, {}
    for kind in ("quantized", "floats"):
        model.save_pretrained(folder / kind)
    for key, weight in load_file(folder / "floats" / "model.safetensors").items():
        is_matrix = (
            weight.dim() >= 2 and weight.is_floating_point() and min(weight.shape[-2:]) > 4 and "bias" not in key
        )
        fits = name == "fp8" or (weight.dim() == 2 and not weight.shape[-1] % 16)
        parts = {"": weight}
        if is_matrix and fits and is_quantized(key):
            parts, weight = in_fp8(weight, **changes) if name == "fp8" else compressed(weight, name, **changes)
        floats[key] = weight.contiguous()
        stored |= {key + suffix: tensor for suffix, tensor in parts.items()}
    save_file(stored, folder / "quantized" / "model.safetensors", {"format": "pt"})
    save_file(floats, folder / "floats" / "model.safetensors", {"format": "pt"})
    set_settings(folder, settings_of(name, **changes))


def set_settings(folder, settings):
    config = folder / "quantized" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def edit(folder, change):
    """`change` is given the quantized checkpoint's tensors."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "quantized" / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "quantized" / "model.safetensors", {"format": "pt"})
