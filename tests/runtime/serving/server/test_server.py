"""One server on 2 ranks, through the `openai` client and against one process."""

import http.client
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from servers import alone, are_gone, checkpoint, serving

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße, 世界"}]
CONTEXT, SLOTS = 30000, 6
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its generation config has a penalty, and an end token that the tokenizer does not know as one."""
    folder, sizes = tmp_path_factory.mktemp("model"), {"num_attention_heads": 6, "num_key_value_heads": 3}
    sizes |= {"hidden_size": 48, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT, "attention_bias": True}
    generation = {"repetition_penalty": 1.2, "suppress_tokens": [2]}
    return checkpoint(folder, generation=generation, **sizes)


@pytest.fixture(scope="module")
def server(saved):
    limits = "--max-batch", "4", "--max-queue", "2", "--max-body-bytes", "100000", "--max-context", str(CONTEXT)
    with serving(saved.folder, "--tp", "2", *limits) as started:
        yield started


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model="tiny", messages=messages, **options)


def complete(server, prompt="Once", **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def send(server, path, body, method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    body = json.dumps({"model": "tiny"} | body) if isinstance(body, dict) else body
    connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
    return connection


def refusal(*args, **kwargs):
    response = send(*args, **kwargs).getresponse()
    error = json.load(response)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


def test_chat_and_its_stream(server, saved):
    text, tokens = alone(saved, HELLO, 60)
    answer = chat(server, max_completion_tokens=60, temperature=0, n=1, presence_penalty=0, logprobs=None)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, "length")
    given = len(saved.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (given, len(tokens))

    parts = [HELLO[0] | {"role": "developer"}, {"role": "user", "content": [{"type": "text", "text": "Grüße, 世界"}]}]
    *chunks, last = chat(server, parts, max_tokens=60, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and last.usage == answer.usage and len(chunks) > 10
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_completions_of_texts_and_tokens(server, saved):
    want = [alone(saved, prompt, 16)[0] for prompt in ("Once", "é" * 200)]
    assert [choice.text for choice in complete(server, ["Once", "é" * 200]).choices] == want
    assert complete(server, saved.tokenizer.encode("Once")).choices[0].text == want[0]
    assert "".join(chunk.choices[0].text for chunk in complete(server, stream=True)) == want[0]


def test_stop_strings(server, saved):
    text, _ = alone(saved, "Once", 60)
    stop = next(text[at : at + 2] for at in range(5, 50) if "\ufffd" not in text[at : at + 2])
    answer = complete(server, max_tokens=5000, stop=stop)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    chunks = complete(server, max_tokens=5000, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == answer.choices[0].text


def test_each_request_of_a_batch_has_its_own_sampling(server, saved):
    asked = [
        {"temperature": 0.7, "seed": 1},
        {"temperature": 0.7, "seed": 2},
        {"temperature": 1.5, "top_p": 0.6, "seed": -3},
        {"top_p": 0.0, "seed": 4},
    ]
    want = [alone(saved, "Once", 25, do_sample=True, top_k=0, **options)[0] for options in asked]
    asked, want = [*asked, {"temperature": 1e-40}, {}], [*want, *[alone(saved, "Once", 25)[0]] * 2]
    with ThreadPoolExecutor(SLOTS) as pool:
        assert list(pool.map(lambda it: complete(server, max_tokens=25, **it).choices[0].text, asked)) == want
    assert len({complete(server, temperature=1).choices[0].text for _ in range(2)}) == 2


def test_several_choices_and_penalties(server, saved):
    def penalized(ids, scores):
        counts = ids[0, 4:].bincount(minlength=scores.shape[1])
        return scores + 0.5 * counts + 1.5 * (counts > 0)

    options = {"do_sample": True, "top_k": 0, "temperature": 0.3, "repetition_penalty": 1.0}
    want = [alone(saved, "Once", 20, seed, logits_processor=[penalized], **options)[0] for seed in (7, 8)]
    extra = {"repetition_penalty": 1.0, "top_k": -1, "metadata": {"a": "b"}}
    asked = {"temperature": 0.3, "frequency_penalty": -0.5, "presence_penalty": -1.5, "extra_body": extra}
    answer = complete(server, max_tokens=20, n=2, seed=7, stop="", **asked)
    assert (
        [choice.text for choice in answer.choices]
        == want
        != [alone(saved, "Once", 20, s, **options)[0] for s in (7, 8)]
    )
    assert answer.usage.prompt_tokens == 4
    assert {chunk.choices[0].index for chunk in chat(server, max_tokens=2, n=2, stream=True)} == {0, 1}


def test_it_has_one_model(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        server.client.completions.create(model="gpt2", prompt="Once")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, "{", 400, "Invalid JSON"),
        (CHAT, "[]", 400, "the body"),
        (CHAT, "[" * 50000, 400, "Invalid JSON"),
        (CHAT, b"\xff", 400, "Invalid JSON"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only parts"),
        (CHAT, {"messages": [{"role": "user", "content": "refuse"}]}, 400, "not that"),
        (CHAT, {"messages": HELLO, "store": True}, 400, "store is not supported, except as False"),
        (CHAT, {"messages": HELLO, "n": 7}, 400, "6 choices"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "needs a content"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools is not supported"),
        (CHAT, {"messages": HELLO, "max_tokens": 2, "max_completion_tokens": 3}, 400, "differ"),
        (TEXT, {"prompt": "a", "logprobs": 0}, 400, "logprobs is not supported"),
        (TEXT, {"prompt": "a", "temprature": 1}, 400, "temprature is not supported"),
        (TEXT, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (TEXT, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        (TEXT, {"prompt": "a", "seed": 1 << 64}, 400, "seed"),
        (TEXT, {"prompt": "a", "stop": [""]}, 400, "stop"),
        (TEXT, {"prompt": "\ud800"}, 400, "Invalid JSON"),
        (TEXT, {"prompt": ""}, 400, "no tokens"),
        (TEXT, {"prompt": []}, 400, "no tokens"),
        (TEXT, {"prompt": [5, 259]}, 400, "0 to 258"),
        (TEXT, {"prompt": [-1]}, 400, "0 to 258"),
        (TEXT, {"prompt": [1, "a"]}, 400, "prompt"),
        (TEXT, {"prompt": ["a"] * 7}, 400, "6 choices"),
        (TEXT, {"prompt": "a" * CONTEXT}, 400, "limited to 30000 tokens"),
        (TEXT, {"prompt": "a" * 90000}, 400, "at least 32768 in its prompt"),
        (TEXT, {"prompt": "a", "max_tokens": CONTEXT}, 400, "limited to 30000 tokens"),
        (TEXT, {"prompt": "a" * 3_000_000}, 413, "100000 bytes"),
        (TEXT, [b" " * 60000] * 2, 413, "100000 bytes"),  # which is sent in chunks
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
        ("/v1/models", {}, 405, "POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(server, path, body, status, words):
    got, message = refusal(server, path, body)
    assert got == status and words in message


def test_web_pages_are_refused(server):
    assert refusal(server, TEXT, {"prompt": "a"}, Origin="https://page.example")[0] == 403
    assert refusal(server, "/v1/models", None, "GET", Host="page.example:8000")[0] == 403
    assert refusal(server, TEXT, {"prompt": "a"}, **{"Content-Type": "text/plain"})[0] == 415
    assert send(server, "/v1/models", None, "GET", Host="localhost:8000").getresponse().status == 200


def test_all_ports_are_on_loopback(server):
    listening = [each for rank in server.ranks for each in rank.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_leave(server, saved, stream):
    def status(count):
        return send(server, TEXT, {"prompt": ["a"] * count, "max_tokens": 1}).getresponse().status

    endless = {"prompt": ["Once"] * 3, "max_tokens": CONTEXT - 4, "stream": stream}
    clients = [send(server, TEXT, endless) for _ in range(2)]
    time.sleep(0.3)
    assert refusal(server, TEXT, {"prompt": "a"}) == (
        503,
        "the queue is full, with 2 requests waiting; try again later",
    )
    for client in clients:
        client.close()
    eventually(lambda: status(SLOTS) == 200)
    assert complete(server).choices[0].text == alone(saved, "Once", 16)[0]


def test_a_dead_rank_fails_the_open_requests_and_ends_the_server(server):
    """This one is the last."""
    assert "Traceback" not in server.said()
    waiting, chunks = send(server, CHAT, {"messages": HELLO}), chat(server, stream=True)
    next(chunks), next(chunks)
    server.ranks[1].send_signal(signal.SIGKILL)
    with pytest.raises(openai.APIError, match=r"failed|shutting down"):
        list(chunks)
    assert waiting.getresponse().status in (500, 503)
    assert server.process.wait(20) == 1 and are_gone(server.ranks)
    assert server.said().endswith("error: rank 1 died of signal 9 (Killed)\n") and "Traceback" not in server.said()
