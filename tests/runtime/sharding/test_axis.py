"""What reaches a device's process group. The meta device stands in for CUDA."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from codegen.runtime.sharding.axis import Axis
from codegen.runtime.transport import Route, Transport
from codegen.runtime.transport.process_group import message_device


def test_a_tensor_on_the_host_travels_on_the_device():
    run = mock.Mock(return_value=torch.ones(4))
    names = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive"
    axis = Axis("tp", 0, Transport(0, *(Route(name, "nccl", "", 2, run) for name in names)), device_type="meta")
    assert axis.run("all_gather", "a weight", torch.ones(2), 0, [2, 2]).is_cpu
    assert axis.exchange("broadcast", torch.get_rng_state(), 0).is_cpu
    assert [call.args[0].device.type for call in run.call_args_list] == ["meta", "meta"]


@pytest.mark.parametrize(("devices", "chosen"), [(["cuda"], "cuda"), (["cuda", "cpu"], "cpu")])
def test_messages_take_a_device_that_the_backend_can_send_from(devices, chosen):
    group = mock.Mock(dist.ProcessGroup, _device_types=[*map(torch.device, devices)])
    assert message_device(group) == chosen
