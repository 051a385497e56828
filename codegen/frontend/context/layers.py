"""Which parts of a layer can run on a shard of the tokens, judged by the operators that they ran."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from codegen.frontend.context.calls import CACHE, Taken
from codegen.frontend.context.streams import find_streams, parts_of
from codegen.frontend.layers import TOKENS, length_of, long_calls
from codegen.frontend.tracing.graph import CUSTOM, Call, Graph, Op, Unsafe, Value, by_port, calls_of
from codegen.frontend.tracing.propagate import Mask, Split
from codegen.frontend.tracing.rules import Links, links_of
from codegen.plan import paths
from codegen.plan.placement import Zigzag, part_of

Ports = dict[int | str, Zigzag | None]

_RANDOM = frozenset("uniform bernoulli normal rand_like randn_like".split())
_DRAWS = _RANDOM | frozenset("rand randn randint dropout feature_dropout".split())
_CHOICES = frozenset("topk argmax max sort".split())
# What sends each token to its experts and back. No rule follows tokens through these, so numbers have to.
_ROUTING = frozenset(
    "sort index index_select index_add index_put index_copy gather scatter scatter_add nonzero histc bincount arange "
    "one_hot _unique2 repeat_interleave select".split()
)
_COUNTING = frozenset("sum any max min".split())


class Fault(Unsafe):
    """A reason for which the module of this call needs the full sequence."""

    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(reason)
        self.call = call


def two_shards(length: int) -> Mask:
    """No block structure of the model's can line up with these."""
    inner = (np.arange(length) >= 1) & (np.arange(length) <= length // 2)
    return np.stack([~inner, inner])


class Layer:
    """`gathered` are the inner modules that get the full sequence, with the reasons."""

    def __init__(self, graph: Graph, path: str, taken: Sequence[Taken], gathered: Mapping[str, str]) -> None:
        self.graph, self.path, self.gathered = graph, path, dict(gathered)
        self.calls = graph.calls[path]
        streams = {call: find_streams(graph, call, taken) for call in self.calls}
        self._parts = {call: parts_of(found) for call, found in streams.items()}
        if len(set(map(len, self._parts.values()))) > 1:
            raise Unsafe("it joins several sequences only at times")
        self._is_joined = any(streams.values())
        self.long = list(self.calls) if self._is_joined else long_calls(self.calls)
        self.samples = {call.scenario: call for call in reversed(self.long)}.values()  # the first of each scenario
        if not any(self.length(call) > 2 for call in self.calls):
            raise Unsafe("its example inputs have fewer than three tokens")
        self.taken = [each for each in taken if not self._is_gathered(each.call)]
        self.attentions = {each.call.path: each for each in self.taken if each.kind != CACHE}
        self.routers: set[str] = set()
        self._skipped = {index for each in self.taken for index in range(each.start, each.stop)}
        own = (
            op for op in graph.ops_of(*self.long) if op.index not in self._skipped and not self._is_gathered(op.call)
        )
        self._linked = [(op, links_of(op)) for op in own]
        joined = [(graph.ops[each.start], each.links) for each in self.taken if each.is_in(self.long)]
        seeds = {
            (value, TOKENS): self.shards(call)[:, place]
            for call in self.long
            for value, place in (streams[call] or dict.fromkeys(call.ends, range(length_of(call)))).items()
        }
        self.split = Split([*self._linked, *joined], seeds)
        self.reporters: set[str] = set()

    def examine(self) -> None:
        """Raises the first Fault."""
        # A matmul of tokens with tokens smears the split over the layer, whose first operator would then get the blame.
        if any(len(self.split.masks(call.input_values[0])) > 1 for call in self.long):
            for each in self.attentions.values():
                raise Fault(each.call, "it relates tokens to each other outside its attention function")
        for op, links in self._linked:
            self._examine_op(op, links)
        for call in (inner for outer in self.calls for inner in outer.walk() if not self._is_gathered(inner)):
            for name in call.wrote:
                raise Fault(call, f"it changes its {name} as it runs")
        self._examine_attention()
        self._examine_leaks()
        for path in [self.path, *self.gathered, *self.attentions]:
            self._examine_ports(path)
        for name, value in self.graph.tensors.items():
            if value.weight and len(value.shape) > 1 and not value.consumers and paths.is_under(name, self.path):
                call = next(self.graph.calls[at][0] for at in paths.ancestors(name) if self.graph.calls.get(at))
                if not self._is_gathered(call) and not any(paths.is_under(name, router) for router in self.routers):
                    raise Fault(call, f"{paths.relative(name, call.path)} did not run on the example inputs")

    def dim_of(self, value: Value | None) -> int | None:
        return next(iter(self.split.masks(value)), None) if value else None

    def length(self, call: Call) -> int:
        return self._parts[call][-1].stop if self._is_joined else length_of(call)

    def shards(self, call: Call) -> Mask:
        """Those that are tried. Of a joined sequence, a rank may hold nothing of some part."""
        positions = np.arange(self.length(call))
        return np.vstack([two_shards(len(positions)), *(~np.isin(positions, part) for part in self._parts[call])])

    def placement_of(self, value: Value) -> Zigzag | None:
        if (dim := self.dim_of(value)) is None:
            return None
        parts = ((at, self.shards(call)[:, part]) for call in self.long for at, part in enumerate(self._parts[call]))
        return Zigzag(dim, next((at for at, mask in parts if np.array_equal(mask, self.split.masks(value)[dim])), None))

    def ports(self, path: str, side: str) -> Ports:
        """For each of a module's "inputs" or "outputs", how its tokens are sharded, or None."""
        calls = calls_of(path, self.calls)
        every, long = (by_port(getattr(call, side) for call in some) for some in (calls, calls_of(path, self.long)))
        found = {key: set(map(self.placement_of, long.get(key, ()))) or {None} for key in every}
        if any(len(each) > 1 for each in found.values()):
            raise Fault(calls[0], "one of its arguments or results runs along the sequence only at times")
        ports = {key: each.pop() for key, each in found.items()}
        if (path, side) == (self.path, "outputs"):  # the last layer may return None for a part that nothing needs
            parts = (Zigzag(TOKENS, at) for at in range(len(self._parts[calls[0]])))
            absent, dropped = [key for key in every if not every[key]], [z for z in parts if z not in ports.values()]
            ports |= dict(zip(absent, dropped, strict=False))
        return ports

    def is_reported(self, value: Value) -> bool:
        """Whether only the model's caller sees this replicated tensor, which every rank has computed alike."""
        return self.dim_of(value) is None and self.graph.is_reported_in(value, (*self.gathered, *self.attentions))

    def has_sharded_work(self) -> bool:
        return bool(self.attentions) or any(op.weight for op, _ in self._linked)

    def work(self) -> object:
        """Equal for layers that differ only in their surroundings, which one numerical proof can serve."""
        ops = (op.signature(self.path, lambda value: (value.shape, self.dim_of(value))) for op, _ in self._linked)
        return *ops, *sorted(paths.relative(path, self.path) for path in self.gathered)

    def _is_gathered(self, call: Call) -> bool:
        return any(inner.path in self.gathered for inner in call.outward())

    def _runs_along(self, value: Value, dim: int) -> bool:
        """Whether this dimension is exactly the sequence, or one of its parts."""
        mask, placement = self.split.mask((value, dim)), self.placement_of(value)
        if mask is None or placement is None:
            return False
        return placement.part is not None or any(np.array_equal(mask, self.shards(call)) for call in self.long)

    def _examine_op(self, op: Op, links: Links) -> None:
        """Only operators that treat every token alike, wherever it stands, may see a shard."""
        if op.mutates and op.inputs[0].root.name:
            raise Fault(op.call, "it changes a weight or a buffer as it runs")
        dims = [(value, dim) for value in (*op.inputs, *op.outputs) for dim in self.split.masks(value)]
        if any(value.name for value, _ in dims):
            raise Fault(op.call, "it holds a tensor that runs along the sequence")
        if len({value for value, _ in dims}) < len(set(dims)):
            raise Fault(op.call, "it relates tokens to each other in its own code")
        alike, flat = {dim for group in links.same for dim in group}, self.split.flat
        for sides in links.regrouped:
            # The batch, or a token's choices, may be merged with the tokens.
            split = [[dim for dim in side if self.split.mask(dim) is not None] for side in sides]
            if all(len(each) == 1 for each in split) and np.array_equal(flat(sides[0]), flat(sides[1])):
                alike.update(split[0] + split[1])
        for full, _, part in links.parts if self._is_joined else ():  # the sequence may be joined, or taken apart
            if self._runs_along(*full) and self._runs_along(*part) and self.placement_of(full[0]) == Zigzag(full[1]):
                alike.update((full, part))
        if op.name == CUSTOM and any(value.root.differentiable for value in op.inputs):
            raise Fault(op.call, f"it uses {CUSTOM}")
        # Each rank draws its own numbers here, so they would disagree on an entire sample, as in stochastic depth.
        if op.name in _DRAWS and not any(map(self.split.splits, op.outputs)) and _draws(op):
            raise Fault(op.call, "it draws one random number for many tokens")
        if alike.issuperset(dims) or op.name in _RANDOM:
            return
        counts = op.name in _COUNTING and not op.inputs[0].root.differentiable
        if (op.name in _ROUTING or counts) and (router := self._router_around(op)):
            self.routers.add(router)
        else:
            raise Fault(op.call, f"`{op.name}` in it works across tokens")

    def _router_around(self, op: Op) -> str | None:
        """The smallest module that chooses among weights for each token, and applies them."""
        for call in op.call.outward():
            if call.path == self.path or any(paths.is_under(path, call.path) for path in self.attentions):
                return None
            ops = self.graph.ops_of(call)
            choice = next((at for at, inner in enumerate(ops) if inner.name in _CHOICES), len(ops))
            if any(inner.weight for inner in ops[choice:]) and all(map(self.split.splits, call.ends)):
                return call.path
        return None

    def _examine_attention(self) -> None:
        for each in self.taken:
            if each.call.path not in self.attentions:
                raise Fault(each.call, "it keeps a cache, and does not call an attention function")
            if each.fault:
                raise Fault(each.call, each.fault)
            if each.kind not in (CACHE, self.attentions[each.call.path].kind):
                raise Fault(each.call, "it calls attention functions of two kinds")
            if not each.is_in(self.long):
                continue
            if any(self.placement_of(value) != Zigzag(dim) for value, dim in each.along):
                raise Fault(each.call, "its attention is not among the tokens of its input")
            if any(map(self.split.splits, each.full)):
                raise Fault(each.call, "its mask depends on its input")
        for path in self.attentions:
            for inner in [*self.gathered, *self.attentions]:
                if inner != path and paths.is_under(inner, path):
                    reason = self.gathered.get(inner, "it attends too")
                    raise Fault(self.graph.calls[path][0], f"in {paths.relative(inner, path)}, {reason}")

    def _examine_leaks(self) -> None:
        """Shards and gradients cross only where the plan can see them."""
        graph, sharded = self.graph, self.split.splits
        for path in [*self.gathered, self.path]:
            first = graph.calls[path][0]
            entering, leaving = graph.leaks(path)
            hidden = [value for value in leaving if not self._goes_to_caller(value, path)]
            if any(value.root.differentiable or sharded(value) for value in (*entering, *hidden)):
                raise Fault(first, "it shares a tensor with code outside it, other than by argument or result")
            if graph.changes_argument(path):
                raise Fault(first, "it changes an argument in place")
        for call in self.long:
            made = (value for op in graph.ops_of(call) for value in op.outputs)
            streams = [v for v in call.output_values if part_of(self.placement_of(v)) is not None] or call.ends[1:]
            for value in dict.fromkeys(value for value in made if value not in streams):
                later = [op for op in value.consumers if not call.holds(op) and op.index not in self._skipped]
                if sharded(value) and (value.returned or later or value in call.output_values):
                    self._examine_report(call, value, later)
                elif value.returned and value.root.differentiable and not self.is_reported(value):
                    handed = any(value in c.output_values for at in self.gathered for c in calls_of(at, [call]))
                    if value not in call.output_values and (handed or not self._is_gathered(value.producer.call)):  # type: ignore[union-attr]
                        raise Fault(value.producer.call, "a hook takes a tensor from it")  # type: ignore[union-attr]

    def _goes_to_caller(self, value: Value, path: str) -> bool:
        """Whether it leaves the module only by a hook, for the model's result and code that runs after the layer."""
        takers = (op for op in value.consumers if not self.graph.inside(op, path))
        return value.returned and not value.stashed and not any(self.graph.inside(op, self.path) for op in takers)

    def _examine_report(self, call: Call, value: Value, later: Sequence[Op]) -> None:
        """A shard that reaches the model's caller is gathered when the module around the layer returns."""
        givers = [inner for inner in call.walk() if value in inner.output_values]
        holder, (dim, mask) = call.parent, next(iter(self.split.masks(value).items()))
        assert holder is not None and value.producer is not None
        tiled = np.tile(self.shards(call), value.shape[dim] // self.length(call))
        if not givers or any(map(holder.holds, later)) or not np.array_equal(mask, tiled):
            raise Fault(value.producer.call, "code outside the layer uses a tensor of its tokens")
        if later and value not in holder.output_values:
            raise Fault(value.producer.call, "it keeps a tensor of its tokens for later")
        for giver in (inner for inner in givers if inner.hooked or inner is call):
            for outer in (giver.parent or giver).outward():
                if outer.path in self.attentions or outer.path in self.gathered:
                    raise Fault(outer, "a module inside it reports a tensor of its tokens")
            self.reporters.add(giver.path)

    def _examine_ports(self, path: str) -> None:
        inputs, outputs = self.ports(path, "inputs"), self.ports(path, "outputs")
        for outer in self.calls:
            for call in calls_of(path, [outer]):
                sides: list[tuple[Any, Ports]] = [(call.inputs, inputs), (call.outputs, outputs)]
                for values, ports in sides[: 1 if path == self.path and not self._is_joined else 2]:
                    along = [(value, z.dim) for key, z in ports.items() if z for value in values.get(key, ())]
                    if not all(self._fits(outer, value, dim) for value, dim in along):
                        raise Fault(call, self.gathered.get(path, "it takes tokens in another shape than the layer"))
                if not (next(iter(outputs.values()), None) and any(z and z.dim for z in inputs.values())):
                    raise Fault(call, self.gathered.get(path, "it does not map tokens to tokens"))
                others = [v for key, values in call.outputs.items() if outputs[key] is None for v in values]
                if path in self.attentions and path not in self.gathered and not all(map(self.is_reported, others)):
                    raise Fault(call, "the model uses its attention weights")

    def _fits(self, call: Call, value: Value, dim: int) -> bool:
        return self._runs_along(value, dim) if self._is_joined else value.shape[dim] == length_of(call)


def _draws(op: Op) -> bool:
    return bool(op.arguments.get("train", True)) and op.arguments.get("p") != 0


def enclosing(call: Call, layer: str) -> str:
    """The innermost module of the layer in which a call runs. A shared module may have its name elsewhere."""
    return next(inner.path for inner in call.outward() if paths.is_under(inner.path, layer))
