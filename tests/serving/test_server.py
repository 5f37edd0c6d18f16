"""One server with two replicas, through the real openai client and through plain HTTP."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from oslo.serving import DeployConfig
from tests.support.serving import call, have_ended, running, send, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
KEY = {"Authorization": "Bearer secret"}
CHAT = [{"role": "user", "content": "Hvor er 奥斯陆? 🙂"}]
ENDLESS = {"prompt": "a", "max_tokens": 4000, "logit_bias": {"2": -100}}


@pytest.fixture(scope="module")
def server(chatty):
    limits = {"max_batch_size": 4, "max_queue": 12, "max_body_bytes": 400_000}
    config = DeployConfig(
        model=chatty, name="a/b", endpoint_prefix="team/", api_key="secret", port=0, replicas=2, **limits
    )
    with running(config) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client


class Plain:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokens(self, prompt):
        text = (
            prompt
            if isinstance(prompt, str)
            else self.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        )
        return self.tokenizer(text, return_tensors="pt")["input_ids"]

    def __call__(self, prompt, count, seed=0, **options):
        torch.manual_seed(seed)
        ids = self.tokens(prompt)
        made = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
        return self.tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def plain(chatty):
    return Plain(chatty)


def figure(server, name):
    lines = call(server.url, "/metrics", headers=KEY)[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_chat_is_plain_transformers_whole_and_streamed(client, plain):
    asked = {"model": "a/b", "messages": CHAT, "max_tokens": 60, "temperature": 1.5, "seed": 3}
    expected, whole = (
        plain(CHAT, 60, 3, do_sample=True, temperature=1.5),
        client.chat.completions.create(**asked),
    )
    assert any(0x7F < ord(character) < 0xFFFD for character in expected)
    assert (whole.choices[0].message.content, whole.choices[0].message.role) == (expected, "assistant")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (plain.tokens(CHAT).shape[1], 60)

    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected and len(chunks) > 10
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    whole.usage.prompt_tokens_details = last.usage.prompt_tokens_details  # its replica may have the prompt by now
    assert last.usage == whole.usage


def test_completions_take_lists_tokens_stops_and_echo(client, plain):
    def texts(**asked):
        return [choice.text for choice in client.completions.create(model="a/b", **asked).choices]

    assert texts(prompt=["Oslo", "Bergen"], echo=True) == [one + plain(one, 16) for one in ("Oslo", "Bergen")]
    assert texts(prompt=plain.tokens("Oslo")[0].tolist(), temperature=0, best_of=1) == [plain("Oslo", 16)]
    sampled = texts(prompt="Oslo", n=3, seed=1, max_tokens=40)
    assert len({*sampled}) == 3 and sampled == texts(prompt="Oslo", n=3, seed=1, max_tokens=40)
    assert texts(prompt="Oslo", temperature=1) != texts(prompt="Oslo", temperature=1)

    stop = sampled[0][10:13]
    answer = client.completions.create(model="a/b", prompt="Oslo", temperature=1, seed=1, max_tokens=40, stop=[stop])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (sampled[0].partition(stop)[0], "stop")
    ended = client.completions.create(model="a/b", prompt="Oslo", logit_bias={"2": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_token_ids_are_returned_and_end_an_answer(client, plain):
    ids = plain.tokens(CHAT)
    prompt = ids[0].tolist()
    tokens = plain.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)[
        0, len(prompt) :
    ].tolist()
    end = next(place for place, token in enumerate(tokens) if place > 2 and token not in tokens[:place])
    expected, text = tokens[: end + 1], plain.tokenizer.decode(tokens[:end], skip_special_tokens=True)
    more = {"return_token_ids": True, "stop_token_ids": [tokens[end]], "ignore_eos": True}
    asked = {"model": "a/b", "max_tokens": 12, "extra_body": more}

    (choice,) = client.completions.create(prompt=prompt, **asked).choices
    assert (choice.prompt_token_ids, choice.token_ids, choice.text) == (prompt, expected, text)
    whole = client.chat.completions.create(messages=CHAT, **asked)
    (choice,) = whole.choices
    assert (whole.prompt_token_ids, choice.token_ids, choice.message.content) == (prompt, expected, text)
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("stop", len(expected))
    chunks = list(client.chat.completions.create(messages=CHAT, stream=True, **asked))
    assert [getattr(chunk, "prompt_token_ids", None) for chunk in chunks[:2]] == [prompt, None]
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
    response = client.responses.create(model="a/b", input=CHAT, max_output_tokens=12, extra_body=more)
    assert (response.prompt_token_ids, response.token_ids, response.output_text) == (prompt, expected, text)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_those_of_each_text_alone(client, plain, options):
    texts = ["A longer text. " * 150, "奥斯陆", "Another long one. " * 150]
    answer = client.embeddings.create(model="a/b", input=texts, **options)
    for text, item in zip(texts, answer.data, strict=True):
        mean = plain.model.model(plain.tokens(text)).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(item.embedding), mean / mean.norm(), atol=1e-5, rtol=1e-5)
    assert answer.usage.total_tokens == sum(plain.tokens(text).shape[1] for text in texts)


def test_models_health_and_metrics(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("a/b").id] == ["a/b"]
    assert server.url.endswith("/team/v1") and call(server.url, "/health") == (
        200,
        {"status": "ok", "replicas_ready": 2},
    )
    before = figure(server, 'oslo_tokens_total{kind="completion"}')
    client.completions.create(model="a/b", prompt="Oslo", max_tokens=3)
    assert figure(server, 'oslo_tokens_total{kind="completion"}') == before + 3


BAD = [
    ("completions", b"{", 400, "not valid JSON"),
    ("completions", b"[]", 400, "must be a JSON object"),
    ("completions", b"[" * 100_000, 400, "not valid JSON"),
    ("completions", b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
    ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature: "),
    ("completions", {}, 400, "prompt: Field required"),
    ("completions", {"prompt": ""}, 400, "at least one token"),
    ("completions", {"prompt": []}, 400, "at least one token"),
    ("completions", {"prompt": [1, 99999]}, 400, "each from 0 to"),
    ("completions", {"prompt": "a", "best_of": 2}, 400, "does not support best_of"),
    ("completions", {"prompt": "a", "stop": list("abcdefghijklmnopq")}, 400, "17 strings, and the limit is 16"),
    ("completions", {"prompt": "a", "max_tokens": 0}, 400, "unless echo"),
    ("completions", {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens: Input should be a valid integer"),
    ("completions", {"prompt": "a", "max_tokens": 4096}, 400, "exceed the context of 4096"),
    ("completions", {"prompt": "a" * 5000}, 400, "has 5000 tokens"),
    ("completions", {"prompt": "a" * 300_000}, 400, "has 300000 characters"),
    ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "keys of logit_bias"),
    ("completions", {"prompt": "a", "stop": [""]}, 400, "stop.0: "),
    ("completions", {"prompt": ["a"] * 7, "n": 2}, 400, "the limit is 12"),
    ("completions", {"prompt": "a", "model": "other"}, 404, "only the model 'a/b'"),
    ("chat/completions", {"messages": []}, 400, "messages: "),
    ("chat/completions", {"messages": CHAT, "tools": [{"type": "function"}]}, 400, "Each tool must be"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content.0.type"),
    ("completions", {"prompt": "a", "stop_token_ids": [-1]}, 400, "stop_token_ids must be tokens"),
    ("responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "stores nothing"),
    ("responses", {"input": "a" * 5000}, 400, "The input has 5"),
    ("responses", {"input": "a", "model": "other"}, 404, "only the model 'a/b'"),
    ("embeddings", {"input": "a", "dimensions": 8}, 400, "does not support dimensions"),
    ("nothing", {}, 404, "The API is at /team/v1"),
]


def test_a_bad_request_gets_an_error_in_openais_shape(server):
    for path, body, status, words in BAD:
        found, answer = call(server.url, path, body, KEY)
        assert (found, {*answer["error"]}) == (status, {"message", "type", "param", "code"}), answer
        assert words in answer["error"]["message"]


def test_the_key_and_the_size_are_checked_before_the_body_is_read(server):
    for path in ("models", "/metrics"):
        assert call(server.url, path)[0] == call(server.url, path, headers={"Authorization": "Bearer é"})[0] == 401
    promised = {"Content-Length": "500000"}
    for path in ("completions", "responses"):
        assert call(server.url, path, b"", promised)[0] == 401
        assert call(server.url, path, b"", promised | KEY)[0] == 413
        assert call(server.url, path, iter([b" " * 200_001] * 2), KEY)[0] == 413  # with no length given


def test_a_short_request_passes_long_ones_and_a_client_that_leaves_frees_its_place(server, client, plain):
    long = [send(server.url, "completions", ENDLESS | {"stream": bool(index % 2)}, KEY) for index in range(6)]
    wait_until(lambda: figure(server, "oslo_running") == 6)
    assert all(len(replica.active) >= 2 for replica in server.dispatcher.replicas)
    assert client.completions.create(model="a/b", prompt="Oslo").choices[0].text == plain("Oslo", 16)

    long += [send(server.url, "completions", ENDLESS | {"n": 7}, KEY) for _ in range(2)]
    wait_until(lambda: figure(server, "oslo_waiting") == 12 and figure(server, "oslo_running") == 8)
    with pytest.raises(openai.RateLimitError, match="queue of 12 is full"):
        client.completions.create(model="a/b", prompt="Oslo")

    for connection in long:
        connection.close()
    wait_until(lambda: figure(server, "oslo_waiting") == figure(server, "oslo_running") == 0)
    assert figure(server, 'oslo_requests_total{route="completions",status="499"}') == 8


@pytest.mark.slow
def test_500_requests_from_16_clients_with_a_worker_killed(server, client, plain):
    prompts = [f"Ship {number}" * (1 + number % 3) for number in range(10)]
    expected, outcomes = {prompt: plain(prompt, 6) for prompt in prompts}, []

    def kill_a_busy_worker():
        replica = server.dispatcher.replicas[0]
        wait_until(lambda: len(replica.active) > 1)
        os.kill(pid := replica.group.pids[0], signal.SIGKILL)
        return pid

    def request(number):
        draw = random.Random(number)
        if number % 10 == 0:
            path, body, status, _ = draw.choice(BAD)
            return outcomes.append("refused" if call(server.url, path, body, KEY)[0] == status else "wrong")
        prompt, streams = draw.choice(prompts), number % 3 == 0
        try:
            answer = client.completions.create(model="a/b", prompt=prompt, max_tokens=6, stream=streams)
            text = "".join(part.choices[0].text for part in (answer if streams else [answer]))
            outcomes.append("right" if text == expected[prompt] else "wrong")
        except openai.APIError as error:
            outcomes.append("told" if "Send the request again" in str(error) else repr(error))

    with ThreadPoolExecutor(16) as clients:
        requests = clients.map(request, range(500), timeout=300)
        wait_until(lambda: len(outcomes) > 100)
        killed = kill_a_busy_worker()
        list(requests)
    assert {*outcomes} <= {"right", "refused", "told"} and outcomes.count("refused") == 50 and len(outcomes) == 500
    assert outcomes.count("told") <= 4  # one replica's batch
    wait_until(lambda: figure(server, "oslo_replicas_ready") == 2)
    assert figure(server, "oslo_worker_restarts") == 1 and have_ended([killed])
