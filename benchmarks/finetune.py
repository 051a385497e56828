"""Run the fine-tuning example in one process, on 2 ranks, and on 2 ranks that are killed half way. Compare and plot."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from matplotlib import pyplot
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.reporting import positive, save_svg, verdict

SCRIPT = Path(__file__).parents[1] / "examples/smollm2/finetune.py"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0".split()
Curve = dict[int, float]


def train(out: Path, options: list[str], ranks: bool, kill_after: int | None = None) -> Curve:
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1"] if ranks else []
    command = [sys.executable, *launcher, str(SCRIPT), f"--out={out}", *options]
    env, curve = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, {}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as job:
        for record in (json.loads(line) for line in job.stdout or () if line.startswith('{"step"')):
            curve[record["step"]] = record["loss"]
            if record["step"] == kill_after:
                for process in (job, *psutil.Process(job.pid).children(recursive=True)):
                    process.send_signal(signal.SIGKILL)
                return curve
    if job.returncode:
        raise SystemExit(f"the run in {out.name} failed")
    return curve


def logits(folder: Path) -> torch.Tensor:
    inputs = AutoTokenizer.from_pretrained(folder)("The assert statement", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits.detach()


def plot(single: Curve, others: dict[str, Curve], file: Path) -> None:
    figure, (above, below) = pyplot.subplots(2, sharex=True, figsize=(7, 5), height_ratios=(2, 1), layout="tight")
    above.plot(single.keys(), single.values(), color="grey", label="one process")
    for (title, curve), marker in zip(others.items(), "ox", strict=True):
        style = {"marker": marker, "linestyle": "", "fillstyle": "none"}
        above.plot(curve.keys(), curve.values(), label=title, **style)
        below.plot(curve.keys(), [abs(loss - single[step]) for step, loss in curve.items()], **style)
    above.set(ylabel="loss")
    above.legend()
    below.set(xlabel="step", ylabel="distance from\none process")
    save_svg(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the example.")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--plot", type=Path, metavar="SVG")
    args, options = parser.parse_known_args()
    options += [f"--steps={args.steps}", f"--save-every={max(1, args.steps // 3)}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        single, parallel = train(folder / "single", options, False), train(folder / "parallel", options, True)
        killed = train(folder / "resumed", options, True, kill_after=args.steps // 2)
        resumed = train(folder / "resumed", options, True)
        want, got, again = (logits(folder / run / "model") for run in ("single", "parallel", "resumed"))
    print(f"Killed after step {max(killed)}, and resumed at step {min(resumed)}.")
    print(verdict("the loss's distance from one process", max(abs(parallel[s] - single[s]) for s in single), 1e-3))
    print(verdict("the resumed loss's distance", max(abs(parallel[s] - resumed[s]) for s in resumed), 0))
    print(verdict("the saved model's relative error", float((got - want).abs().max() / want.abs().max()), 1e-3))
    print(verdict("the resumed model's distance", float((again - got).abs().max()), 0))
    if args.plot:
        plot(single, {"2 ranks": parallel, f"2 ranks, killed after step {max(killed)} and resumed": resumed}, args.plot)


if __name__ == "__main__":
    main()
