"""A plain call of the model, which all stages make together. It gives every rank the result of one process."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from codegen.plan.errors import ShardError
from codegen.runtime.collectives import generators
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.arguments import Arguments
from codegen.runtime.parallel.pipeline.caches import Snapshot
from codegen.runtime.parallel.pipeline.chain import Chain
from codegen.runtime.parallel.pipeline.forward import Forward
from codegen.runtime.parallel.pipeline.gradients import Gradients, zeros_to_sum
from codegen.runtime.parallel.pipeline.layers import share_scalar_buffers
from codegen.runtime.parallel.pipeline.staged import Staged
from codegen.runtime.parallel.sequence.layers import gather_marked
from codegen.runtime.sharding.installation import Installation
from codegen.runtime.sharding.recomputation import checkpoint_at_hand

# For a cache that was filled with gradients on, the end of that call's chain.
_filled_by = WeakIdKeyDictionary()


class Joint(Forward):
    """The random state passes on with each message, so dropout draws what it would in one process."""

    def __init__(self, installation: Installation, module: nn.Module) -> None:
        super().__init__(installation)
        hooks: Any = checkpoint_at_hand()
        if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
            raise ShardError("an activation checkpoint cannot hold several pipeline stages; checkpoint each layer")
        self._module, self._is_real = module, installation.group is not None
        self.device = _device_of(module)
        self._generators = list(dict.fromkeys([torch.default_generator, generators.generator_for(self.device)]))
        self._random = self._random_now()
        self._chain: Chain | None = None
        self._has_drawn = False  # in the latest message
        if torch.is_grad_enabled():
            self.chain()

    def chain(self) -> Chain:
        if self._chain is None:
            root = next((each.module for each in self.installation.modules.values() if not each.path), self._module)
            gradients = Gradients(root, self.axis)
            self._chain = Chain(self.axis, self.device, gradients.begin_backward if self._is_real else lambda: None)
            with torch.enable_grad():
                self._chain.after(gradients.absent(), torch.zeros_like)
                for parameter in gradients.hooked():  # one by one, which fixes the order of their sums
                    self._chain.after([parameter], zeros_to_sum)
        return self._chain

    def computes(self, stage: int) -> bool:
        return stage % self.axis.size == self.axis.rank

    def tell(self, stage: int, message: bytes | None) -> bytes:
        if message is not None:
            now = self._random_now()
            message = pickle.dumps((message, self.carried(), None if now == self._random else now))
        message, carried, drawn = pickle.loads(links.tell(self.axis, stage % self.axis.size, message))
        self.take_carried(carried)
        self._has_drawn = drawn is not None
        for generator, state in zip(self._generators, drawn, strict=True) if drawn else ():
            generators.set_state(generator, state)
        assert message is not None
        return message

    def begins(self, event: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        self._random = self._random_now()
        return function

    def _random_now(self) -> list[Any]:
        return [generators.state_of(each) for each in self._generators] if self._is_real else []

    def move_on(self, stage: int) -> None:
        if (stage - self.stage) % self.axis.size:
            self._share_other_generators()
        self.stage = stage

    def _share_other_generators(self) -> None:
        """Python's, numpy's and the model's own, which the code between layers is not expected to draw from."""
        others = generators.beside_torch(self.installation.generators) if self._is_real else []
        mine = pickle.dumps([*map(generators.state_of, others)]) if self.computes(self.stage) else None
        states = pickle.loads(links.tell(self.axis, self.stage % self.axis.size, mine))
        for generator, state in zip(others, states, strict=True) if mine is None else ():
            generators.set_state(generator, state)

    def _continue_from(self, caches: Sequence[Any]) -> None:
        """A gradient may flow through a cache into the call that filled it, and so needs that call's transfers."""
        for cache in caches:
            tensors = [tensor for tensor in Snapshot(cache).tensors() if tensor.requires_grad]
            if not self.axis.from_each_rank(torch.tensor([bool(tensors)], device="cpu")).any():
                continue
            if cache not in _filled_by:
                raise ShardError("under pp, a cache cannot hold tensors that require a gradient; detach them")
            self.chain().after([_filled_by[cache]])

    def bring(self, staged: Staged, stage: int) -> None:
        source, target = staged.stage % self.axis.size, stage % self.axis.size
        if source != target:
            value = self.plain_value(staged) if self.axis.rank == source else None
            chain = self.chain() if staged.form.requires_grad else Chain(self.axis, self.device, lambda: None)
            arrived = chain.move(staged.source, value, staged.form, source, target)
            staged.value = staged.value if arrived is None else arrived

    def enter(self, tensor: Tensor, stage: int) -> Tensor:
        return self.chain().enter(self.layer, tensor, stage % self.axis.size)

    def share(self, staged: Sequence[Staged], others: Sequence[Tensor] = ()) -> list[Tensor]:
        """`others` are on all ranks already, and come back after the staged ones."""
        values = list(map(self._broadcast, staged))
        return self._with_gradients([*values, *others], [each.form.requires_grad for each in staged])

    def _broadcast(self, staged: Staged) -> Tensor:
        value = self.plain_value(staged) if self.computes(staged.stage) else None
        return links.broadcast(self.axis, staged.source, value, staged.form, staged.stage % self.axis.size)

    def _with_gradients(self, values: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        places = [at for at in range(len(values)) if at >= len(wanted) or wanted[at]]
        with torch.enable_grad():
            ends = self.chain().end([values[at] for at in places]) if places else []
        for at, end in zip(places, ends, strict=True):
            values[at] = end
        return values

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._continue_from(Arguments((args, kwargs)).caches if torch.is_grad_enabled() else ())
        with self.around(self._module):
            result = gather_marked(function(*args, **kwargs))
            self.update_caches()
            self._share_other_generators()
            result = self._adopted_in(result)
        result = self._shared_result(result)
        self._share_kept()
        share_scalar_buffers(self._module, self.installation)
        for cache in self.seen_caches.values() if self._chain and torch.is_grad_enabled() else ():
            _filled_by[cache] = self.chain().token
        return result

    def _shared_result(self, result: Any) -> Any:
        tensors = list({id(tensor): tensor for _, tensor in tensors_in(result)}.values())
        staged = [each for each in tensors if isinstance(each, Staged)]
        others = [each for each in tensors if type(each) is Tensor and each.grad_fn and torch.is_grad_enabled()]
        plain = dict(zip(map(id, (*staged, *others)), self.share(staged, others), strict=True))
        return map_tensors(lambda tensor: plain.get(id(tensor), tensor), result)

    def _share_kept(self) -> None:
        """What a hook or an attribute still holds becomes a plain tensor with its values, on every rank."""
        kept = dict(self.alive)
        self.close()
        mine = [number in kept and number not in self.checkpointed for number in range(self.count)]
        is_kept = self.axis.from_each_rank(torch.tensor([*mine, False], device="cpu")).all(0).tolist()
        shared = [kept[number] for number in range(self.count) if is_kept[number]]
        for staged, value in zip(shared, self.share(shared), strict=True):
            staged.value = value
            if staged._use_count() == 1:  # type: ignore[attr-defined]
                _become(staged, value.view_as(value))


def _become(staged: Any, plain: Any) -> None:
    torch._C._swap_tensor_impl(staged, plain)
    staged.__class__, plain.__class__ = Tensor, Staged
    staged.__dict__, plain.__dict__ = plain.__dict__, staged.__dict__


@on_shards
def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0, device="cpu")).device
