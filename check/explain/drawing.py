"""Where the page draws things: one card for each group of equal boundaries, in the order of the forward pass."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

import attrs

from codegen.check.explain.report import Group, Report, layout_text
from codegen.plan import paths
from codegen.plan.contracts import resolve
from codegen.plan.records import Plan, placements_on

CARD_WIDTH = 440
LINE = 17
LANE = 14
_COLUMNS = 57
_GAP = 36
_INPUT, _RESULT = -1, -2


@attrs.frozen
class Card:
    """Each of `lines` is a CSS class and its text. The model's input and result have no group."""

    group: Group | None
    lines: list[tuple[str, str]]
    top: int
    height: int


@attrs.frozen
class Arrow:
    """`path` is SVG path data. Only an arrow between neighbours has room for its label, at `label_y`."""

    path: str
    label: str
    label_y: int | None
    backward: bool


@attrs.frozen
class Drawing:
    """Cards start at x = 0. Arrows that skip cards run to their left, and arrows to the next layer to their right."""

    cards: list[Card]
    arrows: list[Arrow]
    left: int
    width: int
    height: int


def draw(plan: Plan, report: Report) -> Drawing:
    order, links = _fold(plan, report)
    cards: list[Card] = []
    top = 4
    for node in order:
        group = report.boundaries[node] if node >= 0 else None
        lines = _lines(group) if group else [("end", "input" if node == _INPUT else "result")]
        cards.append(Card(group, lines, top, len(lines) * LINE + 16))
        top += cards[-1].height + (_GAP if links else 12)

    position = {node: at for at, node in enumerate(order)}
    spans = sorted(
        ((position[a], position[b], label) for (a, b), label in links.items()), key=lambda s: abs(s[1] - s[0])
    )
    lanes: dict[bool, list[set[int]]] = {False: [], True: []}
    arrows = []
    for start, stop, label in spans:
        source, target, backward = cards[start], cards[stop], stop <= start
        if stop == start + 1:
            path = f"M{CARD_WIDTH // 2} {source.top + source.height}V{target.top - 2}"
            arrows.append(Arrow(path, label, target.top - _GAP // 2 + 3, False))
            continue
        edge, outward = (CARD_WIDTH, 1) if backward else (0, -1)
        x = edge + outward * (10 + LANE * claim_lane(lanes[backward], start, stop))
        path = f"M{edge} {source.top + source.height - 10}H{x}V{target.top + 10}H{edge + 2 * outward}"
        arrows.append(Arrow(path, label, None, backward))
    left, right = (14 + LANE * len(lanes[side]) for side in (False, True))
    return Drawing(cards, arrows, left, left + CARD_WIDTH + right, top)


def claim_lane(lanes: list[set[int]], start: int, stop: int) -> int:
    """The innermost lane that is free between two cards, counted from 1."""
    passed = set(range(2 * min(start, stop) + 1, 2 * max(start, stop) + 1)) or {2 * start, 2 * start + 1}
    if start > stop:
        passed |= {2 * stop, 2 * start + 1}
    free = next((number for number, lane in enumerate(lanes) if not lane & passed), len(lanes))
    lanes += [set()] * (free == len(lanes))
    lanes[free] |= passed
    return free + 1


def _lines(group: Group) -> list[tuple[str, str]]:
    lines = [("name", pattern) for pattern in group.patterns]
    lines.append(("kind", f"{len(group.modules)} x {group.class_name or '?'}, {group.form}"))
    lines += [("move", str(transition)) for transition in group.transitions if transition.side == "entry"]
    lines += [("shard", text) for text in group.unmoved]
    lines += [("move", f"calls {target}") for target in group.injected]
    lines += [("shard", f"{name} {layout}") for name, layout in group.parameters.items()]
    lines += [("move", str(transition)) for transition in group.transitions if transition.side == "exit"]
    lines += [("sum", f"gradient sum on {line}") for line in group.gradient_sums]
    return wrapped(lines)


def wrapped(lines: Iterable[tuple[str, str]], columns: int = _COLUMNS) -> list[tuple[str, str]]:
    return [(kind, part) for kind, text in lines for part in textwrap.wrap(text, columns, subsequent_indent="  ")]


def _fold(plan: Plan, report: Report) -> tuple[list[int], dict[tuple[int, int], str]]:
    """The groups in the order in which the forward pass first enters them, and the placements that pass between."""
    group_of = {path: number for number, group in enumerate(report.boundaries) for path in group.modules}
    if not plan.dataflow:
        return list(range(len(report.boundaries))), {}
    import networkx  # slow to import, and a hand-written plan has no dataflow

    sites, axes = resolve(plan), plan.mesh_dim_names
    flow = networkx.DiGraph()
    labels: dict[tuple[int, int], set[str]] = defaultdict(set)
    edges = [(*pair, edge) for edge in plan.dataflow for pair in edge.pairs()]
    for producer, consumer, edge in edges:
        # A null port is the code of an enclosing module: it sends after its entry, and receives before its exit.
        flow.add_edges_from([((path, "in"), (path, "out")) for path in (producer, consumer)])
        flow.add_edge(
            (producer, "in" if edge.output is None else "out"), (consumer, "out" if edge.input is None else "in")
        )
        start = _INPUT if not producer and edge.output is None else group_of.get(producer)
        stop = _RESULT if not consumer and edge.input is None else group_of.get(consumer)
        if start is not None and stop is not None:
            sent = sites[producer].entry.out_dst.get(edge.output) if start >= 0 and edge.output else edge.received
            labels[start, stop].add(layout_text(axes, placements_on(sent, axes)))

    # A module that is called twice closes a cycle, whose members then go by name.
    acyclic = networkx.condensation(flow)
    members = {n: sorted(found, key=lambda s: paths.natural_key(s[0])) for n, found in acyclic.nodes(data="members")}
    walk = networkx.lexicographical_topological_sort(acyclic, key=lambda n: paths.natural_key(members[n][0][0]))
    entered = [group_of[path] for n in walk for path, _ in members[n] if path in group_of]
    ends = {node for link in labels for node in link}
    middle = dict.fromkeys([*entered, *range(len(report.boundaries))])
    order = [*ends & {_INPUT}, *middle, *ends & {_RESULT}]
    return order, {link: " | ".join(sorted(texts)) for link, texts in labels.items()}
