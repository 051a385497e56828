"""All ranks of a plan in one process: a thread and a weightless copy of the model for each."""

import copy
import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from codegen.parallelize import parallelize
from codegen.plan import paths
from codegen.plan.builtins import builtin_axis
from codegen.plan.contracts import Site
from codegen.plan.experts import EP
from codegen.plan.placement import P, Placement, Shard, chunk_sizes
from codegen.plan.records import TP
from codegen.runtime.collectives import ownership
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.install.calls import guard_model
from codegen.runtime.install.model_checks import ENGINE
from codegen.runtime.install.validation import Prepared
from codegen.runtime.parallel.experts.folding import Fold
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation
from codegen.runtime.sharding.modules import named_tensors
from codegen.runtime.transport import Route, Transport

T = TypeVar("T")


def twin(model: nn.Module, on_meta: bool = False) -> nn.Module:
    """A copy that shares the parameters' memory, or has none."""
    memo: dict[int, Any] = {}
    for _, _, _, tensor in named_tensors(model):
        if on_meta:
            form = torch.empty_like(tensor, device="meta")
            memo[id(tensor)] = nn.Parameter(form, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else form
        elif isinstance(tensor, nn.Parameter):
            data = tensor.detach().clone() if tensor.is_inference() else tensor.detach()  # or it has no backward
            memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad)
    return copy.deepcopy(model, memo)


def simulate(model: nn.Module, prepared: Prepared, step: Callable[[nn.Module], T]) -> list[T]:
    """The result of `step` on each rank. The first exception stops all of them, and is raised."""
    plan = prepared.generated.plan
    sizes = plan.pipeline_size | plan.own_axis_sizes
    places = list(itertools.product(*map(range, sizes.values())))
    world = _World(len(places))
    results: dict[int, T] = {}

    def work(rank: int, local: nn.Module) -> None:
        with world.turn, ownership.set_aside():
            try:
                # Autograd would run every rank's backward for a device in one thread.
                with torch.autograd.set_multithreading_enabled(False):
                    results[rank] = step(local)
            except BaseException as error:
                world.errors.append(error)
            world.leave()

    threads = []
    for rank, place in enumerate(places):
        axes = {
            name: world.axis(name, (name, place[:at], place[at + 1 :]), place[at], size)
            for at, (name, size) in enumerate(sizes.items())
        }
        if plan.parallel_dims.tp_on_ep:
            tp = axes.pop(TP)  # it has to come after ep
            axes |= with_ep_on_tp(tp, world.axis(EP, (EP, place[:-1]), tp.rank, tp.size))
        local = twin(model)
        installation = parallelize(local, prepared, axes)
        if plan.stages:  # the guards take a parameter that the code between layers reads to its stage
            guard_model(local, installation)
        threads.append(threading.Thread(target=work, args=(rank, local), daemon=True))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if world.errors:
        raise world.errors[0]
    return [results[rank] for rank in range(len(places))]


def with_ep_on_tp(tp: Axis, ep: Axis) -> dict[str, Axis]:
    fold = Fold({TP: tp.size}, {TP: tp.size}, tuple(range(tp.size)), (tp.rank,))
    return {EP: attrs.evolve(ep, folded=True, fold=fold), TP: tp}


def with_own_functions(prepared: Prepared) -> dict[str, Site]:
    """The sites into which the plan injects a function of the user's."""
    sites = prepared.sites.items()
    return {path: site for path, site in sites if site.contract.injection and not builtin_axis(site.contract.injection)}


def on_one_rank(model: nn.Module, prepared: Prepared) -> nn.Module:
    """A copy with full weights that runs the user's injected functions, on axes of one rank."""
    local, world = twin(model), _World(1)
    axes: dict[str, Axis] = {name: world.axis(name, name, 0, 1) for name in prepared.generated.plan.mesh_dim_names}
    Installation.of(prepared.generated.plan, prepared.sites, axes, None).add_model(local)
    for path, site in with_own_functions(prepared).items():
        module, rule = local.get_submodule(path), site.contract.injection
        bindings: dict[str, Any] = {name: Collectives(axis, path, module) for name, axis in axes.items()}
        for on_axis in bindings.values():
            on_axis.all_to_all = lambda rows, counts: rows  # whose counts may be written for several ranks
        bindings[ENGINE] = SimpleNamespace(redistribute=lambda value, **_: value)
        for holder in (module, local.get_submodule(paths.join(path, (rule and rule.submodule) or ""))):
            vars(holder).update(bindings)
        if axis := site.contract.lookup_axis:
            bindings[axis].row_of_token = torch.arange(len(module.get_parameter("weight")), device="cpu")[:, None]
        module.__class__ = prepared.classes.get(path) or type(module)
    return local


