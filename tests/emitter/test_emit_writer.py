"""Replacing a generated folder."""

import itertools
import os
import subprocess
import sys

import pytest

from codegen.emitter import render, write, writer
from codegen.plan import load
from codegen.plan.errors import PlanError


def rendered(size):
    return render(load({"mesh_dim_names": ["tp"], "parallel_dims": {"tp_size": size}, "param_plan": {}}), {})


OLD, NEW = rendered(2), rendered(4)
STRAYS = {"notes.txt": "mine", "deep/parallel.py": "mine too"}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("how", ["swap", "no exchange", "from inside", "through a link"])
def test_strays_stay_and_hand_edits_go(tmp_path, monkeypatch, how):
    folder = target = fill(tmp_path / "out" / "generated", {**OLD, **STRAYS, "parallel.py": "edited"})
    if how == "no exchange":
        monkeypatch.setattr(writer, "_exchange", lambda *_: False)
    elif how == "from inside":
        monkeypatch.chdir(folder)
    elif how == "through a link":
        (target := tmp_path / "link").symlink_to(folder)
    write(NEW, target)
    assert contents(folder) == NEW | STRAYS
    assert os.listdir(folder.parent) == ["generated"]
    assert os.path.exists(os.getcwd())


def test_a_file_that_arrives_during_the_swap_is_kept(tmp_path, monkeypatch):
    folder, exchange = fill(tmp_path / "generated", OLD), writer._exchange
    monkeypatch.setattr(writer, "_exchange", lambda draft, target: exchange(draft, fill(target, STRAYS)))
    write(NEW, folder)
    assert contents(folder) == NEW | STRAYS


def test_an_unchanged_folder_is_not_touched(tmp_path):
    folder = fill(tmp_path / "generated", {name: text.replace("\n", "\r\n") for name, text in OLD.items()})
    before = [(path.stat().st_ino, path.stat().st_mtime_ns) for path in (folder, *folder.iterdir())]
    write(OLD, folder)
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in (folder, *folder.iterdir())] == before


@pytest.mark.parametrize("name", NEW)
def test_a_users_file_of_the_same_name_is_refused(tmp_path, name):
    with pytest.raises(PlanError, match=f"{name} was not written by emit"):
        write(NEW, fill(tmp_path, {name: '{"files": {}}'}))
    assert contents(tmp_path) == {name: '{"files": {}}'}


def test_a_merge_conflict_is_mended(tmp_path):
    folder = fill(tmp_path / "generated", {name: f"<<<<<<< ours\n{text}" for name, text in OLD.items()})
    write(NEW, folder)
    assert contents(folder) == NEW


DYING_WRITER = """
import os, sys
from codegen.emitter import write
from test_emit_writer import NEW

def die_at(event_number):
    def hook(event, _, left=[event_number]):
        left[0] -= event == "open" or event.startswith(("os.", "shutil."))
        if left[0] < 0:
            os._exit(9)
    sys.addaudithook(hook)

for number, folder in enumerate(sys.argv[1:]):
    if not os.fork():
        die_at(number)
        write(NEW, folder)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="needs an atomic exchange of folders")
def test_death_at_any_file_operation_leaves_the_old_folder_or_the_new(tmp_path):
    folders = [fill(tmp_path / str(number) / "generated", OLD | STRAYS) for number in range(80)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", DYING_WRITER, *folders], env=environment, check=True)
    assert [state for state, _ in itertools.groupby(map(contents, folders))] == [OLD | STRAYS, NEW | STRAYS]
    assert os.listdir(folders[-1].parent) == ["generated"], "the last writer should have finished"
