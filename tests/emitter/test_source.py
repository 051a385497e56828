"""Reading classes from source without importing them."""

import importlib
import re
import sys
import textwrap

import pytest
from plans import entry, toy

from codegen.emitter import render
from codegen.emitter.signatures import parse_signature, signature_of
from codegen.emitter.source import TORCH_NN, describe, resolve_classes
from codegen.plan import load
from codegen.plan.errors import PlanError
from codegen.plan.records import ClassRecord


@pytest.fixture
def package(tmp_path, monkeypatch):
    """`package(model="...")` writes shop/model.py."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shop").mkdir()

    def write(**modules):
        for name, text in {"__init__": "", **modules}.items():
            (tmp_path / "shop" / f"{name}.py").write_bytes(textwrap.dedent(text).encode())
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


MODEL = """\
from torch import nn
from .helpers import scaled

EPS = 1e-5
TABLE = {}
TABLE["a"] = 1
y = 3

def norm(x):
    return x / (x + EPS) * TABLE["a"]

class Base(nn.Module):
    size = 4

class Block(Base):
    def forward(self, x, mode="a"):
        y = norm(x), f"{x!r} it's"
        return scaled(y, 2)

class Unrelated(nn.Module):
    width = 7
"""
HELPERS = "def scaled(x, by):\n    return x * by\n\ndef unused():\n    return 0\n"


def edited_fingerprint(package, old, new):
    assert old in MODEL + HELPERS
    package(model=MODEL.replace(old, new), helpers=HELPERS.replace(old, new))
    return describe("shop.model", "Block").fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("    ", "\t"),
        ("size = 4", '"""Words."""\n\n    size  =  (4)  # why'),
        ('"a"', "'a'"),
        ("scaled(y, 2)", "(scaled(\n y,\n 2,\n))"),
        ("1e-5", "0.00001"),
        ('f"{x!r} it\'s"', "f'{x!r} it\\'s'"),
        ("width = 7", "width = 8"),
        ("return 0", "return 1"),
        ("y = 3", "y = 4"),
    ],
)
def test_form_and_unrelated_code_leave_the_fingerprint(package, old, new):
    assert edited_fingerprint(package, old, new) == edited_fingerprint(package, old, old)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scaled(y, 2)", "scaled(y, 3)"),
        ("scaled(y, 2)", "scaled((y,), 2)"),
        ("x / (x + EPS)", "x / x + EPS"),
        ("1e-5", "1e-6"),
        ('TABLE["a"] = 1', 'TABLE["a"] = 2'),
        ("size = 4", "size = 5"),
        ("x * by", "x + by"),
        ("{x!r}", "{x!s}"),
        ("Base(nn.Module)", "Base(nn.Linear)"),
        ("from .helpers", "from math"),
    ],
)
def test_a_change_in_anything_reached_changes_the_fingerprint(package, old, new):
    assert edited_fingerprint(package, old, new) != edited_fingerprint(package, old, old)


def test_the_fingerprint_is_the_same_everywhere(package):
    assert edited_fingerprint(package, "EPS", "EPS") == "a22507e5ba106adc"


def test_nothing_is_imported_and_an_inherited_forward_is_followed(package):
    package(
        __init__="raise SystemExit",
        base="import torch\nclass Root(torch.nn.Module):\n    def forward(self, root): ...\nclass Left(Root): ...",
        exports="from shop.base import *\nclass Right(Root):\n    def forward(self, right): ...",
        model="from . import exports as e\nclass Both(e.Left, e.Right): ...\nAlias = e.Left\nraise SystemExit",
    )
    assert describe("shop.model", "Both").signature == "right"
    alias = describe("shop.model", "Alias")
    assert (alias.module, alias.qualname, alias.signature) == ("shop.base", "Left", "root")
    assert "shop" not in sys.modules


def test_a_folder_without_an_init_file_is_searched_and_not_imported(package, tmp_path):
    (tmp_path / "shop" / "parts").mkdir()
    package(__init__="raise SystemExit", **{"parts/model": "class Block:\n    def forward(self, deep): ..."})
    assert describe("shop.parts.model", "Block").signature == "deep"
    assert not {"shop", "shop.parts", "parts"} & set(sys.modules)


def test_nested_and_local_classes(package):
    package(
        model="""
        class Outer:
            class Inner:
                def forward(self, a): ...
        def main():
            class Base:
                def forward(self, b): ...
            if True:
                class Block(Base): ...
        """
    )
    assert describe("shop.model", "Outer.Inner").signature == "a"
    local = describe("shop.model", "main.<locals>.Block")
    assert (local.qualname, local.signature) == ("main.<locals>.Block", "b")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "class Block(:",
        "Block = make()",
        "from shop.model import Block",
        "class Block(Block): ...",
        "class Block(make()): ...",
        "from not_installed import Base\nclass Block(Base):\n    def forward(self): ...",
    ],
)
def test_no_source_gives_no_record(package, text):
    package(model=text)
    assert describe("shop.model", "Block") is None


DECORATORS = """
import functools, inspect
EPS = 1e-5
def lying(function):
    function.__signature__ = inspect.signature(lambda other: 0)
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
def careless(function):
    return lambda *args, **kwargs: function(*args, **kwargs)
