"""A part of the tests, with the oldest torch and transformers that pyproject.toml admits."""

import os
import re
import subprocess
import tomllib
import venv

import pytest
from folders import ROOT

TESTS = [
    "tests/test_one_call.py",
    "tests/runtime/integrations/test_patches.py",
    "tests/runtime/integrations/test_trainer.py",
    "tests/runtime/integrations/test_data_parallel.py",
    "tests/runtime/loading/test_slices.py",
    "tests/runtime/kernels/test_quantized_tensor.py",
    "tests/runtime/training/test_optimizers.py",
    "tests/runtime/parallel/context/test_joined.py",
    "tests/runtime/parallel/context/test_context_attention.py",
    "tests/runtime/collectives/test_compile.py",
    "tests/runtime/serving/test_compiled_decode.py",
]


@pytest.mark.slow
def test_the_oldest_versions(tmp_path):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    floors = re.findall(r"\b(torch|transformers)>=([\d.]+)", " ".join(extras["torch"] + extras["transformers"]))
    assert len(floors) == 2
    venv.create(tmp_path, with_pip=True)
    python, environment = tmp_path / "bin/python", {**os.environ, "PYTHONPATH": str(ROOT)}
    wanted = [f"{name}=={version}.0" for name, version in floors]
    command = [python, "-m", "pip", "install", "--quiet", *wanted, "-e", f"{ROOT}[dev]"]
    installed = subprocess.run(command, capture_output=True, text=True)
    if "No matching distribution found for t" in installed.stderr:
        pytest.skip(f"{' and '.join(wanted)} cannot be installed here")
    assert installed.returncode == 0, installed.stderr
    tested = subprocess.run([python, "-m", "pytest", "-q", *TESTS], cwd=ROOT, env=environment)
    assert tested.returncode == 0
