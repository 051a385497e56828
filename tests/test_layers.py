"""The import contracts hold, and see the folders behind the symlinks."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from folders import ROOT

LAYERS = "Each layer imports only those below it"
LIGHT = "Plans, the emitter and the preflight need no torch"
ROWS = "Each row of the runtime imports only rows below it"
CIRCLES = "No package has a circle of imports"
FRONT_END = "The front end neither renders nor writes generated code"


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
        ("runtime/install/bind.py", "codegen.emitter.source", LAYERS),
        ("runtime/install/bind.py", "codegen", LAYERS),
        ("check/preflight.py", "codegen.runtime.support", LIGHT),
        ("check/drift.py", "codegen.cli", LAYERS),
        ("runtime/install/bind.py", "codegen.harness.simulation", LAYERS),
        ("runtime/sharding/spec.py", "codegen.runtime.collectives.containers", ROWS),
        ("runtime/integrations/peft.py", "codegen.runtime.support", ROWS),
        ("runtime/training/clipping.py", "codegen.runtime.checkpoint.draft", ROWS),
        ("runtime/sharding/split.py", "codegen.runtime.sharding.spec", CIRCLES),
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


def test_the_runtime_has_no_loose_file_but_support():
    assert {path.name for path in (ROOT / "runtime").glob("*.py")} == {"__init__.py", "support.py"}


def test_no_test_file_imports_another():
    files = list((ROOT / "tests").rglob("*.py"))
    imports = [
        (file.name, re.findall(r"^(?:from|import) (test_\w+)", file.read_text(), re.MULTILINE)) for file in files
    ]
    assert [(name, found) for name, found in imports if set(found) - {name.removesuffix(".py")}] == []
