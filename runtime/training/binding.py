"""What install does so that an ordinary training loop stays right."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh


def attach(model: nn.Module, mesh: DeviceMesh) -> None:
    """Called at the end of install."""
