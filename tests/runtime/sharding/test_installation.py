"""The record of an installed model: copies, parts, and the kinds of tensors and ranks that it allows for."""

import copy
import gc
import weakref

import hand_written_models as toys
import torch
import torch.distributed as dist
from hand_written import P, assert_same_step, emitted, entry, floats, installed, mesh_of, plan, seeded
from torch import nn

import codegen
from codegen.parallelize import parallelize
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.mesh import open_axes
from codegen.runtime.install.validation import prepare
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.parameters import installed_parameters, spec_of


def _paths(installation):
    return sorted(site.path for site, _ in installation.boundaries)


def _copies_and_parts(folder):
    full, x = seeded(toys.Stack), floats(2, 7, 5)
    model, _ = installed(full, folder)
    twin, part = copy.deepcopy(model), copy.deepcopy(model.first)
    assert len({installation_of(each) for each in (model, twin, part)}) == 3
    assert _paths(installation_of(twin)) == ["first", "norm", "second"]
    assert _paths(installation_of(part)) == ["first"]
    assert installed_parameters()[id(part.up.weight)].name == "first.up.weight"

    kept, gone = model.first, weakref.ref(model.second.up.weight)
    del model
    gc.collect()
    assert gone() is None and _paths(installation_of(kept)) == ["first"]
    for each in (kept, part):
        assert_same_step(each, copy.deepcopy(full.first), x)
    assert_same_step(twin, full, x)


def test_a_copy_has_its_own_record_and_a_part_outlives_the_rest(ranks, tmp_path):
    ranks(2).run(_copies_and_parts, emitted(plan(toys.stack("R")), tmp_path))


def _some_modules(folder):
    full, mesh = seeded(toys.Stack), mesh_of(pp=2, tp=2)
    model, held = copy.deepcopy(full), ["first", "second"][mesh.get_local_rank("pp")]
    prepared = prepare(model, Generated.read(folder))
    delattr(model, "second" if held == "first" else "first")
    axes = open_axes(prepared.generated.plan, mesh, None)
    installation = parallelize(model, prepared, axes, MeshGroup.of(mesh))
    assert _paths(installation) == sorted([held, "norm"])
    assert_same_step(getattr(model, held), getattr(full, held), floats(2, 7, 5))


def test_a_rank_may_hold_only_some_of_the_modules(ranks, tmp_path):
    ranks(4).run(_some_modules, emitted(plan(toys.stack("R")), tmp_path))


class Tagged(nn.Parameter):
    pass


def _subclass(folder):
    full, model = seeded(toys.Stack), seeded(toys.Stack)
    weight = model.first.up.weight = Tagged(model.first.up.weight.detach())
    weight.tag = "kept"
    codegen.install(model, folder, mesh_of())
    assert model.first.up.weight is weight and isinstance(weight, Tagged) and weight.tag == "kept"
    assert len(weight) == (4, 3)[dist.get_rank()]
    assert_same_step(model, full, floats(2, 7, 5))


def test_a_parameter_keeps_its_class(ranks, tmp_path):
    ranks(2).run(_subclass, emitted(plan(toys.stack("R")), tmp_path))


def _scales(folder):
    full = seeded(toys.Quantized)
    model, _ = installed(full, folder)
    assert spec_of(model, "codes").dtype == torch.int8
    assert model.scales.tolist() == full.scales[dist.get_rank() :][:2].tolist()
    assert_same_step(model, full, floats(2, 7, 5))
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=0, atol=0)
    assert float(spec_of(model, "scales").without_copies(torch.ones(2)).sum()) == (2, 1)[dist.get_rank()]


def test_scales_are_sharded_beside_a_weight_whose_edge_falls_inside_a_block(ranks, tmp_path):
    tensors = {"codes": "S(0)", "scales": "C(0,0:2|1:3)", "down": "S(1)"}
    own = entry(tensors, {"x": ("R", "R")}, {"output": (P, "R")}, tp_local_attrs={"offset": [0, 2]})
    ranks(2).run(_scales, emitted(plan({"": ("Quantized", own)}), tmp_path))
