"""`python -m codegen serve` under concurrent clients, beside `transformers serve`, and in a soak with bad requests."""

import argparse
import asyncio
import contextlib
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import openai
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.reporting import positive, print_table, save_json, verdict

MODEL, RANKS, CLIENTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 16
TOPICS = "rivers bees chess bread comets Rome jazz glass owls trains salt maps volcanoes tea bridges sleep".split()
OURS = f"codegen serve --tp {RANKS}"
SERVERS = {
    OURS: ["codegen", "serve", "--tp", str(RANKS), "--device", "cpu"],
    "transformers serve": ["transformers.cli.transformers", "serve", "--device", "cpu"],
    "transformers serve --continuous-batching": [
        *("transformers.cli.transformers", "serve", "--device", "cpu", "--continuous-batching"),
        # The sizes that ours has by default. Its own take most of the host's memory.
        *("--cb-block-size", "32", "--cb-num-blocks", "512", "--cb-max-batch-tokens", "256"),
    ],
}
BAD = (
    {"model": "another"},
    {"messages": []},
    {"temperature": -1},
    {"max_tokens": 10**6},
    {"tools": [{"type": "function"}]},
    {"messages": [{"role": "user", "content": "word " * 9000}]},
    {"messages": [{"role": "user", "content": "x" * (3 << 20)}]},
)
SOAK_TOKENS = 4


def messages(topic: str) -> list[Any]:
    return [{"role": "user", "content": f"Tell me about {topic}."}]


def one_process(tokens: int) -> dict[int, dict[str, str]]:
    """The greedy texts of each topic, at the length of each part."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    texts: dict[int, dict[str, str]] = {tokens: {}, SOAK_TOKENS: {}}
    for topic in TOPICS:
        given = tokenizer.apply_chat_template(messages(topic), add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            new = model.generate(**given, do_sample=False, max_new_tokens=max(texts))[0, given.input_ids.shape[1] :]
        for count in texts:
            texts[count][topic] = tokenizer.decode(new[:count], skip_special_tokens=True)
    return texts


@contextlib.contextmanager
def started(name: str) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *SERVERS[name], MODEL, "--dtype", "float32", "--host", "127.0.0.1"]
    environment = {name: value for name, value in os.environ.items() if name != "CODEGEN_API_KEY"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{name} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@attrs.frozen
class Reply:
    text: str
    tokens: int
    first_seconds: float


async def streamed(client: openai.AsyncOpenAI, topic: str, tokens: int) -> Reply:
    start, first, text, count = time.perf_counter(), 0.0, "", 0
    options: Any = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    chunks: Any = await client.chat.completions.create(
        model=MODEL, messages=messages(topic), max_tokens=tokens, **options
    )
    async for chunk in chunks:
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            first, text = first or time.perf_counter() - start, text + piece
        count = chunk.usage.completion_tokens if chunk.usage else count
    return Reply(text, count, first)


def connect(url: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, timeout=120)


async def speed(url: str, tokens: int, alone: int, want: dict[str, str]) -> dict[str, dict[str, float]]:
    """The concurrent clients come first, so that they find only the system prompt in a server's prefix cache."""

    def summary(topics: list[str], replies: list[Reply]) -> dict[str, float]:
        return {
            "tokens_per_second": sum(reply.tokens for reply in replies) / (time.perf_counter() - start),
            "first_seconds": statistics.median(reply.first_seconds for reply in replies),
            "same": sum(reply.text == want[topic] for topic, reply in zip(topics, replies, strict=True)),
            "requests": len(topics),
        }

    async with connect(url) as client:
        await streamed(client, "warming up", 4)
        start = time.perf_counter()
        together = summary(TOPICS, await asyncio.gather(*(streamed(client, topic, tokens) for topic in TOPICS)))
        start = time.perf_counter()
        in_turn = summary(TOPICS[:alone], [await streamed(client, topic, tokens) for topic in TOPICS[:alone]])
    return {"one after another": in_turn, f"{CLIENTS} at once": together}


async def attempt(client: openai.AsyncOpenAI, kind: str, choose: random.Random, want: dict[str, str]) -> bool:
    """Whether the request ended as it should."""
    topic = choose.choice(TOPICS)
    ask: Any = functools.partial(client.chat.completions.create, model=MODEL, messages=messages(topic), temperature=0)
    if kind == "streamed":
        return (await streamed(client, topic, SOAK_TOKENS)).text == want[topic]
    if kind == "whole":
        return (await ask(max_tokens=SOAK_TOKENS)).choices[0].message.content == want[topic]
    if kind == "sampled":
        answer = await ask(max_tokens=SOAK_TOKENS, temperature=0.8, top_p=0.9)
        return 1 <= answer.usage.completion_tokens <= SOAK_TOKENS
    if kind == "bad":
        try:
            await ask(**choose.choice(BAD))
        except openai.APIStatusError as error:
            return 400 <= error.status_code < 500
        return False
    if kind == "leaves a stream":
        async with await ask(max_tokens=2000, stream=True) as chunks:
            await anext(chunks), await anext(chunks)
        return True
    with contextlib.suppress(openai.APITimeoutError):
        await ask(max_tokens=2000, timeout=choose.uniform(0.05, 0.5))
    return True


