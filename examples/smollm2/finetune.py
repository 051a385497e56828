r"""Fine-tune a model on tensor-parallel ranks. If the job is killed, the same command resumes from its checkpoint.

torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    examples/smollm2/finetune.py --out build/finetune

For comparison, start it with plain `python`. It then trains in one process, using only transformers and torch.
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import codegen


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="gets state/ while it trains, and model/ at the end")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--generated", default=Path(__file__).parent / "generated")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens in a step")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    return parser.parse_args()


def start_ranks() -> DeviceMesh:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("tp",))


def main() -> None:
    args, parallel = parse_arguments(), "LOCAL_RANK" in os.environ
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and a step takes {args.length}")
    batches = tokens.unfold(0, args.length, args.length)[:, None]

    if parallel:
        model = codegen.from_pretrained(args.model, args.generated, start_ranks(), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    leader = not parallel or dist.get_rank() == 0

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if (args.out / "state/.metadata").exists():
        saved = state(0)
        dcp.load(saved, checkpoint_id=args.out / "state")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, args.steps + 1):
        batch = batches[(step - 1) % len(batches)].to(model.device)  # the same on every rank
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        if parallel:
            norm = codegen.clip_grad_norm_(model, 1.0)
        else:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if parallel and step % args.save_every == 0:
            codegen.save_state(state(step), args.out / "state")
        if leader:
            print(json.dumps({"step": step, "loss": loss.item(), "gradient_norm": norm.item()}), flush=True)

    model.save_pretrained(args.out / "model")  # every rank calls it
    if leader:
        tokenizer.save_pretrained(args.out / "model")
    if parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
