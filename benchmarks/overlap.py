"""A training step over a slow link, with and without the backward sums beside the weight gradients.

It moves into a network namespace of its own, which has only a loopback device, and limits that device's rate.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.reporting import positive, print_table, save_json

TOKENS = 256
# The limit is set by the same command that makes the namespace, so it can reach no other device.
_SLOW_LINK = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0"mbit burst 128kb latency 500ms && exec "$@"'
_TITLES = {"serial": "one after the other", "overlapped": "overlapped"}

_models: dict[str, Any] = {}  # filled on the ranks


def enter(tiny: bool, folder: Path) -> bool:
    """Whether the profile chose to overlap. If not it is forced, to show whether the profile was right."""
    import attrs
    import torch
    import torch.distributed as dist

    import codegen
    from benchmarks import contestants, llama
    from codegen.harness.comparison import relative_error
    from codegen.runtime.install import mesh
    from codegen.runtime.sharding.parameters import full_gradients
    from codegen.runtime.transport.profile.decisions import BySize, Overlap

    def installed(overlaps: Any = None) -> Any:
        def opened(*args: Any, real: Any = mesh.open_transport, **kwargs: Any) -> Any:
            transport = real(*args, **kwargs)
            return transport if overlaps is None else attrs.evolve(transport, overlaps=overlaps)

        model = llama.build(tiny).train()
        with mock.patch.object(mesh, "open_transport", opened):
            codegen.install(model, folder, contestants.tp_mesh(), shared_memory=False)
        return model

    torch.set_num_threads(1)
    _models["single"] = single = llama.build(tiny).train()
    if dist.get_rank() == 0:
        codegen.emit(codegen.freeze(single, tp=llama.RANKS), folder)
    dist.barrier()
    _models.update(serial=installed({}), overlapped=installed())
    transport = _models["overlapped"].lm_head.tp.axis.transport
    chosen: bool = transport.overlap(torch.float32, 4 * TOKENS * single.config.hidden_size).pays
    if not chosen:
        _models["overlapped"] = installed({"float32": BySize((Overlap(True),))})
    for name in _models:
        step(name)
    # The serial model's shards are gathered only in part, as the link is slow.
    for got, want in zip(_models["overlapped"].parameters(), _models["serial"].parameters(), strict=True):
        assert relative_error(got.grad, want.grad) < 1e-5, "overlapping changes a gradient"
    full = dict(_models.pop("single").model.layers[0].named_parameters())
    for name, gradient in full_gradients(_models["overlapped"].model.layers[0]).items():
        assert relative_error(gradient, full[name].grad) < 1e-3, f"{name} disagrees with one process"
    return chosen


def step(name: str) -> tuple[float, float]:
    """This rank's milliseconds for the step, and for its backward."""
    import torch.distributed as dist

    from benchmarks import llama

    model = _models[name]
    ids = llama.token_ids(model, TOKENS)
    model.zero_grad()
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    middle = time.perf_counter()
    loss.backward()
    end = time.perf_counter()
    return 1000 * (end - start), 1000 * (end - middle)


def measure(args: argparse.Namespace, folder: Path) -> None:
    from codegen.harness.ranks import LocalRanks

    os.environ.update(CODEGEN_PROFILE=str(folder / "profile.json"), CODEGEN_SHARED_MEMORY="0")
    bench = [
        sys.executable,
        "-m",
        "codegen",
        "bench-bw",
        "--bytes",
        str(1 << 20),
        "--out",
        str(folder / "profile.json"),
    ]
    subprocess.run(bench, stdout=sys.stderr, check=True)
    samples: dict[str, dict[str, list[float]]] = {name: {"step": [], "backward": []} for name in _TITLES}
    with LocalRanks(2, timeout=900) as ranks:
        chosen, _ = ranks.run(enter, args.tiny, folder / "generated")
        for turn in range(args.rounds):
            for name in list(samples)[:: -1 if turn % 2 else 1]:
                for times, each_rank in zip(
                    samples[name].values(), zip(*ranks.run(step, name), strict=True), strict=True
                ):
                    times.append(max(each_rank))

    setting = f"{'tiny model, ' * args.tiny}{TOKENS} tokens, 2 ranks over gloo, {args.mbit} Mbit/s for both directions"
    print(f"Milliseconds (median; range) over {args.rounds} interleaved rounds; {setting}.")
    print(f"The profile {'chose to overlap' if chosen else 'chose not to overlap, so it was forced'}.\n")
    rows = [
        [_TITLES[name], *(f"{median(times):.0f} ({min(times):.0f} to {max(times):.0f})" for times in parts.values())]
        for name, parts in samples.items()
    ]
    ratios = [median(samples["serial"][part]) / median(times) for part, times in samples["overlapped"].items()]
    print_table(["", "training step", "its backward"], [*rows, ["times as fast", *(f"{r:.2f}" for r in ratios)]])
    if args.json:
        save_json({"setting": setting, "chosen": chosen, "milliseconds": samples}, args.json)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=positive, default=1000, help="the link's rate, which both directions share")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        again = [sys.executable, "-m", "benchmarks.overlap", "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", _SLOW_LINK, str(args.mbit), *again])
    with tempfile.TemporaryDirectory() as folder:
        measure(args, Path(folder))


if __name__ == "__main__":
    main()