"""


@pytest.mark.parametrize("decorator", ["", "@lying", "@careless"])
@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("self", ""),
        ("self, /, x", "x"),
        ("*args, **kwargs", "*args, **kwargs"),
        ("self, x: int, m: 'T' = None, *, scale=2 * 3, **kw: int", "x, m=None, *, scale=..., **kw"),
        ('self, a, /, b=-0x10, *c, d=("x", 1.50), e=EPS, f=[]', "a, /, b=-16, *c, d=('x', 1.5), e=..., f=..."),
    ],
)
def test_source_and_live_signatures_agree(package, decorator, written, canonical):
    package(model=f"{DECORATORS}\nclass Block:\n    {decorator}\n    def forward({written}): ...")
    assert describe("shop.model", "Block").signature == canonical
    assert signature_of(importlib.import_module("shop.model").Block().forward) == canonical
    parse_signature(canonical)


@pytest.mark.parametrize(
    "text",
    ["x=print(1)", "x): pass\nimport os\ndef f(", "x: int", "x, x", "x=1, y", "self", "x=" + "-" * 9000 + "1", "x\0"],
)
def test_a_signature_from_a_plan_must_be_canonical(text):
    with pytest.raises(PlanError):
        parse_signature(text)


@pytest.mark.parametrize(
    ("argument", "has_no_gradient"),
    [
        ("a=False", True),
        ("a='mean'", True),
        ("a: int = 0", True),
        ("a: 'typing.Optional[bool]' = None", True),
        ("a_ids: torch.LongTensor | None = None", True),
        ("a=0", False),
        ("a=None", False),
        ("a: float = 1.0", False),
        ("a: Tensor | bool = False", False),
        ("a: tuple[int, Tensor] = ()", False),
        ("mask: torch.LongTensor | None = None", False),
        ("**a: int", False),
    ],
)
def test_only_flags_counts_and_ids_go_unsummed(package, argument, has_no_gradient):
    package(model=f"class Block:\n    def forward(self, x, {argument}): ...")
    assert generated().count("sum_grad(") == 2 - has_no_gradient


WRAPPERS = """
def harmless(cls): return cls
def wrapping(cls):
    cls.forward = rename(cls.forward)
    return cls
"""


@pytest.mark.parametrize(
    ("on_class", "on_forward", "after", "left_out"),
    [
        ("", "", "", []),
        ("@harmless", "", "", []),
        ("", "@rename('past', new='cache')", "", ["cache"]),
        ("", "@unknown", "", ["mask", "cache"]),
        ("@wrapping", "", "", ["mask", "cache"]),
        ("@unknown", "", "", ["mask", "cache"]),
        ("", "", "Block.forward = rename(Block.forward)", ["mask", "cache"]),
    ],
)
def test_a_none_is_left_out_only_where_a_decorator_may_fill_it(package, on_class, on_forward, after, left_out):
    forward = "def forward(self, x, mask=None, cache=None, **kwargs): ..."
    package(model=f"{WRAPPERS}\n{on_class}\nclass Block:\n    {on_forward}\n    {forward}\n{after}")
    assert re.findall(r"(\w+)=", "".join(re.findall(r"\*\*given\(.*?\)", generated()))) == left_out


def test_a_record_without_hints_is_the_same_record(package):
    package(model="class Block:\n    def forward(self, x, flag=False, mask=None, **kwargs): ...")
    record = describe("shop.model", "Block")
    assert (record.without_grad, record.takes_none) == (("flag",), ("mask",))
    assert record == ClassRecord(record.module, record.qualname, record.signature, record.fingerprint)


def generated():
    plan = load(toy({"block": entry("R>R", "P(sum)>R", returns="tensor")}, source={"module_name": "shop.model"}))
    return render(plan, resolve_classes(plan)[0])["parallel.py"]


def test_torch_classes_match_the_installed_torch():
    from torch import nn

    for name in [*TORCH_NN, "Bilinear", "MultiheadAttention", "BatchNorm1d"]:
        live, record = getattr(nn, name), describe("torch.nn", name)
        assert (record.module, record.fingerprint) == (live.__module__, None)
        assert record.signature == signature_of(live.forward), name


def test_names_resolve_in_order(package):
    package(model="from .other import Linear\n", other="class Linear:\n    def forward(self, own): ...")
    stored = {"module": "absent", "qualname": "Stored", "signature": "kept"}
    names = ["Linear", "shop.other.Linear", "Embedding", "Stored", "Unknown"]
    plan = {
        "mesh_dim_names": [],
        "parallel_dims": {},
        "param_plan": {},
        "boundary_classes": {name.lower(): name for name in names},
        "source": {"module_name": "shop.model", "classes": {"Stored": stored}},
    }
    classes, unread = resolve_classes(load(plan))
    assert [classes[name].signature for name in names[:4]] == ["own", "own", "input", "kept"]
    assert unread == ["Stored", "Unknown"]
