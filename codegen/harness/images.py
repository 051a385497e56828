"""A prompt with one image, for a vision-language model that was given no example.

transformers has a few ways to pass an image. Each is tried without weights, until the model takes one.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from codegen.harness.examples import Inputs, call, fitted
from codegen.harness.meta import MetaRun, RealIntegers
from codegen.harness.simulation import twin
from codegen.harness.weights import noise
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.modules import is_transformer

_BEFORE, _AFTER = 4, 3  # tokens of text
_BLOCKS = 2, 3  # of merged patches, where the model takes any size


def image_example(model: Any) -> Inputs | None:
    takes = inspect.signature(model.forward).parameters
    token = getattr(model.config, "image_token_id", None) if is_transformer(model) else None
    if token is None or not takes.keys() >= {"input_ids", "pixel_values"} or not hasattr(model.config, "vision_config"):
        return None
    weightless = twin(model, on_meta=True).eval()
    for image in _images(model.config.vision_config, takes):
        with (
            contextlib.suppress(Exception),
            torch.no_grad(),
            MetaRun(),
            RealIntegers(),
        ):  # a model may refuse in any way
            inputs = _prompt(takes, token, _token_count(weightless, image)) | image
            call(weightless, fitted(inputs, weightless, real_integers=True))
            return inputs
    return None


def _images(vision: Any, takes: Any) -> Iterator[Inputs]:
    channels = getattr(vision, "num_channels", getattr(vision, "in_channels", 3))
    patch = _sides(getattr(vision, "patch_size", 1))
    if "image_grid_thw" in takes:
        rows, columns = (blocks * getattr(vision, "spatial_merge_size", 1) for blocks in _BLOCKS)
        width = channels * getattr(vision, "temporal_patch_size", 1) * patch[0] * patch[1]
        yield {"pixel_values": noise((rows * columns, width), 0), "image_grid_thw": torch.tensor([[1, rows, columns]])}
    full = _sides(getattr(vision, "image_size", 0))
    small = tuple(2 * blocks * side for blocks, side in zip(_BLOCKS, patch, strict=True))
    for size in filter(all, (small, full) if "image_sizes" in takes else (full,)):
        told = [{"image_sizes": torch.tensor([size])}] * ("image_sizes" in takes)
        for sizes, tiles in itertools.product([*told, {}], ((), (1,), (2,), (3,))):
            yield {"pixel_values": noise((1, *tiles, channels, *size), 0), **sizes}


def _sides(size: Any) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, tuple | list) else (size, size)


def _token_count(model: Any, image: Inputs) -> int:
    """As many as the image has features."""
    owner: Any = next(module for module in model.modules() if hasattr(module, "get_image_features"))
    features = owner.get_image_features(**fitted(image, model, real_integers=True))
    table: nn.Embedding = model.get_input_embeddings()
    elements = sum(tensor.numel() for _, tensor in tensors_in(getattr(features, "pooler_output", features)))
    return elements // table.embedding_dim


def _prompt(takes: Any, token: int, count: int) -> Inputs:
    text = [ordinary for ordinary in range(10, 11 + _BEFORE + _AFTER) if ordinary != token]
    ids = torch.tensor([[*text[:_BEFORE], *[token] * count, *text[-_AFTER:]]])
    kinds = [name for name in ("mm_token_type_ids", "token_type_ids") if name in takes]
    return {"input_ids": ids, **{name: (ids == token).long() for name in kinds}}
