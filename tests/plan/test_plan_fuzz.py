"""Whatever a file holds, the answer is a plan or a PlanError; and any plan can be checked and explained."""

import copy
import io
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from plan_schema import SMALL, VALIDATOR
from plans import frozen, hyperparallel
from rich.console import Console

from codegen.check.explain import build_report, print_report, render_page
from codegen.plan import files, load
from codegen.plan.errors import PlanError

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

BASES = [SMALL, frozen(2), frozen(2), hyperparallel()]
PLACEMENTS = ["R", "P(sum)", "P(max)", "S(0)", "S(1)", "S(-1)", "S(-7)", "SS(0,3)", "C(0,0:1|1:2)", "C(1,0:3)"]
WORDS = [
    *PLACEMENTS,
    "",
    "*",
    ".",
    "tp",
    "cp",
    "ep",
    "weight",
    "bias",
    "lm_head",
    "Linear",
    "Conv1D",
    "a.{0-2}",
    "\ud800",
]
texts = st.sampled_from(WORDS) | st.text(max_size=6)
integers = st.sampled_from([-1, 0, 1, 3, 10**400])
values = st.recursive(
    st.none() | st.booleans() | integers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from slots(child)


@st.composite
def mutants(draw):
    data = copy.deepcopy(draw(st.sampled_from(BASES)))
    for _ in range(draw(st.integers(1, 3))):
        node, key = draw(st.sampled_from(list(slots(data))))
        action = draw(st.sampled_from(["retype", "drop", "rename", "alter", "alter"]))
        if action == "drop":
            del node[key]
        elif action == "rename" and isinstance(node, dict):
            node[draw(texts)] = node.pop(key)
        elif action == "alter" and isinstance(node[key], str | int):
            similar = st.sampled_from(PLACEMENTS) if node[key] in PLACEMENTS else texts
            node[key] = draw(similar if isinstance(node[key], str) else integers)
        else:
            node[key] = draw(values)
    return data


@settings(seeded, max_examples=150)
@given(mutants())
def test_edited_plans(data):
    try:
        plan = load(data)
    except PlanError as error:
        assert str(error).startswith("$")
        return
    VALIDATOR.validate(data)
    assert load(json.loads(files.dumps(plan))) == plan
    report = build_report(plan)
    print_report(report, Console(file=(out := io.StringIO())))
    assert all(char.isprintable() for char in out.getvalue().replace("\n", ""))
    assert "<script" not in render_page(plan, report, "<script>")


@settings(seeded, max_examples=150)
@given(st.integers(0, 300), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_bytes(tmp_path_factory, start, length, inserted):
    text, path = json.dumps(SMALL).encode(), tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(text[:start] + inserted + text[start + length :])
    try:
        load(path)
    except PlanError as error:
        assert str(error).startswith(str(path))
