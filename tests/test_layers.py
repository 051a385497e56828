"""The import contracts hold, and see the folders behind the symlinks."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from folders import ROOT

LAYERS = "Each layer imports only those below it"
LIGHT = "Plans, the emitter and the preflight need no torch"
FRONT_END = "The front end uses the emitter only to read source"


def lint_imports(folder):
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_checkout_keeps_its_contracts():
    result = lint_imports(ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("file", "imported", "contract"),
    [
        ("plan/forms.py", "torch", LIGHT),
        ("plan/forms.py", "codegen.emitter", LAYERS),
        ("codegen/emitter/writer.py", "torch", LIGHT),
        ("codegen/emitter/writer.py", "codegen.check.drift", LAYERS),
        ("runtime/install.py", "codegen.emitter.source", LAYERS),
        ("runtime/install.py", "codegen", LAYERS),
        ("check/preflight.py", "codegen.runtime.launch", LIGHT),
        ("check/drift.py", "codegen.cli", LAYERS),
        ("check/soundness/flow.py", "torch", LIGHT),
        ("check/explain/page.py", "codegen.check.live", LIGHT),
        ("codegen/frontend/freeze.py", "codegen.emitter.writer", FRONT_END),
    ],
)
def test_a_forbidden_import_breaks_its_contract(tmp_path, file, imported, contract):
    for folder in ("codegen", "plan", "runtime", "check", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    assert (tmp_path / "codegen/plan").is_symlink()
    (tmp_path / file).write_text(f"{(tmp_path / file).read_text()}\nimport {imported}\n")

    result = lint_imports(tmp_path)
    assert result.returncode == 1
    assert f"{contract} BROKEN" in result.stdout
