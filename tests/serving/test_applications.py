"""What applications and evaluation harnesses send, to a server with a small cache and an adapter."""

import json
import random
import select
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import openai
import peft
import pydantic
import pytest
import torch
from hypothesis import given, settings

from oslo.inference.request import PREFILL_TOKENS
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.serving import DeployConfig
from tests.serving import schemas
from tests.serving.test_responses import events_in
from tests.serving.test_server import CHAT, Plain, figure
from tests.support.chats import FOLDER, calling, result
from tests.support.serving import call, running, send, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
END = 2  # the tokenizer's end token
CACHE_TOKENS = 1600


class City(pydantic.BaseModel):
    name: Literal["Oslo", "Tromsø"]
    is_cold: bool


class Forecast(pydantic.BaseModel):
    cities: list[City] = pydantic.Field(min_length=1, max_length=2)
    degrees: int = pydantic.Field(ge=-40, le=40)
    note: str = pydantic.Field(max_length=6)


@pytest.fixture(scope="module")
def folder(chatty, tmp_path_factory):
    """The model, whose generation config has another end token than its tokenizer, and an adapter for it."""
    folder = tmp_path_factory.mktemp("applications")
    shutil.copytree(chatty, folder / "base")
    (folder / "base/generation_config.json").write_text('{"eos_token_id": 1}')
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(Plain(folder / "base").model, lora).save_pretrained(folder / "adapter")
    (folder / "adapter/generation_config.json").write_text('{"max_new_tokens": 20}')
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return Plain(folder / "base")


