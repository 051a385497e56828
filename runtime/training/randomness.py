"""Dropout draws the same mask on every rank for a replicated tensor or a partial sum, and its own for a shard.

Hooks switch the generator's stream wherever the activations change from one kind to the other.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from codegen.plan import paths
from codegen.plan.contracts import Contract, Port
from codegen.plan.placement import Sharded
from codegen.runtime.sharding.axis import Axis, Wire
from codegen.runtime.sharding.installation import place_of
from codegen.runtime.sharding.modules import is_transformer
from codegen.runtime.sharding.parameters import cuts_of
from codegen.runtime.training.streams import Streams, axis_bits, share_generator

_HOOKED = "_parallel_streams"


def output_dim(layer: nn.Module) -> int:
    """The dimension of a layer's weight that its result has. GPT-2's Conv1D stores a linear layer transposed."""
    return int(isinstance(layer, nn.Embedding) or hasattr(layer, "nf") or getattr(layer, "transposed", False) is True)


def manage_randomness(model: nn.Module, axes: Sequence[Axis]) -> None:
    manager = _Manager(model, axes)
    for module in dict.fromkeys([model, *filter(is_transformer, model.modules())]) if axes else ():
        module.register_forward_pre_hook(manager.begin, prepend=True)
        module.register_forward_hook(manager.end, always_call=True)


class _Switch:
    def __init__(self, streams: Streams, own: int, among: int = 0b111) -> None:
        self._streams, self._own, self._among = streams, own, among

    def __call__(self, *_: object) -> None:
        self._streams.switch(self._own, self._among)


class _Manager:
    """Acts around the outermost forward. Models that never drop anything out get no further hook."""

    def __init__(self, model: nn.Module, axes: Sequence[Axis]) -> None:
        self._model, self._axes, self._streams = model, [axis for axis in axes if not axis.folded], Streams(axes)
        self._wires = [Wire(axis, "random state") for axis in self._axes]
        self._depth, self._checks, self._was_active = 0, False, False
        self._rates = list(_rates(model))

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
        self._rates = list(_rates(self._model))  # adapters bring their own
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
        for wire in self._wires:
            wire.expect_equal(sample, _OUT_OF_STEP)


_OUT_OF_STEP = (
    "the ranks drew different random numbers where they hold copies of one tensor. Under torch.compile, seed them "
    "alike. Otherwise the model draws on uneven shards with no dropout rate among its attributes; use nn.Dropout"
)


def _rates(model: nn.Module) -> Iterator[tuple[nn.Module, object, str]]:
    """Where the modules keep their dropout rates: the module, the object that holds one, and its name."""
    seen: set[int] = set()
    for module in model.modules():
        config = vars(module).get("config")
        for owner in (module, *([] if id(config) in seen else [config])):
            drops = "drop" in type(owner).__name__.lower()
            for name, value in getattr(owner, "__dict__", {}).items():
                if type(value) is float and (drops or "drop" in name):
                    yield module, owner, name
        seen.add(id(config))


def _hook_modules(model: nn.Module, streams: Streams) -> None:
    tp = axis_bits(["tp"])
    for path, module in model.named_modules():
        if hasattr(type(module), "get_base_layer"):
            _hook_adapters(module, streams)
        if _HOOKED in vars(module) or not (place := place_of(module)):
            continue
        vars(module)[_HOOKED] = True
        if (site := place.own_site) and site.entry.boundary:
            contract, outer = site.contract, _around(model, path)
            entering = axis_bits(contract.rank_local) & ~tp | _sharded(contract, contract.inputs, "dst")
            leaving = axis_bits(outer) & ~tp | _sharded(contract, contract.outputs[:1], "dst")
            module.register_forward_pre_hook(_Switch(streams, entering))
            module.register_forward_hook(_Switch(streams, leaving))
        elif sides := _sharded_sides(module):
            module.register_forward_hook(_Switch(streams, tp * sides[1], tp))


def _hook_adapters(wrapper: Any, streams: Streams) -> None:
    """LoRA drops out of its layer's input after that layer has run."""
    tp = axis_bits(["tp"])
    base = wrapper.get_base_layer()
    if (place := place_of(base)) and (site := place.own_site) and site.contract.inputs and site.contract.outputs:
        contract = site.contract
        sides = [bool(_sharded(contract, [port], side) & tp) for port, side in _ends(contract)]
    else:
        sides = list(_sharded_sides(base))
    for dropout in getattr(wrapper, "lora_dropout", {}).values() if sides else ():
        if _HOOKED not in vars(dropout):
            vars(dropout)[_HOOKED] = True
            dropout.register_forward_pre_hook(_Switch(streams, tp * sides[0], tp))
            dropout.register_forward_hook(_Switch(streams, tp * sides[1], tp))


def _ends(contract: Contract) -> list[tuple[Port, str]]:
    return [(contract.inputs[0], "src"), (contract.outputs[0], "dst")]


def _sharded_sides(layer: nn.Module) -> tuple[bool, ...]:
    """For a layer whose matrix is cut on tp: whether its input, and its result, is a shard."""
    dims = [pieces.dim for pieces, on_axis in cuts_of(layer, "weight") if on_axis.wire.axis.name == "tp"]
    if not dims or layer.weight.dim() < 2:  # type: ignore[operator]
        return ()
    return dims[0] != output_dim(layer), dims[0] == output_dim(layer)


def _around(model: nn.Module, path: str) -> Sequence[str]:
    """The axes on which the code that calls this module is rank-local."""
    places = (place_of(model.get_submodule(outer)) for outer in paths.ancestors(path))
    return next((place.rank_local for place in places if place), ())


def _sharded(contract: Contract, ports: Sequence[Port], side: str) -> int:
    pairs = (pair for port in ports for pair in zip(contract.axes, getattr(port, side), strict=True))
    return axis_bits(axis for axis, placement in pairs if isinstance(placement, Sharded))
