"""Run the cases of cases.py over NCCL, or without a GPU over gloo.

Ranks get a card each where there are enough. Otherwise they share the first, which NCCL allows if they seem to be on
different hosts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "helpers"), str(Path(__file__).parents[2])]

import torch
import torch.distributed as dist
from cases import CASES, DEVICE

_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def as_rank(name, backend, store):
    rank, (size, run) = int(os.environ["RANK"]), CASES[name]
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    run()
    dist.barrier()
    print("ENDING", flush=True)
    dist.destroy_process_group()


def launch(name, args):
    size, deadline = CASES[name][0], time.monotonic() + args.timeout
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+") as log:
        ranks = []
        for rank in range(size):
            card = (
                {"LOCAL_RANK": rank}
                if DEVICE == "cpu" or size <= torch.cuda.device_count()
                else {"LOCAL_RANK": 0, "NCCL_HOSTID": rank}
            )
            own = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "TMPDIR": folder, **card}
            environment = os.environ | _LOOPBACK | {key: str(value) for key, value in own.items()}
            command = [sys.executable, "-X", "faulthandler", __file__, name, "--backend", args.backend]
            ranks.append(
                subprocess.Popen([*command, "--store", f"{folder}/store"], env=environment, stdout=log, stderr=log)
            )
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.3)
        for rank in ranks:
            rank.kill()
            rank.wait()
        log.seek(0)
        lines = log.read().splitlines()
    is_right = codes == [0] * size
    outcome = "right" if is_right else ("FAILS" if any(codes) else "HANGS") + " at the end" * ("ENDING" in lines)
    notes = (line for line in lines if "NOTE" in line or "attention does without" in line or "CUDA graph" in line)
    print(f"{name}: {outcome}", *(sorted(set(notes)) if is_right else lines[-25:]), sep="\n    ", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"the start of a name among: {', '.join(CASES)}")
    parser.add_argument("--backend", default="nccl" if DEVICE == "cuda" else "gloo")
    parser.add_argument("--at-once", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each case")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.store:
        return as_rank(*args.names, args.backend, args.store)
    if not (names := [name for name in CASES if name.startswith(tuple(args.names) or "")]):
        parser.error("no case has such a name")
    with ThreadPoolExecutor(args.at_once) as pool:
        return not all(list(pool.map(lambda name: launch(name, args), names)))


if __name__ == "__main__":
    sys.exit(main())
