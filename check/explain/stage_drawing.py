"""Where the page draws the pipeline: the stages from top to bottom, each in the column of its rank."""

from collections.abc import Sequence

import attrs

from codegen.check.explain.drawing import CARD_WIDTH, LANE, LINE, Arrow, claim_lane, wrapped
from codegen.check.explain.sizes import shown
from codegen.check.explain.stages import StageReport

_ROOM = 720  # for the columns' offsets; many ranks overlap, as no two cards are at one height
_INDENT = 24
_BAR = 250
_LABEL_COLUMNS = 90


@attrs.frozen
class StageCard:
    """Each of `bars` is a name, a share and a length. `sends` stand below the card."""

    left: int
    top: int
    height: int
    lines: list[tuple[str, str]]
    bars: list[tuple[str, float, int]]
    sends: list[tuple[str, str]]


@attrs.frozen
class StageDrawing:
    """Arrows that skip a stage, or lead back, run to the left of x = 0."""

    cards: list[StageCard]
    arrows: list[Arrow]
    left: int
    width: int
    height: int


def draw_stages(stages: Sequence[StageReport]) -> StageDrawing:
    ranks = max(stage.rank for stage in stages) + 1
    columns = [rank * min(CARD_WIDTH + _INDENT, _ROOM // max(1, ranks - 1)) for rank in range(ranks)]
    largest = max(max(stage.share_of_weights, stage.share_of_matmuls) for stage in stages) or 1
    cards, top = list[StageCard](), 4
    for at, stage in enumerate(stages):
        title = f"stage {at} on rank {stage.rank}: {shown(stage.parameter_bytes_per_rank)}"
        lines = [("name", title), ("shard", ", ".join(stage.modules))]
        lines = wrapped([*lines, *(("sum", f"gradient sum on pp: {name}") for name in stage.copied)])
        shares = {"weights": stage.share_of_weights, "matmuls": stage.share_of_matmuls}
        bars = [(name, share, round(_BAR * share / largest)) for name, share in shares.items()]
        usual = (send for send in stage.sends if send.target is not None or not send.on_request)
        sends = [("label" if send.target is None else "move", str(send)) for send in usual]
        height = (len(lines) + len(bars)) * LINE + 16
        cards.append(StageCard(columns[stage.rank], top, height, lines, bars, wrapped(sends, _LABEL_COLUMNS)))
        top += height + len(cards[-1].sends) * LINE + 32

    links = {(at, send.target) for at, stage in enumerate(stages) for send in stage.sends if send.target is not None}
    lanes, arrows = list[set[int]](), []
    for start, stop in sorted(links, key=lambda link: (abs(link[1] - link[0]), link)):
        source, target = cards[start], cards[stop]
        bottom = source.top + source.height
        if stop == start + 1:
            path = f"M{source.left + _INDENT} {bottom}V{target.top - 18}H{target.left + _INDENT}V{target.top - 2}"
        else:
            x = -10 - LANE * claim_lane(lanes, start, stop)
            path = f"M{source.left} {bottom - 10}H{x}V{target.top + 10}H{target.left - 2}"
        arrows.append(Arrow(path, f"stage {start} to stage {stop}", None, stop < start))
    left = 14 + LANE * len(lanes)
    return StageDrawing(cards, arrows, left, left + columns[-1] + 8 * _LABEL_COLUMNS, top - 16)
