"""The table of patches: each is applied, can be undone, and refuses a target that has changed."""

import importlib.util
import inspect
import re
import subprocess
import sys
import types

import pytest
import torch
from folders import ROOT
from hand_written import emitted, floats, installed, mesh_of, plan, refusal, seeded
from hand_written_models import Stack, stack

import codegen
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.integrations import patches
from codegen.runtime.integrations.patching import VERSIONS_TRIED, Hook, Patch, resolve

PRESENT = {library for library in VERSIONS_TRIED if importlib.util.find_spec(library)}  # most are optional
PATCHES = [patch for name, group in patches.PATCHES.items() if name.split(".")[0] in PRESENT for patch in group]
EVERYTHING = (*PATCHES, *patches.OVERRIDES, *patches.DECODE_OVERRIDES)


@pytest.fixture
def folder(tmp_path):
    return emitted(plan(stack()), tmp_path)


def test_every_entry_fits_the_installed_libraries_and_is_in_the_manual():
    page = (ROOT / "docs/architecture.md").read_text()
    for patch in EVERYTHING:
        patch.check()
        assert patch.name in page
    for library in PRESENT:
        version = ".".join(importlib.import_module(library).__version__.split(".")[:2])
        assert version in VERSIONS_TRIED[library].split(", ")


def _undone(folder):
    def targets():
        functions = [resolve(patch.target) for patch in PATCHES if not isinstance(patch, Hook)]
        tables = (vars(sys.modules[name]).items() for name in ("torch.nn.modules.module", "torch.optim.optimizer"))
        return functions, sum(len(it) for table in tables for key, it in table if re.match("_global_.*_hooks", key))

    targets()  # which imports the libraries
    patches.remove_patches()
    originals, hooks = targets()
    installed(seeded(Stack), folder)
    installed(seeded(Stack), folder)
    patched, more_hooks = targets()
    assert all(new.__wrapped__ == old for new, old in zip(patched, originals, strict=True))
    assert more_hooks == hooks + sum(isinstance(patch, Hook) for patch in PATCHES)
    patches.remove_patches()
    assert targets() == (originals, hooks)


def test_patches_are_applied_once_and_can_be_undone(ranks, folder):
    ranks(2).run(_undone, folder)


def _changed_target(folder):
    patches.remove_patches()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.amp.GradScaler, "_unscale_grads_")
        return refusal(seeded(Stack), folder)


def test_install_refuses_by_name_and_leaves_the_model_as_it_was(ranks, folder):
    for message in ranks(2).run(_changed_target, folder):
        assert "cannot patch torch.amp:GradScaler._unscale_grads_" in message and "2.13" in message


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("", "library:run is gone"),
        ("def run(batch, model): pass\ndef loop(): run()", r"library:run takes \(batch, model\)"),
        ("def run(model, batch): pass\ndef loop(): pass", "library:loop no longer has run"),
    ],
)
def test_each_kind_of_change_is_named(monkeypatch, source, change):
    library = types.ModuleType("library")
    exec(f"__version__ = 2\n{source}", vars(library))
    monkeypatch.setitem(VERSIONS_TRIED, "library", "1")
    monkeypatch.setitem(sys.modules, "library", library)
    patch = Patch("library:run(model, batch)", print, "it would break", {"library:loop": "run"})
    with pytest.raises(codegen.InstallError, match=change):
        patch.apply()


def test_a_library_is_patched_when_it_is_imported_and_not_imported_before():
    def script():
        import sys

        from codegen.runtime.integrations.patches import apply_patches

        apply_patches()
        assert not {"transformers", "peft", "torch.distributed.fsdp"} & sys.modules.keys()
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        assert FSDPParamGroup.__init__.__code__.co_name == "patched"

    subprocess.run([sys.executable, "-c", f"if True:\n{inspect.getsource(script)}    script()"], check=True)


def _earlier_optimizer(folder):
    patches.remove_patches()
    model = seeded(Stack)
    optimizer = torch.optim.AdamW(model.parameters())
    codegen.install(model, folder, mesh_of())
    model(floats(2, 7, 5)).sum().backward()
    optimizer.step()
    moment = optimizer.state_dict()["state"][1]["exp_avg"]
    assert isinstance(moment, LocalShard) and moment.shape == (7, 5)


def test_an_optimizer_that_was_built_before_the_patches_marks_its_shards(ranks, folder):
    ranks(2).run(_earlier_optimizer, folder)