@pytest.fixture(scope="module")
def server(folder):
    values = {"name": "base", "adapters": {"tuned": folder / "adapter"}, "chat_template": FOLDER / "qwen2_5.jinja"}
    with running(DeployConfig(model=folder / "base", port=0, max_cache_tokens=CACHE_TOKENS, **values)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.slow
def test_the_request_of_lm_evaluation_harness_gets_the_prompts_logprobs(server, plain):
    prompts = [plain.tokens(text)[0].tolist() for text in ("Is 奥斯陆 cold? " * 20, "Oslo", "a")]
    asked = {"model": "base", "prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234}
    for _ in range(2):  # the second time, the prompts are in the cache
        choices = call(server.url, "completions", asked | {"echo": True})[1]["choices"]
        for prompt, choice in zip(prompts, choices, strict=True):
            expected = plain.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
            tokens, found = torch.tensor([*prompt[1:], expected[-1].argmax()]), choice["logprobs"]
            assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
            torch.testing.assert_close(
                torch.tensor(found["token_logprobs"][1:]), expected.gather(1, tokens[:, None])[:, 0]
            )
            torch.testing.assert_close(
                torch.tensor([max(top.values()) for top in found["top_logprobs"][1:]]), expected.amax(1)
            )
    alone = call(server.url, "completions", {"prompt": "a奥b", "max_tokens": 0, "logprobs": 0, "echo": True})[1]
    found = alone["choices"][0]["logprobs"]
    assert found["tokens"] == ["a", "bytes:\\xe5", "bytes:\\xa5", "bytes:\\xa5", "b"]
    assert (found["text_offset"], alone["choices"][0]["text"]) == ([0, 1, 1, 1, 2], "a奥b")


def test_chat_logprobs_are_the_models_own_whole_and_streamed(client, plain):
    asked = {"model": "base", "messages": CHAT, "max_tokens": 12, "temperature": 1.5, "seed": 3, "logprobs": True}
    asked["logit_bias"] = {"0": -100}  # a special token, which has a log-probability and no text
    whole = client.chat.completions.create(**asked, top_logprobs=3).choices[0]
    chunks = client.chat.completions.create(**asked, top_logprobs=3, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in whole.logprobs.content]
    assert bytes(byte for entry in streamed for byte in entry.bytes).decode(errors="replace") == whole.message.content

    template = (FOLDER / "qwen2_5.jinja").read_text()
    text = plain.tokenizer.apply_chat_template(CHAT, chat_template=template, tokenize=False, add_generation_prompt=True)
    expected = plain.model(plain.tokens(text)).logits[0, -1].log_softmax(-1).topk(3).values
    torch.testing.assert_close(torch.tensor([top.logprob for top in streamed[0].top_logprobs]), expected)


def test_a_chat_stops_at_the_tokenizers_end_token_and_takes_parameters_without_effect(client):
    asked = {"model": "base", "messages": CHAT, "max_tokens": 5, "logit_bias": {str(END): 100}}
    idle = {"metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k", "parallel_tool_calls": False}
    stopped = client.chat.completions.create(**asked, **idle)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)
    assert client.chat.completions.create(**asked, extra_body={"ignore_eos": True}).usage.completion_tokens == 5


def test_the_client_completes_a_tool_call_and_its_answer(client):
    tools = [openai.pydantic_function_tool(Forecast), openai.pydantic_function_tool(City)]
    asked = {"model": "base", "tools": tools[1:], "max_tokens": 250, "seed": 1, "temperature": 1}
    called = client.chat.completions.parse(messages=CHAT, tool_choice="required", **asked).choices[0]
    (made,) = called.message.tool_calls
    assert (called.finish_reason, called.message.content) == ("tool_calls", None)
    assert isinstance(made.function.parsed_arguments, City)

    output = {"role": "tool", "tool_call_id": made.id, "content": "Snow"}
    answer = client.chat.completions.create(messages=[*CHAT, called.message, output], **asked | {"max_tokens": 8})
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls

    named = {"tools": tools[:1], "tool_choice": {"type": "function", "function": {"name": "Forecast"}}}
    with client.chat.completions.stream(messages=CHAT, **asked | named) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(streamed.function.parsed_arguments, Forecast)


def test_the_client_streams_a_call_through_responses_and_sends_its_output_back(client):
    tool = {"type": "function", "name": "City", "parameters": City.model_json_schema(), "strict": True}
    tool["parameters"]["additionalProperties"] = False
    asked = {"model": "base", "instructions": "Be brief.", "tools": [tool], "temperature": 0}
    events = list(client.responses.create(input=CHAT, tool_choice="required", stream=True, **asked))
    (made,) = events[-1].response.output
    arguments = "".join(event.delta for event in events if event.type == "response.function_call_arguments.delta")
    assert (events[-1].type, made.name, made.arguments) == ("response.completed", "City", arguments)
    with client.responses.stream(input=CHAT, tool_choice={"type": "function", "name": "City"}, **asked) as stream:
        (again,) = stream.get_final_response().output
    assert City(**again.parsed_arguments) == City.model_validate_json(arguments)

    output = {"type": "function_call_output", "call_id": again.call_id, "output": "Snow"}
    answer = client.responses.create(input=[*CHAT, again, output], max_output_tokens=8, **asked)
    function = {"name": "City", "parameters": tool["parameters"]}
    messages = [{"role": "system", "content": "Be brief."}, *CHAT, calling("", arguments), result("Snow")]
    messages[2]["tool_calls"][0]["function"]["name"] = "City"
    tools = [{"type": "function", "function": function}]
    chat = client.chat.completions.create(model="base", messages=messages, tools=tools, max_tokens=8)
    assert (answer.status, answer.output_text) == ("incomplete", chat.choices[0].message.content)
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    first = events[-1].response.usage.input_tokens
    assert first - PAGE_TOKENS < answer.usage.input_tokens_details.cached_tokens < answer.usage.input_tokens


def test_responses_streams_an_object_of_a_schema_in_the_clients_types(server, client):
    asked = {"model": "base", "input": "Weather?", "temperature": 1}
    assert isinstance(client.responses.parse(text_format=Forecast, **asked).output_parsed, Forecast)
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"enum": ["Tromsø"]}}}
    events = events_in(call(server.url, "responses", asked | {"text": text, "stream": True, "top_logprobs": 2})[1])
    (part,) = events[-1].response.output[0].content
    assert bytes(byte for one in part.logprobs for byte in one.bytes).decode() == part.text
    assert json.loads(part.text) == "Tromsø"


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_every_sampled_answer_is_an_object_of_the_schema(client, count):
    def parsed(seed):
        asked = {"model": "base", "messages": CHAT, "response_format": Forecast, "temperature": 1.5, "seed": seed}
        return client.chat.completions.parse(**asked, extra_body={"top_k": 0}).choices[0].message.parsed

    with ThreadPoolExecutor(8) as clients:
        found = list(clients.map(parsed, range(count)))
    assert all(isinstance(one, Forecast) for one in found) and len(set(map(repr, found))) == count


