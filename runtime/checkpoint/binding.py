"""What install does so that the usual ways of saving a model do not take a shard for the whole."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh


def attach(model: nn.Module, mesh: DeviceMesh) -> None:
    """Called at the end of install."""
