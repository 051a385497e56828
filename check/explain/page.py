"""The report as one self-contained page, beside the generated code."""

import keyword
import re

from codegen.check.explain import drawing
from codegen.check.explain.report import Report
from codegen.check.explain.sizes import shown
from codegen.check.explain.stage_drawing import draw_stages
from codegen.emitter.program import TEMPLATES
from codegen.plan.findings import escaped
from codegen.plan.records import AXES, Plan

_TOKEN = re.compile(
    r'(?P<comment>#.*)|(?P<string>"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*")'
    rf"|(?P<call>self\.(?:{'|'.join(AXES)})\.\w+)"
    rf"|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)|(?P<plain>\w+|[\s\S])"
)


def render_page(plan: Plan, report: Report, code: str) -> str:
    environment = TEMPLATES.overlay(autoescape=True, lstrip_blocks=True)
    environment.filters = TEMPLATES.filters | {"size": shown, "printable": escaped}
    # One section for each class, so that a card can link to the one that names its modules.
    sections = re.split(r"(?<=\n\n\n)", code)

    def section_of(card: drawing.Card) -> int | None:
        name = re.compile(rf"(?<![\w.]){re.escape(card.group.patterns[0])}(?![\w.])") if card.group else None
        return next((at for at, text in enumerate(sections) if at and name and name.search(text)), None)

    return environment.get_template("explain.html.jinja").render(
        report=report,
        drawing=drawing.draw(plan, report),
        pipeline=draw_stages(report.stages) if report.stages else None,
        card_width=drawing.CARD_WIDTH,
        line=drawing.LINE,
        sections=[[(token.lastgroup, token[0]) for token in _TOKEN.finditer(text)] for text in sections],
        section_of=section_of,
    )
