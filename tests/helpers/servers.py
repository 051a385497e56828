"""A tiny checkpoint with a tokenizer of bytes, and `python -m codegen serve` on it."""

import contextlib
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import openai
import psutil
import torch
from equality import tiny
from folders import ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:"
)
SERVE = [sys.executable, "-m", "codegen", "serve"]


def byte_tokenizer(template=TEMPLATE):
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **specials)


def checkpoint(folder, name="llama", template=TEMPLATE, generation=(), **changes):
    model, tokenizer = tiny(name, vocab_size=259, **changes), byte_tokenizer(template)
    model.generation_config = GenerationConfig(**{"eos_token_id": 2} | dict(generation))
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer)


def alone(saved, prompt, count, seed=0, **options):
    """One process's text and tokens, for a text or for messages."""
    tokenizer = saved.tokenizer
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    given = tokenizer(prompt, return_tensors="pt")
    torch.manual_seed(seed)
    result = saved.model.generate(given.input_ids, attention_mask=given.attention_mask, max_new_tokens=count, **options)
    tokens, ends = (
        result[0, given.input_ids.shape[1] :].tolist(),
        torch.tensor(saved.model.generation_config.eos_token_id),
    )
    return tokenizer.decode([token for token in tokens if token not in ends], skip_special_tokens=True), tokens


@contextlib.contextmanager
def serving(folder, *arguments, command=SERVE, **environment):
    """On a free port of the loopback address, under the name "tiny"."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [*command, str(folder), "--port", "0", "--name", "tiny", *arguments]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):

        def said():
            with open(log.name) as file:
                return file.read()

        try:
            line = process.stdout.readline()
            assert line.startswith("serving tiny at "), said()
            url, key = line.split()[3], environment.get("CODEGEN_API_KEY", "unused")
            ranks = sorted(psutil.Process(process.pid).children(), key=lambda child: child.environ()["RANK"])
            with openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=30) as client:
                yield SimpleNamespace(process=process, ranks=ranks, url=url, client=client, line=line, said=said)
        finally:
            process.terminate()


def are_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
