"""What install does so that an ordinary training loop stays right. None of it runs during a forward."""

import functools
from types import ModuleType
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.runtime.install.bind import wires_of
from codegen.runtime.integrations import data_parallel
from codegen.runtime.integrations.late_imports import when_imported
from codegen.runtime.training import clipping, optimizers
from codegen.runtime.training.parameters import Installation, installation_of, register


def attach(model: nn.Module, mesh: DeviceMesh) -> None:
    """Called at the end of install."""
    axes = tuple({wire.axis.name: wire.axis for wire in wires_of(model)}.values())
    register(model, Installation(axes, tuple(axis for axis in axes if axis.name in (mesh.mesh_dim_names or ()))))
    optimizers.forget_optimizers()
    _adapt_libraries()


@functools.cache
def _adapt_libraries() -> None:
    clipping.correct_torch_clipping()
    optimizers.guard_optimizers()
    data_parallel.guard_wrappers()
    when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", data_parallel.guard_fsdp)
    when_imported("transformers.trainer", _watch_trainers)


def _watch_trainers(module: ModuleType) -> None:
    build = module.Trainer.__init__

    @functools.wraps(build)
    def build_and_adapt(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        if installation := installation_of(trainer.model):
            from codegen.runtime.integrations.trainer import adapt

            adapt(trainer, installation)

    module.Trainer.__init__ = build_and_adapt