class _World:
    """One rank runs at a time, so a wait that can never end is seen at once."""

    def __init__(self, ranks: int) -> None:
        self.turn = threading.Condition()
        self.errors: list[BaseException] = []
        self._unfinished = ranks
        self._waits: list[Callable[[], object]] = []
        self._pending: dict[object, dict[int, tuple[str, Tensor]]] = {}
        self._messages: dict[object, deque[Tensor]] = defaultdict(deque)

    def axis(self, name: str, group: object, rank: int, size: int) -> Axis:
        def exchange(collective: str, tensor: Tensor) -> list[Tensor]:
            return self._exchange(group, rank, size, collective, tensor.detach())

        def total(collective: str, tensor: Tensor) -> Tensor:
            parts = exchange(f"{collective} of {list(tensor.shape)}", tensor)
            return parts[0].clone() if tensor.is_meta else torch.stack(parts).sum(0, dtype=tensor.dtype)

        def all_gather(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
            return torch.cat(exchange("all_gather", tensor), dim)

        def reduce_scatter(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
            return total("reduce_scatter", tensor).split(list(sizes), dim)[rank].contiguous()

        def all_to_all(tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
            sent = zip(exchange("all_to_all", tensor), counts, strict=True)
            return torch.cat([rows.split(list(row))[rank] for rows, row in sent])

        def broadcast(tensor: Tensor, root: int) -> Tensor:
            sent = exchange(f"broadcast of {list(tensor.shape)} from {root}", tensor)[root]
            return sent.clone(memory_format=torch.contiguous_format)

        def send_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
            for peer, tensor in sends.items():
                self._messages[group, rank, peer].append(tensor.detach().clone())
            for peer, tensor in receives.items():
                self._wait_for((queue := self._messages[group, peer, rank]).__len__)
                sent = queue.popleft()
                if (sent.shape, sent.dtype) != (tensor.shape, tensor.dtype):
                    raise RuntimeError(f"rank {rank} expects another message than rank {peer} sends")
                tensor.copy_(sent)

        def redistribute(tensor: Tensor, src: Placement, dst: Placement, shape: torch.Size) -> Tensor:
            if isinstance(src, Shard):
                tensor = all_gather(tensor, src.dim, ())
            elif src == P:
                tensor = total("redistribute", tensor)
            if isinstance(dst, Shard):
                tensor = tensor.split(chunk_sizes(shape[dst.dim], size), dst.dim)[rank]
            return (tensor / size if dst == P else tensor).clone(memory_format=torch.contiguous_format)

        def route(collective: str, run: Callable[..., Any]) -> Route:
            return Route(collective, "simulated", "threads", size, run)

        transport = Transport(
            rank,
            route("all_reduce", functools.partial(total, "all_reduce")),
            route("all_gather", all_gather),
            route("reduce_scatter", reduce_scatter),
            route("all_to_all", all_to_all),
            route("broadcast", broadcast),
            route("send_receive", send_receive),
        )
        return Axis(name, rank, transport, redistribute=route("redistribute", redistribute))

    def leave(self) -> None:
        self._unfinished -= 1
        self._pass_turn()

    def _wait_for(self, ready: Callable[[], object]) -> None:
        if not ready():
            self._waits.append(ready)
            self._pass_turn()
            with ownership.set_aside():
                self.turn.wait_for(lambda: ready() or self.errors)
            self._waits.remove(ready)
        if not ready():
            raise RuntimeError("another rank failed")

    def _pass_turn(self) -> None:
        nobody_can_run = len(self._waits) == self._unfinished and not any(ready() for ready in self._waits)
        if nobody_can_run and (self._waits or any(self._messages.values())):
            self.errors.append(RuntimeError("the ranks do not issue the same collectives"))
        self.turn.notify_all()

    def _exchange(self, group: object, rank: int, size: int, collective: str, tensor: Tensor) -> list[Tensor]:
        arrived = self._pending.setdefault(group, {})
        arrived[rank] = collective, tensor.clone()
        if len(arrived) == size:
            del self._pending[group]
        self._wait_for(lambda: len(arrived) == size)
        if len(names := {name for name, _ in arrived.values()}) > 1:
            raise RuntimeError(f"the ranks issue different collectives: {', '.join(sorted(names))}")
        return [arrived[peer][1] for peer in range(size)]
