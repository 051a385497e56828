"""How `python -m codegen serve` starts and ends, and the models that it takes."""

import importlib.util
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import quantized_checkpoints
from equality import tiny
from servers import SERVE, alone, are_gone, checkpoint, serving

from codegen.cli import main
from codegen.runtime.serving.server.access import Access
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.settings import Address, Settings

PROMPTS = ["Once", "A longer prompt, über 世界, with more than one page of tokens", "x"]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("CODEGEN_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--host", "::"], "--no-api-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "not empty"),
    ],
)
def test_another_address_is_refused_before_any_bind(capsys, arguments, words):
    with mock.patch.object(Address, "bind", side_effect=AssertionError):
        assert main(["serve", "model", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("consent", [["--no-api-key"], ["--api-key", "secret"]])
def test_a_key_or_the_flag_allows_another_address(consent):
    with mock.patch.object(Address, "bind"), mock.patch("codegen.cli.serve.run_job", return_value=15) as run_job:
        assert main(["serve", "model", "--host", "0.0.0.0", *consent]) == 0
    assert run_job.call_args.args[2].settings.api_key == dict(enumerate(consent)).get(1)


def test_the_key_is_checked():
    access = Access(Settings("tiny", Address("127.0.0.1", 0), api_key="secret"))
    access.check({"authorization": "Bearer secret", "host": "proxy.example"})
    for header in ("", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer \xe9"):
        with pytest.raises(ApiError, match="missing or wrong"):
            access.check({"authorization": header})


def test_a_busy_port_is_reported_without_loading_torch():
    script = "import sys; from codegen.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        result = subprocess.run([sys.executable, "-c", script, "serve", "m", "--port", port], capture_output=True)
    assert result.stdout == b"2 False\n"
    assert result.stderr.decode() == f"error: cannot listen on port {port} of 127.0.0.1: Address already in use\n"


def test_a_missing_extra_is_named(capsys):
    with mock.patch.object(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else name):
        assert main(["serve", "model"]) == 2
    assert capsys.readouterr().err == "error: serve needs uvicorn: install the `serve` extra\n"


def assert_serves(server, saved):
    def ask(prompt, **options):
        return server.client.completions.create(model="tiny", prompt=prompt, max_tokens=12, **options).choices[0].text

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, PROMPTS)) == [alone(saved, prompt, 12)[0] for prompt in PROMPTS]
    assert (
        ask("Once", temperature=0.8, seed=3) == alone(saved, "Once", 12, 3, do_sample=True, temperature=0.8, top_k=0)[0]
    )


def endless(server):
    chunks = server.client.completions.create(model="tiny", prompt="Once", max_tokens=8000, stream=True)
    next(chunks)
    return chunks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "batch", "number", "status"),
    [
        ("llama", [], 32, signal.SIGINT, 130),
        ("llama", ["--tp", "3"], 32, signal.SIGKILL, -9),
        ("mixtral", ["--ep", "2"], 32, signal.SIGTERM, 0),
        ("qwen3_moe", ["--tp", "2", "--offload-experts"], 32, signal.SIGTERM, 0),
        ("mamba", ["--tp", "2"], 1, signal.SIGINT, 130),
        ("bloom", ["--tp", "2"], 1, signal.SIGTERM, 0),
    ],
)
def test_models_layouts_and_signals(tmp_path, name, arguments, batch, number, status):
    saved = checkpoint(tmp_path, name, generation={"suppress_tokens": [2]}, max_position_embeddings=8192)
    with serving(tmp_path, *arguments) as server:
        assert f"batch {batch}," in server.line, server.said()
        endless(server).close()
        assert_serves(server, saved)
        chunks = endless(server)
        server.process.send_signal(number)
        with pytest.raises(Exception, match=None if status < 0 else "shutting down"):
            list(chunks)
        assert server.process.wait(20) == status and are_gone(server.ranks)
        assert "Traceback" not in server.said()


@pytest.mark.slow
def test_a_key_an_end_token_no_chat_template_and_a_rank_that_is_stopped_while_idle(tmp_path):
    _, tokens = alone(checkpoint(tmp_path, template=None), "Once", 9)
    saved = checkpoint(tmp_path, template=None, generation={"eos_token_id": [2, tokens[-1]]})
    with serving(tmp_path, "--tp", "2", CODEGEN_API_KEY="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "Hi"}])
        before = [sum(rank.cpu_times()[:2]) for rank in server.ranks]
        time.sleep(20)  # longer than any patience of the guards
        assert all(sum(rank.cpu_times()[:2]) < used + 2 for rank, used in zip(server.ranks, before, strict=True))
        answer, (text, tokens) = server.client.completions.create(model="tiny", prompt="Once"), alone(saved, "Once", 16)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text, "stop")
        assert answer.usage.completion_tokens == len(tokens) <= 9
        server.ranks[1].terminate()
        assert server.process.wait(20) == 1 and are_gone(server.ranks)


@pytest.mark.slow
def test_a_window_that_the_paged_cache_does_not_know_and_an_odd_generation_config(tmp_path):
    odd = {"do_sample": True, "num_return_sequences": 2, "max_time": 1e-9}
    saved = checkpoint(tmp_path, "doge", generation=odd, keep_window_size=40)
    with serving(tmp_path, "--tp", "2") as server:
        assert "batch 1," in server.line
        options = {"prompt": "a window " * 6, "max_tokens": 9, "temperature": 0, "frequency_penalty": 1e-9}
        text = server.client.completions.create(model="tiny", **options).choices[0].text
    assert text == alone(saved, options["prompt"], 9, do_sample=False, num_return_sequences=1, max_time=None)[0]


@pytest.mark.slow
def test_a_quantized_checkpoint(tmp_path):
    saved = checkpoint(tmp_path / "plain")
    quantized_checkpoints.write(saved.model, tmp_path, "int8")
    saved.tokenizer.save_pretrained(tmp_path / "quantized")
    saved.model = type(saved.model).from_pretrained(tmp_path / "floats")
    with serving(tmp_path / "quantized", "--tp", "2") as server:
        assert "batch 32," in server.line, server.said()
        assert_serves(server, saved)


@pytest.mark.slow
def test_it_joins_the_ranks_of_a_launcher(tmp_path):
    """torchrun's own store would listen on all addresses, so this gives the ranks one on loopback, as it would."""
    import torch.distributed as dist

    saved, bound = checkpoint(tmp_path), socket.create_server(("127.0.0.1", 0))
    port = bound.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=bound.detach(), wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict("os.environ", job, RANK="1"), subprocess.Popen([*SERVE, tmp_path]) as second:
        try:
            with serving(tmp_path, RANK="0") as server:
                assert_serves(server, saved)
                for process in (server.process, second):
                    process.terminate()
                assert [server.process.wait(20), second.wait(20)] == [0, 0], server.said()
        finally:
            second.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "arguments", "words"),
    [
        (lambda folder: None, [], "no such folder"),
        (lambda folder: tiny("qwen2").save_pretrained(folder), [], "no tokenizer"),
        (checkpoint, ["--max-context", "129"], "only 128 positions"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, prepare, arguments, words):
    prepare(tmp_path / "model")
    command = [*SERVE, tmp_path / "model", "--port", "0", "--tp", "2", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    errors = [line for line in result.stderr.splitlines() if line.startswith(("error", "Traceback"))]
    assert result.returncode == 2 and len(errors) == 1 and words in errors[0], result.stderr
