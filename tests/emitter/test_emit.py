"""The text of generated code."""

import ast
import itertools
import json
import re
import subprocess
import sys

import pytest
from folders import DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.emitter import render, resolve_classes
from codegen.emitter.shards import by_rank
from codegen.plan import load
from codegen.plan.errors import PlanError
from codegen.plan.records import ClassRecord

HYPERPARALLEL = DATA / "hyperparallel_qwen3_tp2.json"
REDUCE = {"in_src": {"x": {}}, "out_src": {"y": {"tp": "P(sum)"}}, "out_dst": {"y": {}}, "returns": "tensor"}


def code(entry=REDUCE, signature="x", rule=None, axes=("tp",), entries=None, module="shop.model", qualname="Block"):
    entries = entries or {"block": entry}
    plan = {
        "mesh_dim_names": list(axes),
        "parallel_dims": {f"{axis}_size": 2 for axis in axes},
        "param_plan": entries,
        "boundary_classes": dict.fromkeys(entries, "Block"),
        "injections": [{"match": list(entries), **rule}] if rule else [],
    }
    return render(load(plan), {"Block": ClassRecord(module, qualname, signature)})["parallel.py"]


def body(text):
    forward = next(node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    return "\n".join(map(ast.unparse, forward.body)).replace("(x, outside) =", "x, outside =").splitlines()


SUM_X = "x = self.tp.sum_grad(x)"
CALL = "output = super().forward(x)"
RETURN = "return self.tp.all_reduce(output)"
GATHER = {"in_src": {"x": {"tp": "S(1)"}}, "out_src": {"y": {"tp": "P(sum)"}}, "out_dst": {"y": {"tp": "S(1)"}}}
WRAPPER = {"_target_": "shop.wrap.ring", "size": 2}

# name -> the arguments of `code`, and the statements of the forward
CASES = {
    "plain": ({}, [SUM_X, CALL, RETURN]),
    "a single input is the first argument": (
        {"entry": {**REDUCE, "in_src": {"hidden_states": {}}}},
        [SUM_X, CALL, RETURN],
    ),
    "sequence parallel": (
        {"entry": {**GATHER, "returns": "tensor"}},
        ["x = self.tp.all_gather(x, dim=1, sum_grad=True)", CALL, "return self.tp.reduce_scatter(output, dim=1)"],
    ),
    "biases": (
        {"entry": {**REDUCE, "deferred_bias_params": ["o.bias"], "split_bias_params": ["b"]}},
        [
            SUM_X,
            "with without_bias(self, 'o.bias'), self.tp.split_bias('b'):",
            f"    {CALL}",
            "output = self.tp.all_reduce(output)",
            "return add_bias(output, self, 'o.bias')",
        ],
    ),
    "lookup": (
        {"entry": {**REDUCE, "params": {"weight": {"tp": "S(0)"}}}},
        ["x, outside = self.tp.local_rows(x)", CALL, "output = self.tp.zero_rows(output, outside)", RETURN],
    ),
    "only variadic arguments": (
        {"signature": "*args, **kwargs"},
        [
            "extra = Arguments(args, kwargs, 'x')",
            "extra['x'] = self.tp.sum_grad(extra['x'])",
            "extra.rest = self.tp.sum_grad(extra.rest)",
            "output = super().forward(*extra.args, **extra.kwargs)",
            RETURN,
        ],
    ),
    "a later output on request": (
        {
            "signature": "x, **kw",
            "entry": {
                **REDUCE,
                "returns": "fields",
                "out_src": {"y": {"tp": "P(sum)"}, "w": {"tp": "S(1)"}},
                "out_on_request": {"w": "output_attentions"},
            },
        },
        [
            SUM_X,
            "kw = self.tp.sum_grad(kw)",
            "outputs = super().forward(x, **kw)",
            "outputs = Outputs(outputs, 'y', 'w')",
            "outputs['y'] = self.tp.all_reduce(outputs['y'])",
            "if requested(self, 'output_attentions', kw.get('output_attentions')):",
            "    outputs['w'] = self.tp.all_gather(outputs['w'], dim=1)",
            "else:",
            "    outputs['w'] = None",
            "return outputs.pack()",
        ],
    ),
    "generic": (
        {
            "axes": ("cp", "tp"),
            "entry": {"in_src": {"x": {"cp": "S(1)", "tp": "S(0)"}}, "in_dst": {"x": {"cp": "S(1)", "tp": "S(2)"}}},
        },
        [
            "x = self.parallel_engine.redistribute(x, cp=('S(1)', 'S(1)'), tp=('S(0)', 'S(2)'))",
            "return super().forward(x)",
        ],
    ),
    "region": (
        {"rule": {"local_compute_fn": {"_target_": "shop.fn.output", "by": [1e22, {"a": None}], "a b": True}}},
        [SUM_X, "output = shop_fn_output(self, x, by=[1e+22, {'a': None}], **{'a b': True})", RETURN],
    ),
    "wrapper": (
        {"rule": {"inner_wrapper": WRAPPER}},
        [
            SUM_X,
            "output = ring(self, super().forward, x, size=2)",
            "return self.parallel_engine.redistribute(output, tp=('P(sum)', 'R'))",
        ],
    ),
    "wrapper inside a region": (
        {"rule": {"inner_wrapper": WRAPPER, "inner_target": "core", "local_compute_fn": "shop.fn.local"}},
        [SUM_X, "with wrapped(self, 'core', ring, size=2):", "    output = local(self, x)", RETURN],
    ),
}
LONG = "a_name_that_goes_on_and_on_"
AWKWARD = [
    {"signature": "x, /, output, l=('a',), *args, given=None, scale=..., **kwargs", "module": "__main__"},
    {"signature": ", ".join(["x", *(f"{LONG}{letter}=None" for letter in "abcd"), "**kwargs"])},
    {"entry": {**REDUCE, "deferred_bias_params": [LONG * 2], "split_bias_params": [LONG]}, "qualname": "B" * 40},
    {"entries": {LONG * 5: REDUCE, "": GATHER}, "module": LONG * 3},
    {"entry": {"params": {"w": {"tp": "S(0)"}}, "tp_divide_attrs": ["heads"], "tp_local_attrs": {"n": [2, 1]}}},
    {"entry": {}},
]


@pytest.mark.parametrize("name", CASES)
def test_forward_body(name):
    arguments, statements = CASES[name]
    assert body(code(**arguments)) == statements


def test_every_kind_of_file_passes_ruff(tmp_path):
    plan = load(HYPERPARALLEL)
    texts = [render(plan, resolve_classes(plan)[0])["parallel.py"]]
    texts += [code(**arguments) for arguments in [*(arguments for arguments, _ in CASES.values()), *AWKWARD]]
    assert sum("fmt: off" in text for text in texts) == 1
    for at, text in enumerate(texts):
        (tmp_path / f"case_{at}.py").write_text(text)
    for command in ("check", "check --select E,F,I,B,UP", "format --diff", "format --diff --line-length 120"):
        ruff = [sys.executable, "-m", "ruff", *command.split(), "--isolated", "--no-cache", tmp_path]
        result = subprocess.run(ruff, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_names_step_aside_for_the_models_arguments():
    text = code(signature="x, output, given=None, *, scale=..., **kwargs", qualname="main.<locals>.Block")
    assert 'Block = model_class("main.<locals>.Block")\nBLOCK_SCALE = default_of(Block, "scale")' in text
    assert "def forward(self, x, output, given=None, *, scale=BLOCK_SCALE, **kwargs):" in text
    assert body(text)[-2] == "output_ = super().forward(x, output, scale=scale, **given_(given=given), **kwargs)"


def test_contracts_are_named_after_their_place():
    text = code(entries={"layers.{0-125}.mlp": REDUCE, "other": REDUCE, "lm_head": GATHER})
    assert text.count("class ") == 2
    assert text.endswith(
        '"layers.{0-125}.mlp": ParallelBlockMlp,\n    "other": ParallelBlockMlp,\n'
        '    "lm_head": ParallelBlockLmHead,\n}\n'
    )


def test_layers_are_named_first_middle_and_last():
    text = code(entries={"layers.0": GATHER, "layers.{1-4}": REDUCE, "layers.5": {**GATHER, "returns": "tensor"}})
    assert re.findall(r"class (\w+)", text) == ["ParallelBlockFirst", "ParallelBlockMiddle", "ParallelBlockLast"]


def test_namesakes_are_named_after_what_tells_them_apart():
    text = code(entries={"model.encoder.{0-1}.attn": GATHER, "model.decoder.{0-1}.attn": REDUCE})
    assert re.findall(r"class (\w+)", text) == ["ParallelBlockDecoderAttn", "ParallelBlockEncoderAttn"]


def test_a_name_holds_for_every_module_of_its_class():
    stacks = {
        f"{stack}.{at}.attn": entry
        for stack in ("encoder", "decoder")
        for at, entry in enumerate([GATHER, REDUCE, REDUCE])
    }
    assert re.findall(r"class (\w+)", code(entries=stacks)) == ["ParallelBlockAttnFirst", "ParallelBlockAttnRest"]


def test_modules_of_different_sizes_share_a_class_but_not_their_shards():
    plan = {
        "mesh_dim_names": ["tp"],
        "parallel_dims": {"tp_size": 2},
        "param_plan": {path: {**REDUCE, "params": {"w": {"tp": "S(1)"}}} for path in "ab"},
        "source": {"modules": dict.fromkeys("ab", "Block"), "shapes": {"a.w": [4, 8], "b.w": [4, 32]}},
    }
    text = render(load(plan), {"Block": ClassRecord("shop", "Block", "x")})["parallel.py"]
    assert text.count("class ") == 1
    assert re.findall(r"tp_collective: (\w)\s+w .*rank 1: columns (.*)", text) == [("a", "4 to 7"), ("b", "16 to 31")]


def test_written_out_ranges_are_named_and_explained_once():
    uneven = {"tp": "C(1,0:3|3:4)"}
    text = code({"in_dst": {"x": uneven}, "out_src": {"y": uneven}, "returns": "tensor"})
    assert 'X_SHARDS = "C(1,0:3|3:4)"  # dim 1; rank 0: indices 0 to 2; rank 1: index 3' in text
    assert text.count("C(") == text.count("rank 0") == 1


def test_with_several_axes_a_gradient_sum_names_its_own():
    assert "self.tp.sum_grad(x)  # tp R; backward: all_reduce" in code(axes=("cp", "tp"))


def test_a_role_does_not_repeat_the_class_name():
    text = code(entries={"mlp": GATHER, "shared": REDUCE}, qualname="MLP")
    assert re.findall(r"class (\w+)", text) == ["ParallelMLP", "ParallelMLPShared"]


def test_each_other_argument_is_summed_on_a_line_of_its_own():
    assert body(code(signature="x, mask=None, **kw"))[1:3] == [
        "mask = self.tp.sum_grad(mask)",
        "kw = self.tp.sum_grad(kw)",
    ]


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        ([[(0, 384)], [(384, 576)]], "rank 0: heads 0 to 5; rank 1: heads 6 to 8"),
        ([[(0, 64)], [(0, 64)], []], "ranks 0 to 1: head 0; rank 2: none"),
        ([[(128 * r, 128 * r + 128)] for r in range(64)], "ranks 0 to 63: heads 0 to 127, 2 per rank"),
        ([[(r // 8 * 64, r // 8 * 64 + 64)] for r in range(64)], "ranks 0 to 63: heads 0 to 7, 1 per 8 ranks"),
        (
            [[(0, 128)], [(128, 256)], [(256, 320)], [(320, 384)]],
            "ranks 0 to 1: heads 0 to 3, 2 per rank; ranks 2 to 3: heads 4 to 5, 1 per rank",
        ),
    ],
)
def test_shards_in_words(shards, words):
    assert by_rank(shards, "heads", 64) == words


def test_uneven_shards_of_many_ranks_stay_short_and_keep_their_numbers():
    ends = [1_000_000 * rank + rank**2 for rank in range(65)]
    placement = f"C(0,{'|'.join(f'{a}:{b}' for a, b in itertools.pairwise(ends))})"
    text = code({**REDUCE, "params": {"up.weight": {"tp": placement}}})
    rows = text[text.index("up.weight") : text.index("def forward")]
    assert "C(" not in text and rows.count("\n") < 10
    assert f"rank 63: indices {ends[63]} to {ends[64] - 1}" in rows


def test_identity_sites_show_their_gradient_sums_and_get_no_class():
    sharded = {"y": {"tp": "S(-1)"}}
    text = code({"in_src": {"x": {}}, "out_src": sharded, "out_dst": sharded, "params": {"w": {"tp": "S(0)"}, "g": {}}})
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert {"# w S(0)", "# g R; backward: all_reduce", "# input x R; backward: all_reduce"} <= set(rows)
    assert "BOUNDARIES = {}" in rows


def test_a_plan_and_its_stored_copy_give_the_same_bytes():
    plan = load(HYPERPARALLEL)
    classes, _ = resolve_classes(plan)
    first = render(plan, classes)
    assert render(load(json.loads(first["plan.json"])), dict(reversed(classes.items()))) == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"entry": {**REDUCE, "in_src": {"x": {}, "maks": {}}}, "signature": "x, mask"}, "did you mean 'mask'"),
        ({"rule": {"local_compute_fn": {"_target_": "a.b", "x": 1}}}, "keyword 'x'"),
        ({"rule": {"local_compute_fn": "a.b", "inner_wrapper": "a.c"}}, "needs an inner_target"),
        ({"signature": "x=open('f')"}, "is no signature"),
    ],
)
def test_what_cannot_be_emitted_names_its_place(arguments, message):
    with pytest.raises(PlanError, match=f"^block: .*{message}"):
        code(**arguments)


