"""`codegen.pipeline`: a training step in micro-batches, with the loss and the gradients of one on the whole batch."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.errors import InstallError, TransportError, first_line
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.install.calls import call
from codegen.runtime.integrations.torch_data_parallel import synchronised_once
from codegen.runtime.integrations.torch_pipelining import Schedule, schedule_named
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.gradients import Gradients
from codegen.runtime.parallel.pipeline.layers import share_scalar_buffers
from codegen.runtime.parallel.pipeline.microbatches import Batch, Microbatch, Planner, Unrepeatable
from codegen.runtime.parallel.pipeline.rehearsal import Unschedulable
from codegen.runtime.sharding.installation import InstalledModule, installed
from codegen.runtime.sharding.modules import is_transformer, unwrapped

logger = logging.getLogger("codegen")


class Step:
    def __init__(
        self, model: nn.Module, microbatches: int, schedule: str, loss: Callable[..., Tensor] | None, approximate: bool
    ) -> None:
        self._record = record = staged_root(model)
        axis = record.installation.pipeline
        assert axis is not None
        if type(microbatches) is not int or microbatches < 1:
            raise InstallError(f"microbatches must be a whole number above 0, not {microbatches!r}")
        if axis.order:
            raise InstallError("torch's schedules need the ranks of the pp axis in rising order")
        self.microbatches, self.schedule, self.approximate = microbatches, schedule_named(schedule), approximate
        self._wrapped, self._model, self._axis = model, unwrapped(model), axis
        self._loss = functools.partial(_checked, loss or functools.partial(_own_loss, record.module))
        self._planner = Planner(self._model, record.installation, self._loss, approximate)
        self._schedules: list[Schedule] = []  # of the last step
        self._reasons: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Adds to the gradients, and returns the loss. All ranks of a replica pass the same batch."""
        if not torch.is_grad_enabled():
            raise InstallError("a pipeline step computes gradients; without them, call the model itself")
        verb = f"runs {self.microbatches} micro-batches by {self.schedule} through"
        self._is_planning = False
        try:
            loss: Tensor = call(self._record, verb, functools.partial(self._step, (args, kwargs)), args, kwargs)
            return loss
        except Exception as error:
            if not self._is_planning or isinstance(error, TransportError | Unrepeatable):
                raise
            reason = f"a micro-batch fails: {first_line(error)}"
        # Where the split was not at fault, this raises the error again.
        loss = call(self._record, verb, functools.partial(self._step, (args, kwargs), False), args, kwargs)
        self.explain(reason)
        return loss

    def like(self, model: nn.Module, loss: Callable[..., Tensor]) -> "Step":
        return Step(model, self.microbatches, self.schedule, loss, self.approximate)

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the model has no step yet."""

    def _step(self, batch: Batch, may_split: bool = True) -> Tensor:
        gradients, groups = Gradients(self._model, self._axis), None
        with _in_step(), synchronised_once(self._wrapped):
            self._is_planning = True
            try:
                groups = self._planner.prepare(batch, self.microbatches) if may_split else None
            except Unschedulable as reason:
                self.explain(str(reason))
            self._is_planning = False
            # A plain backward completes the gradients of the parameters between layers by itself.
            summed = [each for each in gradients.trained if each.is_copied and (groups or each.users)]
            gradients.begin(summed)
            loss = self._run(groups) if groups else self._run_whole(batch)
        gradients.complete(summed)
        share_scalar_buffers(self._model, self._record.installation)
        return loss

    def _run(self, groups: list[list[Microbatch]]) -> Tensor:
        earlier, self._schedules, losses = self._schedules, [], []
        for group in groups:
            key = self.schedule, len(group), group[0].transcript.buffers
            schedule = next((each for each in earlier if each.key == key), None)
            schedule = schedule or Schedule(self._model, self._record.installation, self.schedule, group)
            try:
                losses += schedule.run(group)
            except Exception:
                self._planner.forget()
                raise
            self._schedules.append(schedule)
        form = groups[0][0].transcript.buffers[-1][0]._replace(requires_grad=False)
        total = torch.stack(losses).sum(0, dtype=torch.float64).to(form.dtype) if losses else None
        return links.broadcast(self._axis, "the loss", total, form, self._axis.size - 1)

    def _run_whole(self, batch: Batch) -> Tensor:
        loss: Tensor = self._loss(self._model, *batch[0], **batch[1])
        loss.backward()
        return loss.detach()

    def explain(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            logger.warning("the step runs on the whole batch, one stage after another, because %s", reason)


def staged_root(model: nn.Module) -> InstalledModule:
    record = next(filter(None, map(installed, model.modules())), None) if isinstance(model, nn.Module) else None
    if record is None or record.installation.pipeline is None:
        raise InstallError("codegen.pipeline takes a model on which a plan with stages is installed; freeze with pp")
    return record


@contextlib.contextmanager
def _in_step() -> Iterator[None]:
    Gradients.is_in_step = True
    try:
        yield
    finally:
        Gradients.is_in_step = False


def _own_loss(root: nn.Module, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The result's `loss`, or else the one number in it."""
    keeps_cache = is_transformer(root) and getattr(root.config, "use_cache", False)
    result = model(*args, **{"use_cache": False} | kwargs if keeps_cache else kwargs)
    if (loss := result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)) is not None:
        return loss
    numbers = [tensor for _, tensor in tensors_in(result) if not tensor.dim()]
    if not numbers or isinstance(result, Mapping) or (len(numbers) > 1 and not is_transformer(root)):
        raise InstallError("the model's result has no loss; pass labels, or give codegen.pipeline a function as loss=")
    return numbers[0]


def _checked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    loss = function(*args, **kwargs)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        found = f"has the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise InstallError(f"the loss must be one number that requires a gradient, and this one {found}")
    return loss.reshape(()) if loss.dim() else loss
