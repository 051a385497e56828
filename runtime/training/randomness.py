"""Dropout draws the same mask on every rank for a replicated tensor or a partial sum, and its own for a shard.

Hooks switch the generator's stream wherever the activations change from one kind to the other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from codegen.plan import paths
from codegen.plan.contracts import Contract, Port
from codegen.plan.placement import Sharded
from codegen.runtime.collectives.communicator import Communicator
from codegen.runtime.collectives.generators import dropout_rates, share_generator
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, after_forward, before_forward, installed, record_of
from codegen.runtime.sharding.modules import is_transformer, output_dim
from codegen.runtime.sharding.parameters import spec_of
from codegen.runtime.training.streams import ALL_AXES, Streams, axis_bits


def manage_randomness(model: nn.Module, installation: Installation) -> None:
    manager = _Manager(model, list(installation.axes.values()))
    for module in (model, *filter(is_transformer, model.modules())) if installation.axes else ():
        before_forward(module, manager.begin, prepend=True)
        after_forward(module, manager.end, always_call=True)


class _Switch:
    def __init__(self, streams: Streams, own: int, among: int = ALL_AXES) -> None:
        self._streams, self._own, self._among = streams, own, among

    def __call__(self, *_: object) -> None:
        self._streams.switch(self._own, self._among)


class _Manager:
    """Acts around the outermost forward. Models that never drop anything out get no further hook."""

    def __init__(self, model: nn.Module, axes: Sequence[Axis]) -> None:
        self._model, self._axes, self._streams = model, [axis for axis in axes if not axis.folded], Streams(axes)
        self._communicators = [Communicator(axis, "random state") for axis in self._axes]
        self._depth, self._checks, self._was_active = 0, False, False
        self._rates = list(dropout_rates(model))

    def begin(self, model: nn.Module, _: object) -> None:
        if is_compiling():
            return
        self._depth = 1 if model is self._model else self._depth + 1  # a KeyboardInterrupt skips `end`
        streams, tracks = self._streams, torch.is_grad_enabled()
        if self._depth > 1:
            return
        self._was_active, self._checks = streams.active, False
        at_rest = not model.training and not any(module.training for module, _, _ in self._rates)
        if at_rest and not tracks and not hasattr(self._model, "peft_config"):
            streams.active = False
            return
        self._rates = list(dropout_rates(self._model))  # adapters bring their own
        drops = any(module.training and getattr(owner, name) for module, owner, name in self._rates)
        streams.active = drops or (streams.active and tracks)
        streams.device = next(self._model.parameters(), torch.empty(0)).device
        self._checks = (drops or model.training) and streams.device.type != "meta"
        if self._checks:
            share_generator(self._axes, streams.device)
        if drops:
            streams.unmark()
            _hook_modules(self._model, streams)

    def end(self, model: nn.Module, args: object, result: Any) -> None:
        if is_compiling():
            if model is self._model and model.training:
                self._check(torch.rand(2, device=next(model.parameters()).device))
            return
        self._depth = max(0, self._depth - 1)
        if self._depth:
            return
        self._streams.switch(0)
        if not torch.is_grad_enabled():
            self._streams.active = self._was_active  # an earlier forward may yet be recomputed
        if self._checks and result is not None:  # None: the forward raised
            self._check(torch.tensor([self._streams.digest()], device=self._streams.device))

    def _check(self, sample: Tensor) -> None:
        for communicator in self._communicators:
            communicator.expect_equal(sample, _OUT_OF_STEP)


_OUT_OF_STEP = (
    "the ranks drew different random numbers where they hold copies of one tensor. Under torch.compile, seed them "
    "alike. Otherwise the model draws on uneven shards with no dropout rate among its attributes; use nn.Dropout"
)


def _hook_modules(model: nn.Module, streams: Streams) -> None:
    tp = axis_bits(["tp"])
    for path, module in model.named_modules():
        if hasattr(type(module), "get_base_layer"):
            _hook_adapters(module, streams)
        if not _needs_hooks(module) or (record := record_of(module)).is_adapter:
            continue
        if (site := record.own_site) and site.entry.boundary:
            contract, outer = site.contract, _around(model, path)
            entering = axis_bits(contract.rank_local) & ~tp | _sharded(contract, contract.inputs, "dst")
            leaving = axis_bits(outer) & ~tp | _sharded(contract, contract.outputs[:1], "dst")
            before_forward(module, _Switch(streams, entering))
            after_forward(module, _Switch(streams, leaving))
        elif sides := _sharded_sides(module):
            after_forward(module, _Switch(streams, tp * sides[1], tp))


def _needs_hooks(module: nn.Module) -> bool:
    return (record := installed(module)) is not None and not any(isinstance(hook, _Switch) for hook in record.hooks)


def _hook_adapters(wrapper: Any, streams: Streams) -> None:
    """LoRA drops out of its layer's input after that layer has run."""
    tp = axis_bits(["tp"])
    base = wrapper.get_base_layer()
    if (record := installed(base)) and (site := record.own_site) and site.contract.inputs and site.contract.outputs:
        ends = (site.contract.inputs[:1], "src"), (site.contract.outputs[:1], "dst")
        sides = [bool(_sharded(site.contract, *end) & tp) for end in ends]
    else:
        sides = list(_sharded_sides(base))
    for dropout in getattr(wrapper, "lora_dropout", {}).values() if sides else ():
        if _needs_hooks(dropout):
            before_forward(dropout, _Switch(streams, tp * sides[0], tp))
            after_forward(dropout, _Switch(streams, tp * sides[1], tp))


def _sharded_sides(layer: nn.Module) -> tuple[bool, ...]:
    """For a layer whose matrix is sharded on tp: whether its input, and its result, is a shard."""
    spec = spec_of(layer, "weight")
    if not spec or len(spec.shape) < 2 or not (split := spec.on("tp")):
        return ()
    return split.dim != output_dim(layer), split.dim == output_dim(layer)


def _around(model: nn.Module, path: str) -> Sequence[str]:
    """The axes on which the code that calls this module is rank-local."""
    records = (installed(model.get_submodule(outer)) for outer in paths.ancestors(path))
    return next((record.rank_local for record in records if record), ())


def _sharded(contract: Contract, ports: Sequence[Port], side: str) -> int:
    pairs = (pair for port in ports for pair in zip(contract.axes, getattr(port, side), strict=True))
    return axis_bits(axis for axis, placement in pairs if isinstance(placement, Sharded))
