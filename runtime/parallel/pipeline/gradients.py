"""Gradients of parameters that several stages hold, and the empty gradients of those that a rank does not hold."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.errors import ShardError
from codegen.plan.records import PP
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.layers import staged_record
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.parameters import spec_of, trained_parameters
from codegen.runtime.sharding.recomputation import is_inner_backward
from codegen.runtime.sharding.spec import is_distributed, local_part
from codegen.runtime.transport.tensors import ordered_sum

_SUM = "_summed_over_stages"  # on the parameter, so that it goes when the parameter is replaced
_PARTS = 16  # in which a tied weight's gradient is summed, so that no rank needs room for two more
_began: "weakref.WeakKeyDictionary[Axis, int]" = weakref.WeakKeyDictionary()  # the latest backward pass


class Trained(NamedTuple):
    """`holders` are ranks. `users` are those of them that run a layer with it: none, if it lies between layers."""

    name: str
    parameter: Tensor
    holders: tuple[int, ...]
    users: tuple[int, ...]
    rows: int | None  # on a holder, if pp shards it

    @property
    def is_copied(self) -> bool:
        return len(self.holders) > 1


class _Sum:
    """A hook cannot put a sum in the place of None, so each pass gives a copy zeros, which do not count as a use."""

    def __init__(self, axis: Axis, trained: Trained) -> None:
        self._axis, self._trained, self.is_used = axis, trained, False
        self._task, self._zeros = -1, torch.empty(0)
        self._early: list[Tensor] | None = None  # from inner passes, which only one stage runs

    def begin(self) -> None:
        self.is_used, self._early = self._trained.parameter.grad is not None, None if Gradients.is_in_step else []

    def zeros(self) -> Tensor | None:
        if self._task == (task := torch._C._current_graph_task_id()):  # several forwards may be in this pass
            return None
        self._task, self._zeros = task, Form.of(self._trained.parameter).zeros()
        return self._zeros

    def __call__(self, gradient: Tensor) -> Tensor | None:
        trained = self._trained
        with torch._C.DisableTorchFunctionSubclass():
            self.is_used |= gradient.is_sparse or gradient.data_ptr() != self._zeros.data_ptr()
            form = Form.of(trained.parameter)
        if Gradients.is_in_step:
            return gradient
        if self._early is not None and is_inner_backward.get():
            self._early.append(gradient)
            return torch.zeros_like(gradient)
        gradient, self._early = sum(self._early or (), gradient), None
        form = form._replace(shape=(trained.rows, *form.shape[1:])) if trained.rows else form
        return _summed(self._axis, trained, gradient.to_dense(), form)


def zeros_to_sum(parameter: Tensor) -> Tensor | None:
    zeros: Tensor | None = vars(parameter)[_SUM].zeros()
    return zeros


class Gradients:
    """Of one forward, or of one step of a schedule."""

    is_in_step = False  # which sums the copies' gradients once, at its end

    @on_shards
    def __init__(self, model: nn.Module, axis: Axis) -> None:
        self._axis = axis
        found: dict[int, Trained] = {}
        for each in _trained(model, "", (), axis.size):
            users = tuple(sorted({*each.users, *found.get(id(each.parameter), each).users}))
            found[id(each.parameter)] = found.get(id(each.parameter), each)._replace(users=users)
        self.trained = list(found.values())
        for each in (each for each in self.trained if each.rows is None and len(each.users) > 1):
            raise ShardError(f"{each.name} is shared by several stages, but the plan does not know it; tie it first")

    @on_shards
    def hooked(self) -> list[Tensor]:
        """Has each copy's gradient summed before it is accumulated. FSDP's are summed when the pass has ended."""
        copies = [each for each in self.trained if each.is_copied and each.users and not is_distributed(each.parameter)]
        for each in (each for each in copies if _SUM not in vars(each.parameter)):
            vars(each.parameter)[_SUM] = hook = _Sum(self._axis, each)
            each.parameter.register_hook(hook)
        return [each.parameter for each in copies]

    @on_shards
    def absent(self) -> list[Tensor]:
        rank = self._axis.rank
        return [
            each.parameter for each in self.trained if rank not in each.holders and not is_distributed(each.parameter)
        ]

    def begin_backward(self) -> None:
        task = torch._C._current_graph_task_id()
        if _began.get(self._axis) != task and not self.is_in_step:  # several forwards may be in this pass
            _began[self._axis] = task
            copies = [each for each in self.trained if each.is_copied and each.users and is_distributed(each.parameter)]
            self.begin(copies)
            # Queued twice, so that it runs after the callbacks of DDP and FSDP.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(functools.partial(self.complete, copies)))

    @on_shards
    def begin(self, copies: Sequence[Trained]) -> None:
        """What has been accumulated so far is equal on the copies, and must count once in the coming sum."""
        for each in copies:
            if self._axis.rank != (each.users or each.holders)[0]:
                each.parameter.grad = None
        for each in (each for each in self.trained if _SUM in vars(each.parameter)):
            vars(each.parameter)[_SUM].begin()

    @on_shards
    def complete(self, copies: Sequence[Trained]) -> None:
        """Sums the copies' gradients. A parameter then has a gradient on all ranks, or on none."""
        if not self.trained:
            return
        axis = self._axis
        has = [axis.rank in each.holders and _has_gradient(each.parameter) for each in self.trained]
        anywhere = links.anywhere([axis], has)
        to_sum = {id(each.parameter) for each in copies}
        for each, is_wanted in zip(self.trained, anywhere, strict=True):
            parameter: Any = each.parameter
            if not is_wanted:
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if id(parameter) in to_sum:
                own = local_part(parameter.grad)
                for part in own.tensor_split(_PARTS) if each.rows else [own]:
                    part.copy_(_summed(axis, each._replace(users=each.users or each.holders), part, Form.of(part)))


def _trained(module: nn.Module, path: str, stages: tuple[int, ...], ranks: int) -> Iterator[Trained]:
    stages = record.stages if (record := staged_record(module)) else stages
    for attribute, parameter in trained_parameters(module):
        if parameter.requires_grad:
            split = spec.on(PP) if (spec := spec_of(module, attribute)) else None
            holders = tuple(rank for rank in range(ranks) if split is None or split.sizes[rank])
            users = holders if split else tuple({stage % ranks for stage in stages})
            yield Trained(paths.join(path, attribute), parameter, holders, users, split and split.extent)
    for name, child in module.named_children():
        yield from _trained(child, paths.join(path, name), stages, ranks)


def _summed(axis: Axis, trained: Trained, gradient: Tensor, form: Form) -> Tensor:
    parts = links.exchange(axis, trained.name, gradient, form, trained.users, trained.holders)
    return ordered_sum(parts) if parts else gradient


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and (_SUM not in vars(parameter) or vars(parameter)[_SUM].is_used)
