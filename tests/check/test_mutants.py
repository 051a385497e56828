"""Change one placement of a good plan, or drop one entry: the result is refused, or it is right."""

import collections
import copy
import functools
import json
import random

import hand_written_models as toys
import pytest
import torch
from folders import DATA
from hand_written import P, assert_same_step, causal_lm, emitted, floats, installed, plan, seeded, shaken, tokens

import codegen
from codegen.plan.files import dumps
from codegen.runtime.install.optional_outputs import FLAGS
from codegen.runtime.sharding.modules import named_tensors
from codegen.runtime.sharding.parameters import current_spec

MUTANTS_OF_EACH = 55
SIDES = ("params", "in_src", "in_dst", "out_src", "out_dst")
PLACEMENTS = ("R", P, "S(0)", "S(1)", "S(2)", "S(-1)", "SS(0,2)", "SS(1,2)", "SS(1,3)", "SS(-1,2)")


@functools.cache
def fresh_model(name):
    """With the zero biases of a model that has not been trained."""
    if name == "toy":
        return seeded(toys.Stack, toys.Gated)
    if name == "gpt2":
        return causal_lm("gpt2", noise=0, n_layer=1)
    one_layer = {"attention_bias": True, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return causal_lm("qwen3", noise=0, **(one_layer if name == "qwen3" else {}))


def good_plan(name):
    if name == "hyperparallel":
        return json.loads((DATA / "hyperparallel_qwen3_tp2.json").read_text())
    if name != "toy":
        return json.loads(dumps(codegen.freeze(fresh_model(name), tp=2)))
    gated = toys.block(output=(P, "S(1)"))
    gated["params"] |= {name: {"tp": "SS(0,2)"} for name in ("up.weight", "up.bias")}
    data = plan(toys.stack() | {"first": ("Gated", gated)})
    data["source"]["inputs"] = {"x": {"shape": [2, 7, 5], "dtype": "float32"}}
    return json.loads(json.dumps(data))


def mutants(data):
    """Seeded drops and changes of placements. Equal layers count once."""
    entries = {path: found for path, found in data["param_plan"].items() if not {"1", "2", "3"} & {*path.split(".")}}
    drops = [((path,), None) for path in entries]
    drops += [
        ((path, key), None) for path, found in entries.items() for key in found if found[key] and key not in SIDES
    ]
    places = [(path, side, name) for path, found in entries.items() for side in SIDES for name in found.get(side, ())]
    changes = [(place, None) for place in places if place[1] == "params"]
    for path, side, name in places:
        old = entries[path][side][name].get("tp", "R")
        changes += [((path, side, name, "tp"), new) for new in PLACEMENTS if new != old]
    chance = random.Random(0)
    drops = chance.sample(drops, min(len(drops), MUTANTS_OF_EACH // 3))
    for keys, new in drops + chance.sample(changes, MUTANTS_OF_EACH - len(drops)):
        mutant = copy.deepcopy(data)
        holder = functools.reduce(dict.get, keys[:-1], mutant["param_plan"])
        if new is None:
            del holder[keys[-1]]
        else:
            holder[keys[-1]] = new
        yield f"{keys} -> {new}", mutant


def outcome(name, folder):
    try:
        model, report = installed(fresh_model(name), folder)
    except codegen.InstallError:
        return "refused by install"
    # Training moves the weights after install has seen them.
    full = shaken(copy.deepcopy(fresh_model(name)))
    for path, owner, attribute, tensor in named_tensors(model):
        if isinstance(tensor, torch.nn.Parameter):
            tensor.data = current_spec(owner, attribute, tensor).shard(full.get_parameter(path).data)
    if name == "toy":
        assert_same_step(model, full, floats(4, 3, 5))
        return "right"
    flags = {flag: f"{flag} is refused" not in str(report) for flag in FLAGS}
    assert_same_step(model, full, tokens(), labels=tokens(), **flags)
    assert torch.equal(*(each.generate(tokens(), max_new_tokens=2, do_sample=False) for each in (model, full)))
    return "right" if all(flags.values()) else "right, with a flag refused"


@pytest.mark.parametrize(
    "name", ["toy", "gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "hyperparallel"))]
)
def test_no_mutant_is_silently_wrong(ranks, tmp_path, capsys, name):
    data, tally = good_plan(name), collections.Counter()
    assert ranks(2).run(outcome, name, emitted(data, tmp_path))[0].startswith("right")
    for change, mutant in mutants(data):
        try:
            (found,) = set(ranks(2).run(outcome, name, emitted(mutant, tmp_path)))
        except (codegen.UnsoundPlanError, codegen.PlanError):
            found = "refused by check"
        except Exception as error:
            error.add_note(f"the mutant: {change}")
            raise
        tally[found] += 1
    with capsys.disabled():
        print(f"\nmutants of {name}: {dict(tally)}")
    assert {found.split()[0].rstrip(",") for found in tally} == {"right", "refused"}
