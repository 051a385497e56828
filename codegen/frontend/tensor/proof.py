"""The proof of a split: each rank's share of a module is run, and must compute its shard of the full run.

The same runs find the attributes, such as head counts, that have to change with the shards.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from codegen.frontend.tracing.graph import Call, Op, Unsafe, Value, calls_of
from codegen.frontend.tracing.propagate import Split
from codegen.frontend.tracing.recording import Recording, module_state, recorded_value
from codegen.frontend.tracing.rerun import Rerun
from codegen.frontend.tracing.sizes import answering_reads
from codegen.frontend.tracing.skeleton import hidden_tensors, hollow
from codegen.frontend.tracing.tracer import Tracer, passed
from codegen.harness.comparison import TENSOR_PROOF, Results, first_mismatch
from codegen.plan import paths
from codegen.plan.errors import first_line
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.attributes import LocalView
from codegen.runtime.sharding.modules import named_tensors

_MOST_TRIES = 600


def prove(
    recording: Recording, path: str, split: Split, gathered: Collection[str]
) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """Returns the full value of each attribute that was read, and the ranks' values of those that must change.

    It searches depth first, in the order of reading, and leaves an attribute alone wherever that works.
    """
    proof, furthest = _Proof(recording, split, gathered), (-1, "")
    recording.snapshots(path)  # first, since it may build the model anew
    with answering_reads(dict(recording.model.get_submodule(path).named_modules()), proof.attribute):
        # Stopping at the first wrong shape is quick, but mistaken where a shard takes another branch.
        for proof.impatient in (True, False):
            choices: dict[str, int] = {}
            for _ in range(_MOST_TRIES):
                failure = proof.attempt(recording.graph.calls[path], choices)
                if failure is None:
                    return proof.read, {name: proof.options[name][at] for name, at in choices.items() if at}
                furthest = max(furthest, (proof.progress, failure))
                order = list(proof.options)
                while order and choices.get(order[-1], 0) + 1 == len(proof.options[order[-1]]):
                    order.pop()
                if not order:
                    break
                choices = {name: choices.get(name, 0) + (name == order[-1]) for name in order}
    raise Unsafe(f"no change of its attributes makes a shard compute its part ({furthest[1]})")


def prove_along_sequence(recording: Recording, call: Call, split: Split, gathered: Collection[str]) -> None:
    """One call of a layer on shards of the sequence."""
    if failure := _Proof(recording, split, gathered, keeps_state=False).attempt([call], {}):
        raise Unsafe(f"a shard of the sequence does not give its part ({failure})")


class _Proof:
    """The `gathered` modules run on full tensors, so the recording answers for them."""

    def __init__(self, recording: Recording, split: Split, gathered: Collection[str], keeps_state: bool = True) -> None:
        self.recording, self.split, self.gathered, self.keeps_state = recording, split, gathered, keeps_state
        self.sizes = split.local_sizes()
        self.read: dict[str, Any] = {}
        self.options: dict[str, list[tuple[Any, ...]]] = {}
        self.choices: Mapping[str, int] = {}
        self.rank: int | None = None
        self.progress = 0
        self.impatient = False

    def attempt(self, calls: Sequence[Call], choices: Mapping[str, int]) -> str | None:
        self.choices, self.options, self.progress = choices, {}, 0
        try:
            for rank in range(self.split.ranks):
                for call in calls:
                    _RankRun(self, call, rank).run()
        except Exception as error:
            return str(error) if isinstance(error, Unsafe) else first_line(error)
        return None

    def shard(self, rank: int, value: Value | None, tensor: Tensor) -> Tensor:
        masks = self.split.masks(value) if value else {}
        if value and value.hollow:
            return hollow(self.split.local_shape(value, rank))
        for dim, mask in masks.items():
            tensor = tensor.index_select(dim, torch.from_numpy(np.flatnonzero(mask[rank])))
        return tensor if masks else tensor.clone()

    def attribute(self, name: str, full: Any) -> Any:
        """What the running rank sees when it reads an attribute."""
        numbers = list(full) if isinstance(full, tuple | list) else [full]
        if self.rank is None:
            return full
        if not numbers or any(type(number) is not int for number in numbers):
            is_settings = hasattr(full, "__dict__") and not callable(full) and not isinstance(full, Tensor | dict)
            return _SpyView(full, name, self.attribute) if is_settings else full
        self.read[name] = full
        if name not in self.options and any(number in self.sizes for number in numbers):
            ranks = self.split.ranks
            if isinstance(full, int):
                changed: list[tuple[Any, ...]] = list(self.sizes[full])
            else:
                changed = [tuple(map(list, zip(*(self.sizes.get(n, [(n,) * ranks])[0] for n in full), strict=True)))]
            self.options[name] = [(full,) * ranks, *changed]
        return type(full)(self.options[name][self.choices.get(name, 0)][self.rank]) if name in self.options else full


class _RankRun(Tracer):
    """Checks the operands of each made-up operator, and answers with the rank's shard of the recorded result."""

    def __init__(self, proof: _Proof, call: Call, rank: int) -> None:
        self._proof, self._rank = proof, rank
        self._rerun = Rerun(proof.recording, call, functools.partial(proof.shard, rank))
        super().__init__(self._rerun.module, call.path)
        graph = proof.recording.graph
        ops = [op for op in graph.ops_of(call) if not any(graph.inside(op, path) for path in proof.gathered)]
        self._expected = (op for op in ops if op.faked)
        self._in_step = iter(ops if proof.impatient else ())

    def run(self) -> None:
        proof, rerun = self._proof, self._rerun
        with (
            rerun.entered(dict.fromkeys(proof.gathered, self._answer)) as (args, kwargs),
            contextlib.ExitStack() as undo,
        ):
            for name, owner, attribute, tensor in list(named_tensors(rerun.module)):
                value = proof.recording.tensors[paths.join(rerun.call.path, name)]
                if proof.split.splits(value):
                    shard = rerun.change(value, tensor)
                    undo.callback(setattr, owner, attribute, tensor)
                    setattr(owner, attribute, nn.Parameter(shard, False) if isinstance(tensor, nn.Parameter) else shard)
                self.own(name, getattr(owner, attribute)).hollow = value.hollow
            undo.callback(setattr, proof, "rank", None)
            with self.watching():
                proof.rank = self._rank
                result = rerun.module(*args, **kwargs)
        if next(self._expected, None):
            raise Unsafe("a matmul is skipped")
        self._compare([tensor for _, tensor in tensors_in(result)], rerun.call.index, "results", "its result")
        self._compare_numbers_written()
        if proof.keeps_state:
            kept = hidden_tensors((args, kwargs, module_state(rerun.module)), proof.recording.shared())
            self._compare(kept, rerun.call.index, "state", "its state")

    def _compare_numbers_written(self) -> None:
        """An attribute must get the value of the full run, or else change by as much, as a counter does."""
        for call in (call for calls in self.graph.calls.values() for call in calls):
            full = [each.wrote for each in calls_of(call.path, [self._rerun.call])]
            for name, (before, after) in call.wrote.items():
                wanted = [wrote[name] for wrote in full if name in wrote]
                numbers = isinstance(after, int | float)
                if numbers and not any(after == b or (after - (before or 0)) == b - (a or 0) for a, b in wanted):
                    raise Unsafe(f"it writes another value to {name}")

    def ran(self, op: Op, result: Any) -> None:
        full = next(self._in_step, None)
        if full is None or full.name != op.name:
            self._in_step = iter(())
        elif [v.shape for v in op.outputs] != [self._proof.split.local_shape(v, self._rank) for v in full.outputs]:
            raise Unsafe(f"`{op.name}` gives another shape")

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        full = next(self._expected, None)
        if full is None or full.name != op.name:
            raise Unsafe("it runs other matmuls")
        self._compare(passed(args, kwargs), full.index, "operands", f"`{op.name}`'s operand")
        return self._rerun.restored(full.index, "made up")

    def _answer(self, call: Call, _: Any, args: Any, kwargs: Any) -> Any:
        if call is self._rerun.call:
            raise Unsafe("it calls an inner module more often")
        with self.pause():
            self._compare(passed(args, kwargs), call.index, "arguments", "an inner module's argument")
            return self._rerun.restored(call.index, "returned")

    def _compare(self, got: list[Tensor], index: int, moment: str, name: str) -> None:
        want = []
        for full in self._rerun.snapshots[index, moment]:
            shard = self._rerun.change(value := recorded_value(full), full)
            want.append(shard.to("meta") if value and value.hollow else shard)
        if found := first_mismatch(Results.of(want, name), [Results.of(got, name)], TENSOR_PROOF):
            raise Unsafe(f"{found.name} {found.mismatch}")
        self._proof.progress += 1


class _SpyView(LocalView):
    def __init__(self, shared: object, name: str, answer: Callable[[str, Any], Any]) -> None:
        super().__init__(shared)
        self._spy = name, answer

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        prefix, answer = self._spy
        return answer(f"{prefix}.{name}", found) if type(found) is int and not name.startswith("_") else found
