"""Records a step on meta tensors: for each layer, its operators, its collectives and the memory that comes and goes.

Memory is followed as torch's MemTracker does, by a weak reference to each storage. That one gives a peak for the whole
model, from which no other depth or split would follow.
"""

import bisect
import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from codegen.check.layouts.routing import RoutedRun
from codegen.check.workload import ATTENTION, ATTENTION_BACKWARD, Call, Workload, share_of_experts, work_of
from codegen.runtime.collectives.containers import tensors_in

aten = torch.ops.aten


class Operator(NamedTuple):
    """`matrix_bytes` are those of its `bytes` that quantizing would narrow. It `appends` to the cache, or does not."""

    flops: int
    bytes: int
    matrix_bytes: int = 0
    is_attention: bool = False
    is_fp32: bool = False
    appends: bool = False


@attrs.define
class Pass:
    """One direction through a segment. Bytes are counted from its start, and each weight's gradient is let go at once.

    `peak_with_gradients` is the peak if they are kept. `recycled` bytes stay from step to step, and count nowhere else.
    """

    operators: Counter[Operator] = attrs.field(factory=Counter)
    calls: Counter[Call] = attrs.field(factory=Counter)
    change: int = 0
    peak: int = 0
    peak_with_gradients: int = 0
    gradients: int = 0
    recycled: int = 0


@attrs.define
class Segment:
    """A module's call with the code up to the next. It is given `arriving` bytes, and has made `alive` ones."""

    path: str
    arriving: int = 0
    alive: int = 0
    forward: Pass = attrs.field(factory=Pass)
    backward: Pass = attrs.field(factory=Pass)


class Tape(RoutedRun):
    def __init__(self, known: dict[object, Any]) -> None:
        super().__init__(known)
        self.workload = Workload(received=self._follow)
        self.segments: list[Segment] = []
        self.trained: set[int] = set()  # the ids of parameters that got a gradient
        self._storages: dict[int, object] = {}
        self._matrices: set[int] = set()
        self._first_nodes: list[int] = []  # of each segment, by autograd's count
        self._segment, self._is_backward = Segment(""), False
        self._pass = self._segment.forward

    def watch(self, model: nn.Module, units: Iterable[str], matrices: Iterable[Tensor]) -> None:
        """Each call of one of the `units` begins a segment."""
        self._matrices = {matrix.untyped_storage()._cdata for matrix in matrices}
        for tensor in (*model.parameters(), *model.buffers()):
            self._storages[tensor.untyped_storage()._cdata] = tensor
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.register_post_accumulate_grad_hook(self._take_gradient)
        for path in units:
            model.get_submodule(path).register_forward_pre_hook(
                lambda _, args, kwargs, path=path: self._begin(path, (args, kwargs)), with_kwargs=True, prepend=True
            )

    @contextlib.contextmanager
    def step(self) -> Iterator[list[Segment]]:
        """The list is complete once the block has ended."""
        self.segments, self._first_nodes, self._is_backward = [], [], False
        self._begin("", ())
        with self, torch.autograd.set_multithreading_enabled(False):
            yield self.segments
        self._switch(Segment(""))

    def backward(self, loss: Tensor) -> None:
        self._is_backward = True
        self._switch(self.segments[-1])
        loss.backward()

    def recycle(self, tensor: Tensor) -> Tensor:
        """For a result of `torch.empty` whose memory the runtime keeps between steps."""
        if (key := tensor.untyped_storage()._cdata) not in self._storages:
            self._locate()
            self._storages[key] = tensor
            self._pass.recycled += tensor.nbytes
        return tensor

    def _begin(self, path: str, inputs: Any) -> None:
        if not self._is_backward:  # where a checkpoint runs the module again
            tensors = {id(tensor): tensor for _, tensor in tensors_in(inputs) if tensor.is_floating_point()}
            self.segments.append(Segment(path, sum(tensor.nbytes for tensor in tensors.values())))
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._switch(self.segments[-1])

    def _switch(self, segment: Segment) -> None:
        self._pass.calls.update(self.workload.calls)
        self.workload.calls.clear()
        self._segment, self._pass = segment, segment.backward if self._is_backward else segment.forward

    def _locate(self) -> None:
        """A node of the backward pass belongs to the segment that made it. One that stores a gradient has no number."""
        node = torch._C._current_autograd_node() if self._is_backward else None
        if node is not None and (number := node._sequence_nr()) < 2**62:
            segment = self.segments[max(0, bisect.bisect_right(self._first_nodes, number) - 1)]
            if segment is not self._segment:
                self._switch(segment)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._locate()
        kind = func.overloadpacket
        if kind in (ATTENTION, ATTENTION_BACKWARD):
            result = _attention(*args[:3]) if kind is ATTENTION else tuple(map(torch.empty_like, args[1:4]))
        elif kind is aten._unsafe_view:  # which shares its memory
            result = func(*args)
        else:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        self._pass.operators[self._described(func, args, result)] += 1
        if not func.is_view and kind not in (aten.empty, aten._unsafe_view):  # code may make one just for its shape
            self._follow(result)
        return result

    def _described(self, func: Any, args: Sequence[Any], result: Any) -> Operator:
        (flops, nbytes), kind = work_of(func, args, result), func.overloadpacket
        if not flops:
            return Operator(0, nbytes, appends=kind is aten.cat and not torch.is_grad_enabled())
        tensors = [each for each in args if isinstance(each, Tensor)]
        narrowed = sum(each.nbytes for each in tensors if each.untyped_storage()._cdata in self._matrices)
        if kind is aten._grouped_mm and args[1].dim() == 3:
            narrowed = round(narrowed * share_of_experts(len(args[0]), len(args[1])))
        return Operator(flops, nbytes, narrowed, kind in (ATTENTION, ATTENTION_BACKWARD), tensors[0].itemsize >= 4)

    def _follow(self, result: Any) -> None:
        for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage._cdata not in self._storages:
                    self._locate()
                    self._storages[storage._cdata] = self._add(storage)

    def _add(self, storage: torch.UntypedStorage) -> object:
        key, nbytes, maker, current = storage._cdata, storage.nbytes(), self._segment, self._pass

        def free(_: object) -> None:
            del self._storages[key]
            maker.alive -= nbytes
            self._pass.change -= nbytes

        maker.alive += nbytes
        current.change += nbytes
        current.peak = max(current.peak, current.change)
        current.peak_with_gradients = max(current.peak_with_gradients, current.change + current.gradients)
        return weakref.ref(storage, free)

    def _take_gradient(self, parameter: Tensor) -> None:
        self.trained.add(id(parameter))
        self._pass.gradients += parameter.nbytes
        parameter.grad = None


def _attention(query: Tensor, _: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Laid out as the fused kernels do. torch's meta kernel knows no values that are narrower than the keys."""
    batch, heads, tokens = query.shape[:3]
    output = query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2)
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)
