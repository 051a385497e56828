"""Runs prepared micro-batches on a schedule of `torch.distributed.pipelining`."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules
from torch.utils.checkpoint import CheckpointFunction

from codegen.plan.errors import InstallError, TransportError, first_line, suggestion
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.microbatches import Microbatch
from codegen.runtime.parallel.pipeline.rehearsal import Replay
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.installation import Installation

# torch's class for one stage on each rank, and for several.
SCHEDULES: dict[str, tuple[Any, Any]] = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleLoopedBFS),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleInterleaved1F1B),
    "interleaved": (pipelining.ScheduleInterleaved1F1B,) * 2,
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble,) * 2,
}
_SPELLINGS = {name.replace("_", ""): name for name in SCHEDULES} | {
    "interleaved1f1b": "interleaved",
    "interleavedzerobubble": "zero_bubble",
}


def schedule_named(name: object) -> str:
    if known := _SPELLINGS.get(str(name).lower().replace("_", "").replace("-", "")):
        return known
    hint = suggestion(str(name), SCHEDULES) or f"; the schedules are {', '.join(SCHEDULES)}"
    raise InstallError(f"there is no schedule {name!r}{hint}")


class Schedule:
    """For micro-batches of one size and number. It holds their receive buffers."""

    def __init__(self, model: nn.Module, installation: Installation, name: str, microbatches: list[Microbatch]):
        axis, count = installation.pipeline, len(installation.plan.stages)
        assert axis is not None and installation.lockstep is not None
        self.model, self.installation, self.axis, self._lockstep = model, installation, axis, installation.lockstep
        self.microbatches = microbatches
        self.error: Exception | None = None
        self.losses: list[Tensor] = []
        self.key = name, len(microbatches), microbatches[0].transcript.buffers
        self.device = self.key[2][-1][0].device
        # A split that nothing crosses still has to order its stages.
        self.forms = [forms or (Form((1,), torch.float32, self.device),) for forms in ((), *self.key[2])]
        stages = [_Stage(self, index) for index in range(axis.rank, count, axis.size)]
        try:
            self._schedule = self._built(name, stages)
        except ValueError:  # too few micro-batches for it, or a number that it cannot interleave
            self._schedule = self._built("gpipe", stages)

    def _built(self, name: str, stages: list["_Stage"]) -> Any:
        cls = SCHEDULES[name][len(stages) > 1]
        own = stages[0] if issubclass(cls, schedules.PipelineScheduleSingle) else stages
        return cls(own, len(self.microbatches), loss_fn=lambda loss, _: loss, scale_grads=False)

    def run(self, microbatches: list[Microbatch]) -> list[Tensor]:
        """Returns the losses, on the last stage."""
        self.microbatches, self.losses, self.error = microbatches, [], None
        numbers = torch.arange(len(microbatches), device="cpu")
        first = [torch.zeros(len(microbatches), device=self.device)] * (self.axis.rank == 0)
        try:
            self._schedule.step(*first, target=numbers, return_outputs=False, number=numbers)
        except RuntimeError as error:  # the stages keep their own errors, so this is of a send or a receive
            raise TransportError(f"a pipeline stage has died or stalled: {first_line(error)}") from error
        finally:
            self.microbatches = []
        if self.error:
            raise self.error
        return self.losses

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """After an error the schedule goes on with zeros, or the other stages would wait for this one."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            self._lockstep.abandon(error)

    @property
    def has_failed(self) -> bool:
        if self._lockstep.failure:
            with self.surviving():
                self._lockstep.raise_failure()
        return self.error is not None

    def note(self, name: str, split: int, stage: int, is_backward: bool = False) -> None:
        """For the op log. Split `n` lies before stage `n`."""
        for form in self.forms[split] if self.axis.watchers and 0 < split < len(self.forms) - 1 else ():
            if form.requires_grad or not is_backward:
                links.note(self.axis, f"stage {split - 1}", name, form.zeros(), stage % self.axis.size)


