"""Whatever a kill leaves of a folder, a reader finds the old checkpoint in it or the new one."""

import errno
import functools
import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from codegen import CheckpointError
from codegen.runtime.checkpoint import draft


def _write_model(folder, value, variant, count, config=None):
    (single, index), tag = draft.Naming(variant=variant).entries, f".{variant}" if variant else ""
    files = [f"model{tag}-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)] if count > 1 else [single]
    for at, file in enumerate(files):
        names = "abc"[at::count]
        save_file({name: torch.tensor(value) for name in names}, folder / file)
    if count > 1:
        (folder / index).write_text(json.dumps({"weight_map": dict(zip("abc", itertools.cycle(files)))}))
    (folder / "config.json").write_text(str(value if config is None else config))
    return index if count > 1 else single


def _weights(folder, variant):
    """In transformers' order."""
    single, index = (folder / name for name in draft.Naming(variant=variant).entries)
    if not (single.is_file() or index.is_file()):
        return {int((folder / "pytorch_model.bin").read_text())}
    files = json.loads(index.read_text())["weight_map"] if not single.is_file() else dict.fromkeys("abc", single.name)
    return {int(load_file(folder / file)[name]) for name, file in files.items()}


def _save(folder, write, variant=None):
    new = draft.begin(folder)
    draft.publish(new, write(new), draft.Naming(variant=variant))


def _after_each_change(folder, save):
    """Copies of the folder, as kills would leave it."""
    copies = []

    def watched(change, *args, **options):
        change(*args, **options)
        copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}"), symlinks=True))

    changes = {name: functools.partial(watched, getattr(os, name)) for name in ("replace", "unlink", "link")}
    with mock.patch.multiple(os, **changes):
        save()
    return copies


def _assert_old_then_new(folder, save, read):
    seen = []
    for copy in _after_each_change(folder, save):
        (value,) = read(copy)
        seen.append(value)
        draft.remove_unused(copy)
        assert read(copy) == {value}
        assert not [path for path in copy.rglob("*") if path.is_symlink() or path.name.startswith(".")]
    assert seen == sorted(seen) and seen[-1] == 2


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("same_config", [False, True])
@pytest.mark.parametrize("counts", [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3)])
def test_a_model_beside_another_variant(counts, same_config, variant, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    other, config = None if variant else "fp16", 0 if same_config else None
    _write_model(folder, 7, other, 1)
    _write_model(folder, 1, variant, counts[0], config)

    def read(copy):
        assert _weights(copy, other) == {7}
        return _weights(copy, variant) | {int((copy / "config.json").read_text())} - {0}

    def write(new):
        return _write_model(new, 2, variant, counts[1], config)

    _assert_old_then_new(folder, lambda: _save(folder, write, variant), read)
    assert len(os.listdir(folder)) == 2 + counts[1] + (counts[1] > 1)


def test_safetensors_over_pickled_weights(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    for name in ("pytorch_model.bin", "config.json"):
        (folder / name).write_text("1")
    _assert_old_then_new(
        folder,
        lambda: _save(folder, lambda new: _write_model(new, 2, None, 1)),
        lambda copy: _weights(copy, None) | {int((copy / "config.json").read_text())},
    )


ADAPTERS = [
    Path(place, name) for place in ("", "other") for name in ("adapter_config.json", "adapter_model.safetensors")
]


def _write_adapters(folder, value):
    (folder / "other").mkdir(parents=True)
    for name in ADAPTERS:
        (folder / name).write_text(str(value))


def _read_adapters(folder):
    return {int((folder / name).read_text()) for name in ADAPTERS}


def test_adapters_change_together_with_their_configs(tmp_path):
    _write_adapters(folder := tmp_path / "saved", 1)
    _assert_old_then_new(folder, lambda: _save(folder, lambda new: _write_adapters(new, 2)), _read_adapters)


@pytest.mark.parametrize("call", ["link", "symlink"])
def test_a_disk_without_links_keeps_the_old_checkpoint(call, tmp_path):
    _write_adapters(tmp_path, 1)
    without_links = mock.patch.object(os, call, side_effect=OSError(errno.EPERM, "Operation not permitted"))
    with without_links, pytest.raises(CheckpointError, match="save to a new folder"):
        _save(tmp_path, lambda new: _write_adapters(new, 2))
    assert _read_adapters(tmp_path) == {1}