FRAGMENTS = ['"""', "'", '"', "\\", "\n", "\r", "\0", "\u2028", "\ud800", "#", " ", ")", "{{ 7*7 }}", "é", "attack()"]
hostile = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), min_size=1, max_size=6).map(lambda p: "".join(p) + "!")


def skeleton(text):
    """The syntax tree without its strings, and without the names that are made from them."""
    nodes = list(ast.walk(compile(text, "parallel.py", "exec", ast.PyCF_ONLY_AST)))
    return [type(node).__name__ for node in nodes], [node.attr for node in nodes if isinstance(node, ast.Attribute)]


def with_text_everywhere(text):
    path = text.replace(".", "").replace("{", "")
    entry = {
        "params": {path: {"tp": "S(0)"}},
        "in_src": {text: {}},
        "out_src": {text: {"tp": "P(sum)"}},
        "out_on_request": {text: text},
        "deferred_bias_params": [path],
        "split_bias_params": [text],
        "tp_divide_attrs": [text],
        "tp_local_attrs": {text: [text, {text: 1}]},
    }
    rule = {"inner_wrapper": {"_target_": "a.b", text: text}, "inner_target": text}
    return code(entries={path: entry}, rule=rule, signature=f"*args, k={text!r}, **kw", module=text, qualname=text)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(hostile)
def test_no_plan_text_becomes_code(text):
    generated = with_text_everywhere(text)
    assert generated.isascii()
    assert skeleton(generated) == skeleton(with_text_everywhere("tame!"))
    assert text in [node.value for node in ast.walk(ast.parse(generated)) if isinstance(node, ast.Constant)]
