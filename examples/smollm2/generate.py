r"""Generate text on tensor-parallel ranks. They use one GPU each if there are enough, and otherwise the CPU.

torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    examples/smollm2/generate.py --prompt "Why is the sky blue?"
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import codegen


def answer(model: Any, tokenizer: Any, prompt: str) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=48, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--generated", default=Path(__file__).parent / "generated")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--compare", action="store_true", help="fail unless one process writes the same text")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun, as --help shows")
    if not args.prompt:
        parser.error("the prompt is empty")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("tp",))
    leader = dist.get_rank() == 0

    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # In half precision, summing in another order can change a token.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    expected = answer(model, tokenizer, args.prompt) if args.compare and leader else None

    report = codegen.install(model, args.generated, mesh)  # or codegen.from_pretrained, which reads only the shards
    text = answer(model, tokenizer, args.prompt)
    dist.destroy_process_group()

    if leader:
        print(f"{report}\n\nPrompt:\n{args.prompt}\n\nOn {mesh.size()} ranks:\n{text}")
    if expected is not None:
        print(f"\nIn one process:\n{expected}\n")
        if text != expected:
            raise SystemExit("The texts differ.")
        print("The texts are equal.")


if __name__ == "__main__":
    main()