def test_json_object_gives_an_object(client, plain):
    bias = {str(plain.tokenizer.convert_tokens_to_ids(mark)): 6 for mark in '"}'}
    asked = {"model": "base", "messages": CHAT, "response_format": {"type": "json_object"}, "logit_bias": bias}
    for choice in client.chat.completions.create(**asked, n=4, seed=0).choices:
        assert choice.finish_reason == "stop" and isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/absent"}, "not supported"),
        ({"enum": list(range(30_000))}, "the limit is 100000"),
        (schemas.chain(1000), "the limit is 128 levels"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"anyOf": [{"$ref": "#"}]}, "too complex or not supported"),
        (schemas.optional(2500), "2500 optional properties, and the limit is 1000"),
        (schemas.nested(400), "the limit is 128 levels"),
        ({"type": "string", "pattern": "a?" * 3000}, "6000 characters, and the limit is 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(server, schema, words):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for asked in (schemas.response_format(schema), {"tools": tools, "tool_choice": "required"}):
        began = time.monotonic()
        status, answer = call(server.url, "chat/completions", {"messages": CHAT, "max_tokens": 5, **asked})
        assert status == 400 and words in answer["error"]["message"] and time.monotonic() - began < 10


@pytest.mark.parametrize(
    "schema",
    [
        schemas.chain(60),
        schemas.nested(60),
        schemas.optional(1000),
        schemas.chain(40, names="ab"),  # which forces 2**40 values
        {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
        {"type": "string", "pattern": "^(" + "|".join(f"a{at}" for at in range(800)) + ")$"},
        {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    ],
    ids=["chain", "nested", "optional", "doubling", "repeats", "long pattern", "recursive"],
)
def test_a_schema_within_the_limits_is_followed(server, schema):
    asked = {"messages": CHAT, "max_tokens": 12, "n": 2, **schemas.response_format(schema)}
    status, answer = call(server.url, "chat/completions", asked)
    assert status == 200 and answer["choices"][0]["message"]["content"][0] in '{"['


def test_a_schema_that_ends_its_compiler_does_not_end_the_server(server):
    asked = {"messages": CHAT, **schemas.response_format(schemas.chain_by_anchors(1300))}
    status, answer = call(server.url, "chat/completions", asked)
    assert status == 400 and "too deep or too complex" in answer["error"]["message"]


def test_a_schema_that_fails_within_the_answer_is_the_requests_fault(server):
    properties = {"a": {"const": "a" * 80}, "b": {"$ref": "#/$defs/b"}}
    schema = {"properties": properties, "required": ["a", "b"], "$defs": {"b": {"anyOf": [{"$ref": "#/$defs/b"}]}}}
    asked = {"messages": CHAT, **schemas.response_format(schema | {"type": "object"})}
    status, answer = call(server.url, "chat/completions", asked)
    assert status == 400 and "could not be followed" in answer["error"]["message"]


def test_a_schema_makes_the_server_fetch_nothing(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asked = schemas.response_format({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"})
        assert call(server.url, "chat/completions", {"messages": CHAT, **asked})[0] == 400
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.slow
@settings(deadline=None, derandomize=True, max_examples=150)
@given(schemas.SCHEMAS)
def test_any_schema_gets_json_or_a_400(server, schema):
    asked = {"messages": CHAT, "max_tokens": 40, "temperature": 1, "seed": 0, **schemas.response_format(schema)}
    status, answer = call(server.url, "chat/completions", asked)
    assert status in (200, 400) and figure(server, "oslo_worker_restarts") == 0
    if status == 200 and answer["choices"][0]["finish_reason"] == "stop":
        json.loads(answer["choices"][0]["message"]["content"])


def test_the_text_of_a_special_token_is_a_stop_string(client, plain):
    token, text = 0, plain.tokenizer.decode([0])
    asked = {"model": "base", "max_tokens": 5, "logit_bias": {str(token): 100}}
    for create in (
        partial(client.completions.create, prompt="a"),
        partial(client.chat.completions.create, messages=CHAT),
    ):
        for stop, tokens, reason in ((text, 1, "stop"), (text * 2, 2, "stop"), (text + "!", 5, "length")):
            answer = create(**asked, stop=stop)
            (choice,) = answer.choices
            assert (answer.usage.completion_tokens, choice.finish_reason) == (tokens, reason)
            assert (choice.text if hasattr(choice, "text") else choice.message.content) == ""


def test_without_a_key_the_server_answers_only_to_a_local_name(server):
    assert call(server.url, "/metrics", headers={"Host": "example.com:8000"})[0] == 403
    assert call(server.url, "/metrics", headers={"Host": "localhost:8000"})[0] == 200


def test_model_picks_an_adapter(client, folder, plain):
    tuned = Plain(folder / "base")
    tuned.model = peft.PeftModel.from_pretrained(tuned.model, folder / "adapter")
    assert [model.id for model in client.models.list()] == ["base", "tuned"] and tuned("Oslo", 16) != plain("Oslo", 16)
    for name, reference, count in (("tuned", tuned, 20), ("base", plain, 16)):
        answer = client.completions.create(model=name, prompt="Oslo")
        assert (answer.model, answer.choices[0].text) == (name, reference("Oslo", count))
        mean = reference.model.get_decoder()(plain.tokens("Oslo")).last_hidden_state[0].mean(0)
        vector = client.embeddings.create(model=name, input="Oslo").data[0].embedding
        torch.testing.assert_close(torch.tensor(vector), mean / mean.norm())


def test_a_short_request_passes_one_with_more_answers_than_places(server, client, plain):
    many = send(server.url, "completions", {"prompt": "a", "n": 64, "max_tokens": 1500, "ignore_eos": True})
    wait_until(lambda: figure(server, "oslo_running") > 1)
    assert client.completions.create(model="base", prompt="Oslo", max_tokens=3).choices[0].text == plain("Oslo", 3)
    assert figure(server, "oslo_running") + figure(server, "oslo_waiting") >= 63
    many.close()
    wait_until(lambda: figure(server, "oslo_cache_free_tokens") == CACHE_TOKENS)
    with pytest.raises(openai.BadRequestError, match=f"exceed the context of {CACHE_TOKENS}"):
        client.completions.create(model="base", prompt="a", max_tokens=CACHE_TOKENS)


def test_a_prompt_that_is_read_in_several_steps_gets_the_answer_of_generate(client, plain):
    prompt = "Tromsø is north of Bergen. " * 22
    assert plain.tokens(prompt).shape[1] > 2 * PREFILL_TOKENS + 32
    assert client.completions.create(model="base", prompt=prompt).choices[0].text == plain(prompt, 16)


def test_min_p_is_that_of_generate(client, plain):
    asked = {"model": "base", "prompt": "Oslo", "temperature": 1.5, "seed": 4, "logit_bias": {"1": -100}}
    options = {"do_sample": True, "temperature": 1.5, "suppress_tokens": [1]}
    found = client.completions.create(**asked, extra_body={"min_p": 0.6}).choices[0].text
    assert found == plain("Oslo", 16, 4, min_p=0.6, **options) != plain("Oslo", 16, 4, **options)


def test_the_prompt_of_many_answers_and_of_an_earlier_turn_is_read_once(server, client):
    def reused_by(**asked):
        before = figure(server, "oslo_reused_tokens")
        client.completions.create(model="base", max_tokens=2, **asked)
        return figure(server, "oslo_reused_tokens") - before

    prompt = random.Random(0).choices(range(3, 259), k=1000)
    whole_pages = 1000 - 1000 % PAGE_TOKENS
    assert reused_by(prompt=prompt, n=16) == 15 * 999  # each reads the last token, whose logits it needs
    assert reused_by(prompt=[*prompt, 5, 6, 7]) == whole_pages


def test_only_requests_with_the_same_cache_key_share_a_prefix(server):
    reused = []
    for key in ("ann", "bob", None, "", "ann", None):
        before = figure(server, "oslo_reused_tokens")
        asked = {"prompt": "A secret. " * 5, "max_tokens": 1, "prompt_cache_key": key}
        usage = call(server.url, "completions", asked)[1]["usage"]
        reused.append(figure(server, "oslo_reused_tokens") - before)
        assert usage["prompt_tokens_details"] == {"cached_tokens": reused[-1]}
    assert reused == [0, 0, 0, 0, 49, 49]
