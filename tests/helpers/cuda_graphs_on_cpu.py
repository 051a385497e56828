"""CUDA graphs, acted out on the CPU. A capture changes nothing and cannot read a value; a replay runs no Python."""

import contextlib
import functools
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.transport import cuda_graphs

_WAITING = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "_unique2", "equal")


class Device:
    """`events` lists each capture, replay, release and wait for a result, in order."""

    def __init__(self):
        self.events, self.capturing, self.watching = [], None, None

    @property
    def counts(self):
        return Counter(self.events)

    def wait(self):
        assert not self.capturing, "the host waits for the device during a capture"
        if self.watching:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def set_sync_debug_mode(self, mode):
        if mode == "warn":
            self.watching = _Watch(self).__enter__()
        else:
            self.watching = self.watching.__exit__(None, None, None)


class _Watch(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0]
        if name in _WAITING or (name == "lift_fresh" and args[0].dim()):  # the latter is copied from the host
            self.device.wait()
        return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        return func(*args, **kwargs)


class _Graph(_Watch):
    def capture_begin(self, pool, capture_error_mode):
        self.steps, self.random_state, self.device.capturing = [], torch.get_rng_state(), self
        self.overwritten = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        for target, values in reversed(self.overwritten):
            target.copy_(values)
        self.device.capturing = None
        self.device.events.append("capture")

    def run(self, func, args, kwargs):
        schema = getattr(func, "_schema", None)
        if schema and schema.is_mutable:
            self.steps.append((func, args, kwargs, None))
            self.overwritten.append((target := kwargs.get("out", args[0]), target.clone()))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if not (schema and func.is_view):
            self.steps.append((func, args, kwargs, result))
        return result

    def replay(self):
        self.device.events.append("replay")
        with torch._C.DisableTorchFunctionSubclass():
            for func, args, kwargs, result in self.steps:
                for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=False):
                    if isinstance(kept, torch.Tensor):
                        kept.copy_(new)

    def reset(self):
        self.device.events.append("release")
        del self.steps

    def pool(self):
        return None


@contextlib.contextmanager
def graphs_on_cpu(model):
    device = Device()

    def one_kernel(run, *args):
        with _disable_current_modes():
            return device.capturing.run(run, args, {}) if device.capturing else run(*args)

    def to_host(tensor):
        return tensor.clone(), mock.Mock(synchronize=lambda: device.events.append("wait"))

    def tolist(tensor, real=torch.Tensor.tolist):
        device.wait()
        return real(tensor)

    cuda = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream", "get_sync_debug_mode")}
    cuda |= {"CUDAGraph": lambda: _Graph(device), "set_sync_debug_mode": device.set_sync_debug_mode}
    ours = {"has_graphs": lambda _: True, "is_capturing": lambda _: bool(device.capturing), "to_host": to_host}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.multiple(cuda_graphs, **ours))
        stack.enter_context(mock.patch.object(torch.Tensor, "tolist", tolist))
        stack.enter_context(mock.patch.object(Axis, "can_be_captured", True))
        stack.callback(cuda_graphs._place_for_captures.cache_clear)
        for axis in installation_of(model).all_axes:
            for route in axis.transport.routes:
                stack.callback(object.__setattr__, route, "run", route.run)
                object.__setattr__(route, "run", functools.partial(one_kernel, route.run))
        cuda_graphs._place_for_captures(torch.device("cpu"))
        device.events.clear()
        yield device
