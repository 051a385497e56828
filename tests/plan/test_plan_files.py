"""The reader, the writer and the schema."""

import json
import time

import jsonschema
import pytest
from folders import ROOT
from plan_schema import SMALL, VALIDATOR
from plans import HYPERPARALLEL, edited, frozen, hyperparallel, toy
from schema_of_records import plan_schema

from codegen.plan import files, load, save
from codegen.plan.errors import PlanError

DOCS = ROOT / "docs"


def test_the_published_schema_is_current():
    jsonschema.Draft202012Validator.check_schema(plan_schema())
    published = json.loads((DOCS / "plan.schema.json").read_text())
    assert published == plan_schema(), "run: python tests/helpers/schema_of_records.py > docs/plan.schema.json"


def test_the_reference_names_every_key():
    schema, text = plan_schema(), (DOCS / "plan-format.md").read_text()
    keys = {key for record in (schema, *schema["$defs"].values()) for key in record.get("properties", ())}
    assert {key for key in keys if f"`{key}`" not in text} == set()


@pytest.mark.parametrize(
    "data",
    [
        SMALL,
        frozen(),
        hyperparallel(),
        edited(SMALL, {"m/in_src/x/tp": " SS( -1 , 2 )", "m/in_dst/x/tp": "C(0, 0:1 + 2:3 | 1:2)"}),
        edited(SMALL, {"source/file_path": "a.py", "m/out_src": {"b": {}, "a": {}}}),
    ],
)
def test_a_plan_is_valid_and_survives_writing(data, tmp_path):
    VALIDATOR.validate(data)
    save(load(data), tmp_path / "plan.json")
    text = (tmp_path / "plan.json").read_text()
    VALIDATOR.validate(json.loads(text))
    assert load(tmp_path / "plan.json") == load(data)
    assert files.dumps(load(tmp_path / "plan.json")) == text
    assert json.dumps(json.loads(text)) == json.dumps(json.loads(text), sort_keys=True)


def test_the_order_of_keys_does_not_change_the_bytes():
    backwards = json.loads(json.dumps(frozen()), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    assert files.dumps(load(backwards)) == files.dumps(load(frozen()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m/out_dts": {}}, "$.param_plan.m.out_dts: unknown key; did you mean 'out_dst'?"),
        ({"m/in_src/x": {"tpp": "R"}}, "$.param_plan.m.in_src.x.tpp: unknown axis 'tpp'; did you mean 'tp'?"),
        ({"m/params/a.weight/tp": "Shard(0)"}, """$.param_plan.m.params["a.weight"].tp: 'Shard(0)' is no placement"""),
        ({"m/out_names": "output"}, "$.param_plan.m.out_names: expected a list"),
        ({"m/out_names": ["a", "a"]}, "$.param_plan.m: out_names holds a name twice"),
        ({"m/is_boundary": 1}, "$.param_plan.m.is_boundary: expected true or false"),
        ({"m/returns": "tuple"}, "$.param_plan.m.returns: expected one of"),
        ({"param_plan/a.{1-}": {}}, "is no set of indices"),
        ({"mesh_dim_names": ["tp", "dp"]}, "$.mesh_dim_names[1]: unknown axis 'dp'"),
        ({"mesh_dim_names": ["tp", "tp"]}, "an axis twice"),
        ({"parallel_dims": None}, "$.parallel_dims: this key is required"),
        ({"parallel_dims/tp_size": "2"}, "$.parallel_dims.tp_size: expected a whole number"),
        ({"parallel_dims/tp_size": True}, "$.parallel_dims.tp_size: expected a whole number"),
        ({"parallel_dims/tp_size": 0}, "tp_size must be from 1 to 4096"),
        ({"injections": [{"inner_wrapper": {"_target_": "a.b()"}}]}, "$.injections[0].inner_wrapper: "),
        ({"tied_pairs": [["a"]]}, "two parameter names"),
        ({"format_version": 2}, "$.format_version: this release reads up to 1"),
    ],
    ids=str,
)
def test_reader_and_schema_refuse_alike(changes, message):
    data = edited(SMALL, changes)
    with pytest.raises(PlanError) as error:
        load(data)
    assert message in str(error.value)
    assert not VALIDATOR.is_valid(data)


def test_all_mistakes_are_reported_at_once_with_the_file(tmp_path):
    (path := tmp_path / "plan.json").write_text(json.dumps(edited(SMALL, {"source/model_typ": "a", "m/param": {}})))
    with pytest.raises(PlanError) as error:
        load(path)
    assert sorted(str(error.value).splitlines()) == [
        f"{path}: $.param_plan.m.param: unknown key; did you mean 'params'?",
        f"{path}: $.source.model_typ: unknown key; did you mean 'model_type'?",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(encoding, tmp_path):
    text = HYPERPARALLEL.read_text().replace("\n", "\r\n").replace("S(1)", "S( 1 )")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert load(tmp_path / "plan.json") == load(HYPERPARALLEL)


BAD_FILES = {
    "$.param_plan.m: duplicate key": lambda: b'{"param_plan": {"m": {}, "n": {}, "m": {}}}',
    "plan.json:2:1: not JSON": lambda: b'{"a": 1,\n]',
    "plan.json:1:1: not JSON": lambda: b"",
    "$: expected an object": lambda: b"[]",
    "$.a: nan is not a JSON number": lambda: b'{"a": NaN}',
    "can't decode": lambda: b'{"a": "\xe9"}',
    "[0]: nested deeper than the limit of 32": lambda: b"[" * 40 + b"]" * 40,
    "nested deeper than the limit of 32": lambda: b"[" * 10**6,
    "more than the limit of 1,000,000 values": lambda: b"[" + b"[]," * 10**7 + b"[]]",
    "and 6 more": lambda: json.dumps(toy({}, injections=[[]] * 100_000)).encode(),
    "larger than the limit of 32 MiB": lambda: b" " * (files.MAX_BYTES + 1),
    "limit of 1,000,000 paths": lambda: json.dumps(toy({"a.{0-999999999}": {}})).encode(),
    "longer than the limit of 300": lambda: json.dumps(toy({"{0-999999999}." * 200_000: {}})).encode(),
    "limit of 300 characters": lambda: json.dumps(toy({"{0-400000}" + ".a" * 10_000: {}})).encode(),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_refused_quickly(message, tmp_path):
    (tmp_path / "plan.json").write_bytes(BAD_FILES[message]())
    start = time.process_time()
    with pytest.raises(PlanError) as error:
        load(tmp_path / "plan.json")
    assert time.process_time() - start < 2
    assert message in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PlanError, match=r"cannot read .*absent\.json"):
        load(tmp_path / "absent.json")
