"""The committed example, and `make demo`, which runs its script."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from folders import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import codegen
from codegen.cli import main

EXAMPLE = ROOT / "examples/smollm2"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def run_as_documented(*arguments):
    documented = re.search(r"^torchrun (.*)\\\n(.*)", (EXAMPLE / "generate.py").read_text(), re.MULTILINE)
    command = [sys.executable, "-m", "torch.distributed.run", *shlex.split(documented[1] + documented[2]), *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny Llama with a tokenizer, and its generated folder."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(ROOT / "tests/data/configs/llama", eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(config.vocab_size)}, "word0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    codegen.emit(codegen.freeze(model, tp=2), tmp_path / "generated")
    return tmp_path


def test_the_example_has_no_drift():
    assert main(["check", "--strict", str(EXAMPLE / "plan.json")]) == 0, "run `make example`"


def test_the_script_writes_the_text_of_one_process(checkpoint):
    result = run_as_documented("--compare", f"--model={checkpoint}", f"--generated={checkpoint / 'generated'}")
    assert result.returncode == 0, result.stderr
    parallel, single = re.findall(r"^word\d+ .*", result.stdout, re.MULTILINE)
    assert parallel == single
    assert "on tp=2" in result.stdout


def test_make_passes_text_to_the_demo_unchanged(tmp_path):
    text = """it's "$(shell touch made)" `touch quoted`; $HOME \\ # -x"""
    for program in ("python", "torchrun"):
        (tmp_path / program).write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >> {program}.log\n")
        (tmp_path / program).chmod(0o755)
    settings = ["BIN=.", "READY=", f"MODEL={text}", f"TP={text}", f"PROMPT={text}"]
    subprocess.run(["make", "-f", ROOT / "Makefile", "demo", *settings], cwd=tmp_path, check=True, capture_output=True)

    assert {text, f"--tp={text}"} <= set((tmp_path / "python.log").read_text().splitlines())
    assert {f"--model={text}", f"--prompt={text}"} <= set((tmp_path / "torchrun.log").read_text().splitlines())
    assert not (tmp_path / "made").exists() and not (tmp_path / "quoted").exists()


@pytest.mark.slow
def test_the_example_plan_is_what_freeze_writes_today(tmp_path):
    assert main(["freeze", "HuggingFaceTB/SmolLM2-135M-Instruct", "--tp=2", "-o", str(tmp_path / "plan.json")]) == 0
    fresh, committed = (json.loads((folder / "plan.json").read_text()) for folder in (tmp_path, EXAMPLE))
    assert fresh == committed, "run `make example`"


@pytest.mark.slow
def test_the_example_runs_the_real_model():
    result = run_as_documented("--compare")
    assert result.returncode == 0, result.stderr
    assert "The texts are equal." in result.stdout
