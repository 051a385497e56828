"""Runs a block that calls expert modules in its own loop, so that all of them can work at once on other ranks.

The first pass runs on a copy of the block, notes what each expert is given, and answers with zeros. The second runs on
the block itself with the real answers. Modules that run before the experts, such as the router, run only once.
"""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.paths import natural_key
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.generators import generator_for
from codegen.runtime.sharding.modules import overridden

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def expert_modules(container: nn.Module) -> dict[str, nn.Module]:
    """A member with no parameters, such as an identity, costs nothing and runs wherever its tokens are."""
    members = sorted(container.named_children(), key=lambda member: natural_key(member[0]))
    return {name: member for name, member in members if next(member.parameters(), None) is not None}


class _PastTheExperts(BaseException):
    """Ends the first pass."""


class TwoPasses:
    def __init__(self, block: nn.Module, experts: Sequence[nn.Module], path: str) -> None:
        self._block, self._experts, self._path = block, experts, path
        self._others = list(_callable_children(block, set(experts)))
        self._calls = {module: module._call_impl for module in self._others}
        self._earlier: deque[tuple[Any, Any]] = deque()

    @property
    def earlier_tensors(self) -> list[Tensor]:
        """What the modules before the experts gave."""
        return [tensor for result, _ in self._earlier for _, tensor in tensors_in(result)]

    def first(
        self, forward: Any, arguments: Any, keywords: Any, answer: Callable[[Tensor], Tensor]
    ) -> list[list[Tensor]]:
        """For each expert, the rows of each of its calls."""
        calls: list[list[Tensor]] = [[] for _ in self._experts]
        tensors = (value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor))
        self._generator = generator_for(next(tensors).device)
        self._start = self._generator.get_state()

        def note(mine: list[Tensor], *given: Tensor, **named: Tensor) -> Tensor:
            (rows,) = (*given, *named.values())
            mine.append(rows)
            return answer(rows)

        def run_once(module: nn.Module, *given: Any, **named: Any) -> Any:
            if any(calls) and next(module.parameters(), None) is not None:
                raise _PastTheExperts
            result = self._calls[module](*given, **named)
            if any(calls):
                return result
            self._earlier.append((result, self._generator.get_state()))
            return map_tensors(Tensor.clone, result)  # the block may change it in place, in both passes

        stubs = {expert: functools.partial(note, mine) for expert, mine in zip(self._experts, calls, strict=True)}
        stubs |= {module: functools.partial(run_once, module) for module in self._others}
        arguments, keywords = [*map(_cloned, arguments)], {name: _cloned(value) for name, value in keywords.items()}
        with _answering(stubs), contextlib.suppress(_PastTheExperts):
            forward.__func__(_scratch_copy(self._block), *arguments, **keywords)
        self._between = self._generator.get_state()
        return calls

    def second(self, forward: Any, arguments: Any, keywords: Any, answers: Sequence[Sequence[Tensor]]) -> Any:
        waiting = [deque(mine) for mine in answers]

        def answer(mine: deque[Tensor], *given: Tensor, **named: Tensor) -> Tensor:
            (rows,) = (*given, *named.values())
            if not mine or mine[0].shape[:-1] != rows.shape[:-1]:
                raise RuntimeError(f"{self._path}: the block did not call its experts alike in two passes")
            return mine.popleft()

        def recall(module: nn.Module, *given: Any, **named: Any) -> Any:
            if not self._earlier:
                return self._calls[module](*given, **named)
            result, state = self._earlier.popleft()
            self._generator.set_state(state)
            return result

        stubs = {expert: functools.partial(answer, mine) for expert, mine in zip(self._experts, waiting, strict=True)}
        stubs |= {module: functools.partial(recall, module) for module in self._others}
        experts_drew = not torch.equal(self._between, self._generator.get_state())
        self._generator.set_state(self._start)
        with _answering(stubs):
            output = forward(*arguments, **keywords)
        if experts_drew:  # or they would draw the same numbers next time
            torch.rand((), device=self._generator.device)
        return output


def _callable_children(module: nn.Module, experts: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _CONTAINERS) or experts.intersection(child.children()):
            yield from _callable_children(child, experts)
        elif child not in experts:
            yield child


def _answering(stubs: Mapping[nn.Module, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """In place of `__call__`, so that a module's hooks run only when it does."""
    return overridden([(module, "_call_impl", stub) for module, stub in stubs.items()])


def _scratch_copy(block: nn.Module) -> nn.Module:
    """Takes what the first pass writes: counters, statistics, a stored loss."""
    scratch = object.__new__(type(block))
    own = vars(block).items()
    vars(scratch).update({name: copy.copy(v) if isinstance(v, list | dict) else _cloned(v) for name, v in own})
    scratch._buffers.update({name: _cloned(buffer) for name, buffer in block._buffers.items()})
    for name, parameter in block._parameters.items():
        if parameter is not None and parameter.dim() < 2 and not parameter.requires_grad:  # as a balancing bias is
            scratch._parameters[name] = nn.Parameter(parameter.clone(), False)
    return scratch


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
