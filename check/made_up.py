"""What stands in for a model on the meta device in its dry run. It takes little memory, whatever the model's size."""

import contextlib
import tempfile
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

from codegen.check.verify.shrink import Scaled, shrink
from codegen.check.verify.subject import emit_unchecked, parameter_count, with_source_of
from codegen.harness.models import Built, build_recorded, without_warnings
from codegen.harness.simulation import twin
from codegen.harness.weights import noise
from codegen.plan.errors import CodegenError
from codegen.runtime.install.changes import has_own_code
from codegen.runtime.install.model_checks import live_inventory
from codegen.runtime.install.validation import Prepared, prepare
from codegen.runtime.sharding.modules import is_transformer, named_tensors

# Numbers of elements.
_SMALL_MODEL, _SMALL_TENSOR = 2**22, 2**20
_STRIDES = (1, 3, 7, 17, 37, 79)


def with_made_up_weights(model: nn.Module, prepared: Prepared) -> tuple[nn.Module, Prepared]:
    """A shrunk copy where the config allows one, and the plan for it."""
    if parameter_count(model) > _SMALL_MODEL and is_transformer(model) and not has_own_code(model):
        with contextlib.suppress(CodegenError), without_warnings():  # then it keeps its size
            model, prepared = _shrunk(model, prepared)
    local = twin(model)
    made: dict[int, Tensor] = {}
    for number, (_, owner, attribute, tensor) in enumerate(list(named_tensors(local))):
        if tensor.is_meta:
            is_parameter = attribute in owner._parameters
            values = _made_up(tensor, number, is_parameter)
            new = made.setdefault(id(tensor), nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
            (owner._parameters if is_parameter else owner._buffers)[attribute] = new  # type: ignore[assignment]
    return local, prepared


def _shrunk(model: nn.Module, prepared: Prepared) -> tuple[nn.Module, Prepared]:
    plan = with_source_of(prepared.generated.plan, Built(model))
    with torch.device("meta"):
        rebuilt = build_recorded(plan.source).model.eval()
    if live_inventory(rebuilt, plan) != live_inventory(model, plan):
        return model, prepared
    small = shrink(Scaled(plan, rebuilt))
    with tempfile.TemporaryDirectory(prefix="codegen-dry-run-") as folder:
        generated = emit_unchecked(small.plan, Path(folder) / "generated")
    return small.model, attrs.evolve(prepare(small.model, generated), debug=prepared.debug)


def _made_up(form: Tensor, seed: int, is_parameter: bool) -> Tensor:
    """The rows of a large matrix overlap in memory."""
    shape = tuple(form.shape)
    if not form.is_floating_point():
        return torch.full(shape, form.dtype == torch.bool, dtype=form.dtype, device="cpu")
    if len(shape) < 2 or not is_parameter:
        return noise(shape, seed, form.dtype).abs() + 0.5
    scale = max(shape[-2:]) ** -0.5
    if form.numel() <= _SMALL_TENSOR:
        return noise(shape, seed, form.dtype) * scale
    strides = _STRIDES[: len(shape)][::-1]
    count = sum(extent * stride for extent, stride in zip(shape, strides, strict=True))
    return (noise((count,), seed, form.dtype) * scale).as_strided(shape, strides)
