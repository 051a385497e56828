"""Wall time and peak memory of freeze, emit and check for a model shaped like Llama 405B, and one ten times as deep."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.reporting import positive, print_table, verdict
from codegen.plan.folder import CODE

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16_384,
    "intermediate_size": 53_248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 16, "vocab_size": 512}
LAYERS, TP, DEEPER = 126, 8, 10
TARGETS = {"freeze, s": 20, "freeze, MB": 1500, "emit, s": 2, "check, s": 2, "generated lines": 299}


def cost(*arguments: str) -> tuple[float, float]:
    """Seconds and peak MB of a command, imports included. A child starts at its parent's peak: import no torch here."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "codegen", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{arguments[0]} failed with exit code {process.returncode}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(layers: int, tiny: bool) -> dict[str, float]:
    config = CONFIG | (TINY if tiny else {}) | {"num_hidden_layers": layers}
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        plan = str(Path(folder, "plan.json"))
        commands = {"freeze": [folder, f"--tp={TP}", "-o", plan], "emit": [plan], "check": ["--strict", plan]}
        for command, arguments in commands.items():
            figures[f"{command}, s"], figures[f"{command}, MB"] = cost(command, *arguments)
        figures["generated lines"] = len(Path(folder, "generated", CODE).read_text().splitlines())
        figures["plan, kB"] = Path(plan).stat().st_size / 1e3
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()
    layers = 2 if args.tiny else LAYERS

    rounds = [(measure(layers, args.tiny), measure(DEEPER * layers, args.tiny)) for _ in range(args.rounds)]
    base, deep = ({key: median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True))
    ratios = {key: deep[key] / base[key] for key in base}
    print(f"Medians of {args.rounds} interleaved rounds at tp {TP}.\n")
    rows = [[key, f"{base[key]:.4g}", f"{deep[key]:.4g}", f"{ratios[key]:.2f}"] for key in base]
    print_table(["", f"{layers} layers", f"{DEEPER * layers} layers", "ratio"], rows)
    for key, bound in TARGETS.items():
        print(verdict(key, base[key], bound))
    print(verdict("the largest ratio", max(ratios.values()), DEEPER))


if __name__ == "__main__":
    main()
