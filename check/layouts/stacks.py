"""A model's lists of layers, and a shallow copy that keeps just enough of each to stand for the rest."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from codegen.harness.simulation import twin
from codegen.plan import paths
from codegen.runtime.collectives.containers import tensors_in


@attrs.frozen
class Stack:
    """For each layer of a list, the index of the one that stands for it."""

    path: str
    stand_ins: tuple[int, ...]

    @property
    def kept(self) -> int:
        return max(self.stand_ins) + 1


def units(module: nn.Module, path: str = "") -> Iterator[tuple[str, bool]]:
    """The layers of the outermost lists, and the largest other modules with parameters. True marks a layer."""
    for name, child in module.named_children():
        at = paths.join(path, name)
        if _is_list(module):
            yield at, True
        elif any(map(_is_list, child.modules())):
            yield from units(child, at)
        elif next(child.parameters(), None) is not None:
            yield at, False


def _is_list(module: nn.Module) -> bool:
    names = list(module._modules)
    return bool(names) and names == [str(at) for at in range(len(names))] and any(True for _ in module.parameters())


class Chains:
    """Watches one forward pass for the lists whose members run once each, in order, and each on the last one's result.

    Only those can be cut short. A list of experts also runs in order, but on one input.
    """

    def __init__(self, model: nn.Module) -> None:
        self._order = list[str]()
        self._broken, self._made = set[str](), dict[str, set[Any]]()
        self._shapes: dict[str, object] = {}
        for path in (path for path, is_layer in units(model) if is_layer):
            layer = model.get_submodule(path)
            layer.register_forward_pre_hook(lambda _, a, k, path=path: self._enter(path, (a, k)), with_kwargs=True)
            layer.register_forward_hook(lambda _, __, result, path=path: self._leave(path, result))

    def _enter(self, path: str, inputs: Any) -> None:
        self._order.append(path)
        self._shapes[path] = [tensor.shape for _, tensor in tensors_in(inputs)]
        stack = path.rpartition(".")[0]
        if stack in self._made and not _follows(_nodes(inputs), self._made[stack]):
            self._broken.add(stack)

    def _leave(self, path: str, result: Any) -> None:
        self._made[path.rpartition(".")[0]] = _nodes(result)

    def stacks(self, original: nn.Module) -> list[Stack]:
        """`original` says which parameters are trained, as all of the watched copy's are."""
        runs = [(stack, list(run)) for stack, run in itertools.groupby(self._order, lambda at: at.rpartition(".")[0])]
        found = []
        for stack, run in runs:
            layers = list(original.get_submodule(stack).children())
            is_whole = run == [paths.join(stack, str(at)) for at in range(len(layers))]
            if is_whole and stack not in self._broken and sum(stack == other for other, _ in runs) == 1:
                kinds = zip(_kinds(original, layers), map(self._shapes.get, run), strict=True)
                found.append(Stack(stack, _stand_ins([*kinds])))
        return found


def _nodes(value: Any) -> set[Any]:
    return {tensor.grad_fn for _, tensor in tensors_in(value) if tensor.grad_fn}


def _follows(nodes: set[Any], earlier: set[Any]) -> bool:
    oldest, seen = min((node._sequence_nr() for node in earlier), default=0), set(nodes)
    while nodes and nodes.isdisjoint(earlier):
        before = {each for node in nodes for each, _ in node.next_functions if each and each._sequence_nr() >= oldest}
        nodes = before - seen
        seen |= before
    return bool(nodes)


def _kinds(model: nn.Module, layers: Sequence[nn.Module]) -> list[object]:
    """Numbers are left out, since a layer's index makes no other kind. A config may list a kind for each layer."""
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config"))}
    settings = [value for config in configs.values() for value in getattr(config, "__dict__", {}).values()]
    listed = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(layers)]

    def described(name: str, module: nn.Module) -> object:
        flags = {key: value for key, value in vars(module).items() if isinstance(value, bool | str | None)}
        held = [(each.shape, each.requires_grad) for each in module.parameters(recurse=False)]
        return name, type(module), held, flags

    # The first layer that is trained may have no gradient to pass on.
    trained = [any(each.requires_grad for each in layer.parameters()) for layer in layers]
    return [
        ([values[at] for values in listed], any(trained[:at]), [*itertools.starmap(described, layer.named_modules())])
        for at, layer in enumerate(layers)
    ]


def _stand_ins(kinds: Sequence[object]) -> tuple[int, ...]:
    """The first and last layers stand for themselves, since they shard and gather the sequence.

    The copy is a prefix, because a model may look a layer's kind up by its position.
    """
    middle = [kinds.index(kind, 1) for kind in kinds[1:-1]]
    return (0, *middle, kinds.index(kinds[-1], max(middle, default=0) + 1)) if len(kinds) > 1 else (0,)


def shallow_copy(model: nn.Module, stacks: Sequence[Stack]) -> nn.Module:
    copy = twin(model)
    for stack in stacks:
        members = copy.get_submodule(stack.path)._modules
        for at in range(stack.kept, len(stack.stand_ins)):
            del members[str(at)]
    return copy


def at_full_depth(traced: Sequence[str], stacks: Sequence[Stack]) -> list[tuple[str, int]]:
    """From the modules that a shallow copy ran, those of the model, each with the position of its stand-in.

    What runs between two layers is repeated with the first.
    """
    starts: Mapping[str, int] = {path: at for at, path in enumerate(traced)}
    full = list(zip(traced, itertools.count()))
    for stack in sorted(stacks, key=lambda each: -starts[paths.join(each.path, "0")]):
        places = [starts[paths.join(stack.path, str(at))] for at in range(stack.kept)]
        blocks = list(itertools.pairwise([*places, places[-1] + 1]))
        full[places[0] : places[-1] + 1] = [
            (traced[at] if at > blocks[stand_in][0] else paths.join(stack.path, str(index)), at)
            for index, stand_in in enumerate(stack.stand_ins)
            for at in range(*blocks[stand_in])
        ]
    return full