class _StageModule(nn.Module):
    def __init__(self, schedule: Schedule, index: int) -> None:
        super().__init__()
        self._schedule, self._index = schedule, index

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(on_shards(lambda: [each for each in self._schedule.model.parameters() if each.requires_grad])())

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        schedule, index = self._schedule, self._index
        microbatch, forms, sent = schedule.microbatches[int(number)], schedule.forms[index + 1], list[Tensor]()
        schedule.note("receive", index, index - 1)
        if not schedule.has_failed:
            with schedule.surviving():
                expected = (None, *microbatch.transcript.crossing)[index] or {}
                given = [tensor.to(form.device) for tensor, form in zip(received, expected.values(), strict=False)]
                replay = Replay(schedule.installation, microbatch.transcript, index, microbatch.changes)
                sent = replay.replay(schedule.model, microbatch.loss_of, microbatch.seed, given)
        sent = [tensor.to(schedule.device) for tensor in sent] or _examples(forms, schedule.device, torch.zeros)
        schedule.note("send", index + 1, index + 1)
        if index + 2 < len(schedule.forms):
            return tuple(sent)
        loss = sent[0] * microbatch.weight
        schedule.losses.append(loss.detach())
        return loss


class _Stage(pipelining.PipelineStage):
    def __init__(self, schedule: Schedule, index: int) -> None:
        axis, device = schedule.axis, schedule.device
        given, made = (tuple(_examples(forms, device, torch.empty)) for forms in schedule.forms[index : index + 2])
        module, count = _StageModule(schedule, index), len(schedule.forms) - 1
        super().__init__(module, index, count, device, input_args=given, output_args=made, group=axis.group)
        self._schedule = schedule

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: Any, last_backward: bool = False) -> Any:
        schedule, index, inputs = self._schedule, self.stage_index, bwd_kwargs.get("input_values", ())
        if backward_type == "input" and not _can_split(bwd_kwargs["stage_output"], inputs):
            backward_type = "full"
            if self.is_last:  # for a full pass, torch would skip a loss that is in a tuple
                bwd_kwargs = bwd_kwargs | {"stage_output": bwd_kwargs["stage_output"][0]}
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        groups = None
        if not schedule.has_failed and (backward_type != "weight" or bwd_kwargs["param_groups"]):
            with schedule.surviving():
                try:
                    gradients, groups = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
                except RuntimeError as error:  # torch wraps it in a description of the tensors
                    raise error.__cause__ or error from None
        if backward_type == "weight":
            return (), None
        schedule.note("receive", index + 1, index + 1, is_backward=True)
        schedule.note("send", index, index - 1, is_backward=True)
        pairs = zip(inputs, gradients, strict=True)
        return tuple(_sendable(tensor, gradient) for tensor, gradient in pairs), groups


def _sendable(tensor: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return torch.zeros_like(tensor) if tensor.requires_grad else None
    return gradient.contiguous()


def _examples(forms: Sequence[Form], device: torch.device, make: Any) -> list[Tensor]:
    return [make(form.shape, dtype=form.dtype, device=device, requires_grad=form.requires_grad) for form in forms]


def _can_split(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether torch can put off the weights' gradients. It needs each weight to reach the activations once, and in an
    operator of its own: a custom function would run twice, with its collectives."""
    edge = torch.autograd.graph.get_gradient_edge
    ends = [edge(each).node for each in outputs if each.requires_grad]
    nodes, users = list(dict.fromkeys(ends)), collections.defaultdict[Any, list[Any]](list)
    for node in nodes:
        for source in (source for source, _ in node.next_functions if source is not None):
            nodes += [] if source in users else [source]
            users[source].append(node)
    if any(isinstance(node, CheckpointFunction._backward_cls) for node in nodes):  # it hides its weights
        return False
    active = [edge(each).node for each in inputs if each.requires_grad]
    is_active = set(active)
    for node in active:
        active += [user for user in dict.fromkeys(users.get(node, ())) if user not in is_active]
        is_active.update(users.get(node, ()))
    of_weights = (users[node] for node in nodes if node not in is_active)
    custom = torch.autograd.function.BackwardCFunction
    return all(len(each) == 1 and not (each[0] in is_active and isinstance(each[0], custom)) for each in of_weights)
