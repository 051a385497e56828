"""Finds the branches that no example took and that would handle a shard. An installed model refuses to run them."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import attrs

from codegen.frontend.gradients import Flow, Held
from codegen.frontend.tracing.graph import Value
from codegen.frontend.tracing.recording import Recording
from codegen.plan import paths
from codegen.runtime.install.branches import Branch

# They treat each element of a shard as they would in the full tensor.
_ELEMENTWISE = frozenset(
    "abs add add_ clamp clamp_ clip clone contiguous double dropout exp float gelu half isinstance masked_fill "
    "masked_fill_ mul mul_ nan_to_num relu sigmoid silu sub tanh to type_as where".split()
)
_SAME_ON_A_SHARD = _ELEMENTWISE | {"device", "dtype", "ndim", "requires_grad"}

# By module and function, the numbers of the branches.
Unreached = dict[str, dict[str, tuple[int, ...]]]


def find_unreached(flows: Iterable[tuple[Recording, Flow]]) -> Unreached:
    found: Unreached = {}
    for recording, flow in flows:
        coverage = recording.coverage
        for (path, name), taken in coverage.taken.items():
            function, seen = coverage.functions.get(path, {}).get(name), flow.seen.get(path)
            if function is None or not seen:
                continue
            branches = coverage.branches[function]
            ever = _held((pair for pairs in taken.values() for pair in pairs), seen)
            members, inside = _sharded_members(recording, flow, path), flow.is_in_boundary(path)
            returns_part = inside and any(value in seen for value in recording.graph.results(path))
            judge = _Judge(members, ever, returns_part, flow.is_rank_local(path))
            unsafe = [
                number
                for number, branch in enumerate(branches)
                if number not in taken and branch.after in taken
                if judge.is_unsafe(branch, _held(taken[branch.after], seen))
            ]
            if unsafe:
                own = found.setdefault(path, {})
                own[name] = tuple(sorted({*own.get(name, ()), *unsafe}))
    return found


def _held(variables: Iterable[tuple[str, Value]], seen: Mapping[Value, Held]) -> dict[str, Held]:
    return dict(sorted(((name, seen[value]) for name, value in variables if value in seen), key=lambda pair: pair[1]))


def _sharded_members(recording: Recording, flow: Flow, path: str) -> set[str]:
    """The attributes that lead to shards: weights, modules that take or give them, and methods that name those."""
    graph, seen = recording.graph, flow.seen[path]
    children = (child for call in graph.calls[path] for child in call.children)
    names = [child.path for child in children if any(v in seen for v in (*child.input_values, *child.output_values))]
    names += [value.name for value in seen if value.name]
    members = {paths.relative(name, path).partition(".")[0] for name in names if paths.is_under(name, path)}
    functions = recording.coverage.functions[path].values()
    while more := {f.__name__ for f in functions if members.intersection(f.__code__.co_names)} - members:
        members |= more
    return members


@attrs.frozen
class _Judge:
    """For one function of one module. `ever` tells of the variables that hold a shard or a partial sum at some time."""

    members: Collection[str]
    ever: Mapping[str, Held]
    returns_part: bool
    rank_local: bool

    def is_unsafe(self, branch: Branch, held: Mapping[str, Held]) -> bool:
        code = [each for each in branch.code if not _only_recomputes(each)]
        if not code or isinstance(code[-1], ast.Raise):
            return False
        nodes = list(_nodes(code))
        if isinstance(branch.choice, ast.IfExp):  # the arm takes the place of the other one
            nodes = list(_nodes([branch.choice.body, branch.choice.orelse]))
        elif branch.choice and isinstance(code[0], ast.Pass) and self._names_a_member(_nodes(branch.choice.body)):
            return True  # a step is skipped
        elif self.returns_part and any(isinstance(node, ast.Return) for node in nodes):
            return True
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        if Held.PARTIAL in (*map(held.get, names), *map(self.ever.get, assigned)) or self._names_a_member(nodes):
            return True
        if not (shards := names.intersection(held)) or _only_packs(code, shards):
            return False
        # Outside rank-local code, nothing sums the gradient of what is combined with a shard.
        return not self.rank_local or not _is_elementwise(code, shards)

    def _names_a_member(self, nodes: Iterable[ast.AST]) -> bool:
        return any(isinstance(node, ast.Attribute) and node.attr in self.members for node in nodes)


def _nodes(code: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for each in code for node in ast.walk(each))


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _only_recomputes(node: ast.AST) -> bool:
    """Activation checkpointing runs the code of the other branch."""
    if isinstance(node, ast.For):
        return all(map(_only_recomputes, [*node.body, *node.orelse]))
    calls = (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))
    simple = isinstance(node, ast.Assign | ast.Return | ast.expr)
    return isinstance(node, ast.FunctionDef) or (simple and any("checkpoint" in _called(call) for call in calls))


def _only_packs(code: Sequence[ast.AST], shards: set[str]) -> bool:
    """Whether shards are just put into a tuple or a list, as hidden states are for the caller."""
    nodes = list(_nodes(code))
    packed = {item for node in nodes if isinstance(node, ast.Tuple | ast.List) for item in node.elts}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    named = (node for node in nodes if isinstance(node, ast.Name) and node.id in shards)
    grows = [node for node in nodes if isinstance(node, ast.AugAssign | ast.BinOp)]
    for node in grows:  # `states += (x,)`
        left, right = (node.target, node.value) if isinstance(node, ast.AugAssign) else (node.left, node.right)
        packed |= {left, right} if any(isinstance(side, ast.Tuple | ast.List) for side in (left, right)) else set()
    packed |= {to for node in nodes if isinstance(node, ast.Assign) and node.value in grows for to in node.targets}
    return all(_called(call) in ("tuple", "list") for call in calls) and packed.issuperset(named)


def _is_elementwise(code: Sequence[ast.AST], given: set[str]) -> bool:
    shards = set(given)

    def has_shard(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute) and node.attr in _SAME_ON_A_SHARD - _ELEMENTWISE:
            return False
        return (isinstance(node, ast.Name) and node.id in shards) or any(map(has_shard, ast.iter_child_nodes(node)))

    assignments = [node for node in _nodes(code) if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    for node in filter(has_shard, assignments * len(assignments)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if not all(isinstance(target, ast.Name) for target in targets):
            return False
        shards.update(target.id for target in targets if isinstance(target, ast.Name))
    for inner in filter(has_shard, _nodes(code)):
        if isinstance(inner, ast.Call) and _called(inner) not in _ELEMENTWISE:
            return False
        if isinstance(inner, ast.Attribute) and inner.attr not in _SAME_ON_A_SHARD:
            return False
        if isinstance(inner, ast.Subscript | ast.For | ast.comprehension) or isinstance(
            getattr(inner, "op", 0), ast.MatMult
        ):
            return False
    return True