async def soak(url: str, server: psutil.Process, count: int, want: dict[str, str]) -> dict[str, Any]:
    choose = random.Random(0)
    shares = {"streamed": 30, "whole": 30, "sampled": 10, "bad": 15, "leaves a stream": 8, "leaves while waiting": 7}
    waiting = choose.choices(list(shares), list(shares.values()), k=count)
    sent, lost, memory, start = Counter[str](), Counter[str](), dict[int, float](), time.perf_counter()
    processes = [server, *server.children(recursive=True)]

    async def be_a_client(client: openai.AsyncOpenAI) -> None:
        while waiting:
            kind = waiting.pop()
            try:
                lost[kind] += not await attempt(client, kind, choose, want)
            except openai.OpenAIError as error:
                print(f"a request ({kind}) failed: {error!r}", file=sys.stderr)
                lost[kind] += 1
            sent[kind] += 1
            if sent.total() % max(1, count // 10) == 0:
                memory[sent.total()] = sum(process.memory_info().rss for process in processes) / 2**20

    async with connect(url) as client:
        await asyncio.gather(*(be_a_client(client) for _ in range(CLIENTS)))
    seconds = time.perf_counter() - start
    await asyncio.sleep(1)
    used = -sum(sum(process.cpu_times()[:2]) for process in processes)
    await asyncio.sleep(2)  # a request whose client has left would still be running
    used += sum(sum(process.cpu_times()[:2]) for process in processes)
    return {"sent": sent, "lost": lost, "mib": memory, "seconds": seconds, "idle_cores": used / 2}


def report_speed(results: dict[str, Any]) -> list[str]:
    rows = [
        (
            name,
            load,
            f"{it['tokens_per_second']:.1f}",
            f"{it['first_seconds']:.2f}",
            f"{it['same']} of {it['requests']}",
        )
        for name, loads in results.items()
        for load, it in loads.items()
    ]
    print_table(("Server", "Clients", "Tokens a second", "First token, median s", "Texts of one process"), rows)
    in_turn, together = results[OURS].values()
    gain = together["tokens_per_second"] / in_turn["tokens_per_second"]
    return [
        verdict(f"the gain from {CLIENTS} concurrent clients", gain, 3, at_least=True),
        verdict("the number of texts that differ", sum(it["requests"] - it["same"] for it in (in_turn, together)), 0),
    ]


def report_soak(result: dict[str, Any]) -> list[str]:
    print(f"The soak took {result['seconds']:.0f} s.\n")
    rows = [(kind, str(count), str(result["lost"][kind])) for kind, count in sorted(result["sent"].items())]
    print_table(("Request", "Sent", "Lost or wrong"), rows)
    memory = list(result["mib"].values())
    print_table(("After requests", *map(str, result["mib"])), [("MiB, all processes", *(f"{it:.0f}" for it in memory))])
    return [
        verdict("the number of lost requests", result["lost"].total(), 0),
        verdict("the last memory over that after a fifth", memory[-1] / memory[len(memory) // 5 - 1], 1.03),
        verdict("the number of busy cores afterwards", result["idle_cores"], 0.1),
    ]


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["speed", "peers", "soak"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="peers includes speed")
    parser.add_argument("--tokens", type=positive, default=32, help="of each timed answer")
    parser.add_argument("--alone", type=positive, default=4, help="requests of the one client")
    parser.add_argument("--requests", type=positive, default=1000, help="of the soak")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    is_timed = args.only != ["soak"]
    want, results = one_process(args.tokens if is_timed else SOAK_TOKENS), dict[str, Any](speed={})
    for name in SERVERS if "peers" in args.only else [OURS]:
        with started(name) as (url, process):
            if is_timed:
                results["speed"][name] = asyncio.run(speed(url, args.tokens, args.alone, want[args.tokens]))
            if name == OURS and "soak" in args.only:
                results["soak"] = asyncio.run(soak(url, process, args.requests, want[SOAK_TOKENS]))
    verdicts = report_speed(results["speed"]) if is_timed else []
    verdicts += report_soak(results["soak"]) if "soak" in results else []
    print(*verdicts, sep="\n")
    if args.json:
        save_json(results, args.json)
    sys.exit(any("MISSED" in line for line in verdicts))


if __name__ == "__main__":
    main()
