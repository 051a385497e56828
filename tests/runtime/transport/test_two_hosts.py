"""One job on two hosts, which are network namespaces joined by a veth pair and by nothing else."""

import contextlib
import faulthandler
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from folders import HELPERS, ROOT

from codegen.runtime.sharding.installation import installation_of

ADDRESSES = ("10.0.0.1", "10.0.0.2")
HOLD = ["sh", "-c", "echo ready; exec cat"]


def inside(holder):
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def hosts():
    """For each host, the command prefix that runs something on it."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    with contextlib.ExitStack() as stack:

        def hold(command):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = stack.enter_context(started([*command, *HOLD], **pipes))
            if not holder.stdout.readline():
                pytest.skip(f"namespaces are not permitted here: {holder.stderr.read().strip()}")
            return holder

        first = hold(["unshare", "--user", "--map-root-user", "--net"])
        second = hold([*inside(first), "unshare", "--net"])
        link = f"ip link add name link0 type veth peer name link1 netns {second.pid}"
        if (made := subprocess.run([*inside(first), *link.split()], capture_output=True, text=True)).returncode:
            pytest.skip(f"a veth pair is not permitted here: {made.stderr.strip()}")
        for at, holder in enumerate((first, second)):
            for command in (f"addr add {ADDRESSES[at]}/24 dev link{at}", f"link set link{at} up", "link set lo up"):
                subprocess.run([*inside(holder), "ip", *command.split()], check=True)
        yield inside(first), inside(second)


def rank_main(folder):
    import torch.distributed as dist
    from data_parallel_steps import take_steps
    from pipelines import check_data_parallel
    from torch.distributed.device_mesh import init_device_mesh
    from training_jobs import mesh_of, pair

    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=int(sys.argv[2]), world_size=4)
    across = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
    for mesh, transport in ((mesh_of(2), "shared_memory"), (across, "gloo")):
        parallel, _ = pair(folder, mesh=mesh)
        assert {axis.transport.all_reduce.transport for axis in installation_of(parallel).all_axes} == {transport}
        for wrapper in ("ddp", "fsdp"):
            take_steps(*pair(folder, mesh=mesh), mesh, wrapper)
    for wrapper in ("ddp", "fsdp"):  # each stage on a host
        check_data_parallel(folder / "stages", wrapper)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_shared_memory_within_a_host_and_gloo_between_them(hosts, tmp_path):
    shared = os.environ | {"PYTHONPATH": f"{ROOT}:{HELPERS}", "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    [*hosts[rank // 2], sys.executable, __file__, str(tmp_path), str(rank)],
                    env=shared | {"GLOO_SOCKET_IFNAME": f"link{rank // 2}"},
                )
            )
            for rank in range(4)
        ]
        assert [rank.wait(600) for rank in ranks] == [0] * 4


@pytest.mark.slow
def test_the_manuals_recipe_trains_as_one_process(hosts, tmp_path):
    import torch
    from equality import tiny
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    recipe = (ROOT / "docs/trainer.md").read_text(encoding="utf-8").partition("## Two hosts")[2]
    script, command = re.findall(r"```\w+\n(.*?)```", recipe, re.S)
    (tmp_path / "train.py").write_text(script)
    (model := tiny("llama")).save_pretrained(tmp_path / "model")
    shared = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shared |= {"FIRST": ADDRESSES[0], "MODEL": "model", "OUT": "out"}
    with contextlib.ExitStack() as stack:
        nodes = []
        for at, host in enumerate(hosts):
            own = {"NODE": str(at), "LINK": f"link{at}", "XDG_CACHE_HOME": str(tmp_path / f"cache{at}")}
            nodes.append(stack.enter_context(started([*host, "bash", "-c", command], env=shared | own, cwd=tmp_path)))
        assert [node.wait(500) for node in nodes] == [0, 0]

    rows = torch.randint(model.config.vocab_size, (64, 16), generator=torch.Generator().manual_seed(0))
    args = TrainingArguments(tmp_path / "alone", max_steps=4, per_device_train_batch_size=4, use_cpu=True)
    Trainer(model=model, args=args, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "out"))
    for name, weight in before.items():
        wanted = model.state_dict()[name] - weight
        assert (after[name] - weight - wanted).norm() < 0.02 * wanted.norm(), name


if __name__ == "__main__":
    faulthandler.dump_traceback_later(580, exit=True)
    rank_main(Path(sys.argv[1]))
