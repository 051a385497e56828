"""`python -m codegen serve`."""

import argparse
import importlib.util
import os
import signal
from collections.abc import Callable

from codegen.cli.serve_rank import Job, run_rank
from codegen.harness.job import run_job
from codegen.plan.errors import CodegenError, PlanError
from codegen.runtime.serving.server.settings import Address, Limits, Settings

_KEY = "CODEGEN_API_KEY"
_NEEDED = ("torch", "transformers", "fastapi", "uvicorn")
_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, limits, count = parser.add_argument, Limits(), _at_least(1)
    add("model", metavar="MODEL", help="a Hugging Face id, or a folder with a checkpoint and its tokenizer")
    add("--tp", type=count, metavar="N", help="tensor-parallel ranks (default: 1, or all that torchrun started)")
    add("--ep", type=count, default=1, metavar="N", help="expert-parallel ranks")
    add("--offload-experts", action="store_true", help="keep a mixture's experts in host memory")
    add("--dtype", choices=_DTYPES, default="auto", help="default: the checkpoint's")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--name", help="the model's name in requests (default: MODEL)")
    add("--host", default="127.0.0.1", help="one that is not loopback needs an API key (default: %(default)s)")
    add("--port", type=_at_least(0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="KEY", help=f"that clients must send (default: ${_KEY})")
    key.add_argument("--no-api-key", action="store_true", help="serve anyone who can reach --host")
    add = parser.add_argument_group("limits").add_argument
    for flag, kind, default, meaning in (
        ("--max-body-bytes", count, limits.body_bytes, "a larger body gets 413 (default: %(default)s)"),
        ("--max-context", count, None, "tokens of prompt and answer; more get 400 (default: the model's)"),
        ("--max-batch", count, limits.batch, "requests that run at once (default: %(default)s)"),
        ("--max-queue", _at_least(0), limits.queue, "requests that wait; more get 503 (default: %(default)s)"),
        ("--cache-tokens", count, None, "the KV cache (default: up to 16384 on the CPU, the free memory of a GPU)"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=meaning)


def _at_least(least: int, most: int = 1 << 40) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be at least {least}" if int(text) < least else f"exceeds {most}")
        return int(text)

    return number


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise PlanError(f"serve needs {missing[0]}: install the `serve` extra")
    started = int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None
    tp = args.tp or max(1, (started or 1) // args.ep)
    job = Job(args.model, tp, args.ep, args.offload_experts, args.dtype, args.device, _settings(args))
    if started is None:
        job.settings.address.bind().close()  # so that a busy port is reported before any rank starts
        ended_by = run_job(tp * args.ep, run_rank, job)
    elif started != tp * args.ep:
        raise PlanError(f"--tp {tp} and --ep {args.ep} need {tp * args.ep} ranks, and torchrun started {started}")
    else:
        try:
            ended_by = run_rank(job, "env://")
        except CodegenError as error:
            if os.environ["RANK"] == "0" or not isinstance(error, PlanError):
                raise
            return 2  # the first rank has the same message
    return 130 if ended_by == signal.SIGINT else 0


def _settings(args: argparse.Namespace) -> Settings:
    key = None if args.no_api_key else os.environ.get(_KEY) if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise PlanError(f"the API key, from --api-key or {_KEY}, must be printable ASCII and not empty")
    address = Address(args.host, args.port)
    if not (key or args.no_api_key or address.is_loopback):
        raise PlanError(
            f"other machines could reach --host {args.host}; set {_KEY} or --api-key, or pass --no-api-key to serve "
            "anyone"
        )
    limits = Limits(args.max_body_bytes, args.max_context, args.max_batch, args.max_queue, args.cache_tokens)
    return Settings(args.name or args.model, address, limits, key)
