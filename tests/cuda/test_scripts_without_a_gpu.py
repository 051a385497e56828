"""The scripts for a GPU also run on the CPU, so that they work when one is at hand."""

import subprocess
import sys

import pytest
from folders import ROOT

SCRIPTS = {
    "cases": ["tests/cuda/run.py", "equal_ep", "half_ring", "sharded_on_the_host", "load_save_resume"],
    "offload cases": ["tests/cuda/run.py", "offload_one_rank", "offload_shared_expert"],
    "quantized cases": ["tests/cuda/run.py", "quantized_int8"],
    "offload": ["-m", "benchmarks.offload", "--tiny", "--rounds", "1"],
    "speed": ["-m", "benchmarks.gpu.speed", "--tiny", "--rounds", "1"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_well(name):
    assert subprocess.run([sys.executable, *SCRIPTS[name]], cwd=ROOT).returncode == 0
