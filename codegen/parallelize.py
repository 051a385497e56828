"""Installing a plan: the steps of the runtime, in the order in which they are applied."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.records import PP
from codegen.runtime.checkpoint.caches import mark_caches
from codegen.runtime.checkpoint.module_state import register_state_dict_hooks
from codegen.runtime.collectives.debug import compare_collectives
from codegen.runtime.install.bind import bind_boundaries
from codegen.runtime.install.calls import guard_model
from codegen.runtime.install.mesh import open_axes
from codegen.runtime.install.optional_outputs import refuse_flags
from codegen.runtime.install.routes import Report, log_first_uses, report
from codegen.runtime.install.shard import release_memory, shard_parameters
from codegen.runtime.install.unproven import guard_unproven
from codegen.runtime.install.validation import Checks, Prepared, validate
from codegen.runtime.integrations import peft
from codegen.runtime.integrations.patches import STAGED_FUNCTIONS, apply_once, apply_patches, override_methods
from codegen.runtime.integrations.torch_optim import adopt_optimizers
from codegen.runtime.kernels.upcast import upcast_matmuls
from codegen.runtime.parallel.context.apply import apply_context_parallel
from codegen.runtime.parallel.experts.apply import apply_expert_parallel, without_sums
from codegen.runtime.parallel.loss.apply import apply_loss_parallel
from codegen.runtime.parallel.pipeline.apply import apply_pipeline_parallel
from codegen.runtime.parallel.sequence.apply import apply_sequence_parallel
from codegen.runtime.parallel.tensor.apply import apply_tensor_parallel
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.training.randomness import manage_randomness


def install(
    model: nn.Module,
    folder: Path,
    mesh: DeviceMesh,
    checks: Checks,
    expert_mesh: DeviceMesh | None = None,
    shared_memory: bool | None = None,
    debug: bool | None = None,
) -> Report:
    def again(other: nn.Module) -> Report:
        return install(other, folder, mesh, checks, expert_mesh, shared_memory, debug)

    with peft.set_aside(model) as base:
        prepared, renamed = validate(base, folder, mesh, expert_mesh, checks, debug)
        axes = open_axes(prepared.generated.plan, renamed, shared_memory, expert_mesh)
        installation = parallelize(base, prepared, axes, MeshGroup.of(mesh), again)
        return report(base, installation, prepared.dry_run)


def parallelize(
    model: nn.Module,
    prepared: Prepared,
    axes: Mapping[str, Axis],
    group: MeshGroup | None = None,
    install_alike: Callable[[nn.Module], Report] | None = None,
) -> Installation:
    """Changes a model that has been found to fit. Without a `group`, the ranks are simulated in this process."""
    if group is not None:
        apply_patches()  # first, as it may refuse
    if PP in axes:
        apply_once(STAGED_FUNCTIONS)
    installation = Installation.of(prepared.generated.plan, without_sums(prepared.sites), axes, group, install_alike)
    installation.add_model(model)
    with torch.inference_mode(False):
        shard_parameters(installation, view=group is None)
        bind_boundaries(installation, prepared.classes)

        apply_tensor_parallel(installation)
        apply_sequence_parallel(model, installation)
        apply_loss_parallel(model, installation)
        apply_expert_parallel(model, installation)
        apply_context_parallel(model, installation)
        apply_pipeline_parallel(model, installation)
        if group is None:  # the rest serves a running job
            return installation

        release_memory(model)
    if group.device_type == "cpu":
        upcast_matmuls(model)
    guard_unproven(model, installation, prepared.generated.manifest.classes)
    mark_caches(model, installation)
    manage_randomness(model, installation)
    register_state_dict_hooks(model)
    refuse_flags(model, prepared.dry_run.refused_flags)
    guard_model(model, installation)

    override_methods(model)
    adopt_optimizers()

    log_first_uses(installation)
    if prepared.debug:
        compare_collectives(installation)
    return installation
