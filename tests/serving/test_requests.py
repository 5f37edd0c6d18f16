"""What becomes of a request before it reaches the queue: all that asks for nothing passes, and no body costs much."""

import asyncio
import json
import threading
import time
import tracemalloc
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import EmbeddingCreateParams, completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from oslo.serving import DeployConfig, inputs, lanes, protocol
from oslo.serving.errors import ApiError
from oslo.serving.responses_protocol import ResponsesRequest, with_own_names
from oslo.serving.served import Served
from tests.serving import schemas
from tests.serving.test_messages import prompt_for
from tests.support.chats import FOLDER, TOOLS, assistant, calling, result, tokenizer_with, user
from tests.support.tiers import slow_except

HELLO = [user("Hello")]
TEXT = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
FUNCTION = {"name": "weather", "arguments": "{}"}
# For each field of the openai client's types, values that ask for nothing. Null passes for any, too.
_SHARED = {
    "model": [None],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "max_tokens": [None],
    "n": [1],
    "seed": [-1, 2**70],
    "stop": [[]],
    "stream": [False],
    "stream_options": [{"include_obfuscation": True, "include_usage": False}],
    "temperature": [1],
    "top_p": [1],
    "user": ["ann"],
}
COMPLETION = _SHARED | {"prompt": ["Hello"], "best_of": [1], "echo": [False], "logprobs": [None], "suffix": [""]}
CHAT = _SHARED | {
    "messages": [[user([TEXT])]],
    "audio": [None],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logprobs": [False],
    "max_completion_tokens": [None],
    "metadata": [{"a": "b"}],
    "modalities": [["text"]],
    "moderation": [None],
    "parallel_tool_calls": [True, False],
    "prediction": [{"type": "content", "content": "Hi"}],
    "prompt_cache_key": ["ann"],
    "prompt_cache_options": [{"mode": "implicit", "ttl": "30m"}],
    "prompt_cache_retention": ["24h"],
    "reasoning_effort": ["none", "medium"],
    "response_format": [{"type": "text"}],
    "safety_identifier": ["ann"],
    "service_tier": ["auto", "flex"],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [None],
}
EMBEDDING = {"model": [None], "input": ["Hello"], "dimensions": [36], "encoding_format": ["float"], "user": ["ann"]}
PART = TEXT | {"type": "input_text"}
RESPONSE = {name: _SHARED[name] for name in ("model", "stream", "temperature", "top_p", "user")}
RESPONSE |= {
    name: CHAT[name] for name in ("metadata", "moderation", "parallel_tool_calls", "prompt_cache_key", "store")
}
RESPONSE |= {name: CHAT[name] for name in ("prompt_cache_retention", "safety_identifier", "service_tier", "tools")}
RESPONSE |= {
    "input": [[user([PART])], "Hello", [{"type": "message", "status": "completed", **user("Hello")}]],
    "access_programs": [{"cyber": "standard"}],
    "background": [False],
    "background_options": [{"completion_window": "soonest"}],
    "context_management": [[]],
    "conversation": [None],
    "image": [{"context_compression": "auto"}],
    "include": [[], ["reasoning.encrypted_content"]],
    "instructions": [""],
    "max_output_tokens": [None],
    "max_tool_calls": [3],
    "previous_response_id": [None],
    "prompt": [None],
    "prompt_cache_options": [{"mode": "implicit", "ttl": "30m", "prewarm": False}],
    "reasoning": [{"effort": "medium", "summary": "auto", "context": "auto", "mode": "standard"}, {"effort": "none"}],
    "storage_routing": [{"routing_key": "a"}],
    "stream_options": [{"include_obfuscation": False}],
    "text": [{"format": {"type": "text"}, "verbosity": "medium"}, {}],
    "tool_choice": ["none", "auto"],
    "top_logprobs": [0],
    "truncation": ["disabled", "auto"],
}
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"], "strict": False}]
ITEMS = [
    user([PART]),
    {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "id": "msg_1", **assistant([{"type": "output_text", "text": "Wait.", "annotations": []}])},
    {"type": "function_call", "call_id": "call12345", **FUNCTION},
    {"type": "function_call_output", "call_id": "call12345", "output": "Snow"},
]
MESSAGES = [
    {"role": "developer", "content": [TEXT], "name": "ann"},
    {"role": "system", "content": "Be brief.", "name": "ann"},
    user("Weather?") | {"name": "ann"},
    assistant(None, refusal="I will not.", audio=None, name="bot"),
    assistant([{"type": "refusal", "refusal": "Never."}]),
    assistant(None),
    calling(None, "{}"),
    {"role": "tool", "content": [TEXT], "tool_call_id": "call12345"},
    assistant(None, function_call=FUNCTION),
    {"role": "function", "content": None, "name": "weather"},
]


@pytest.fixture(scope="module")
def served(chatty):
    return Served(DeployConfig(model=chatty, chat_template=FOLDER / "qwen2_5.jinja"))


def prepared(served, body):
    """The work for the replicas, by the route that takes such a body."""
    text = json.dumps(body).encode()
    if "instructions" in body:
        with with_own_names():
            return inputs.response(served, ResponsesRequest.parse(text))
    if "prompt" in body:
        return inputs.completion(served, protocol.CompletionRequest.parse(text))
    if "input" in body:
        return inputs.embeddings(served, protocol.EmbeddingRequest.parse(text))
    return inputs.chat(served, protocol.ChatRequest.parse(text))


@pytest.mark.parametrize(
    ("kind", "values", "main"),
    [
        (chat_params.CompletionCreateParamsNonStreaming, CHAT, "messages"),
        (completion_create_params.CompletionCreateParamsNonStreaming, COMPLETION, "prompt"),
        (EmbeddingCreateParams, EMBEDDING, "input"),
        (response_create_params.ResponseCreateParamsNonStreaming, RESPONSE, "input"),
    ],
    ids=["chat", "completions", "embeddings", "responses"],
)
def test_each_field_of_the_openai_client_passes_where_it_asks_for_nothing(served, kind, values, main):
    def prompt_of(body):
        work = prepared(served, {name: values[name][0] for name in {main, "instructions"} & values.keys()} | body)
        return work[0][1].rows if values is EMBEDDING else work.choices[0][0].prompt

    assert get_type_hints(kind).keys() == values.keys()
    for name, own in values.items():
        for value in own if name == main else [*own, None]:
            assert prompt_of({name: value}) == prompt_of({})


def test_each_field_of_each_kind_of_message_passes(served):
    (union,) = get_args(get_type_hints(chat_params.CompletionCreateParamsBase)["messages"])
    for kind in filter(is_typeddict, get_args(union)):
        fields = get_type_hints(kind)
        assert fields.keys() == {key for one in MESSAGES if one["role"] in get_args(fields["role"]) for key in one}
    prompt = prepared(served, {"messages": MESSAGES}).choices[0][0].prompt
    assert all(words in served.tokenizer.decode(prompt) for words in ("I will not.", "Never."))


@pytest.mark.parametrize(
    "asked",
    [{"verbosity": "low"}, {"reasoning_effort": "high"}, {"functions": [FUNCTION]}, {"web_search_options": {}}],
    ids=str,
)
def test_what_asks_for_something_that_the_server_lacks_is_refused(served, asked):
    with pytest.raises(ApiError, match=min(asked)):
        prepared(served, {"messages": HELLO} | asked)


def test_no_reasoning_effort_turns_reasoning_off_or_is_refused():
    qwen = tokenizer_with("qwen3")
    brief = qwen.apply_chat_template(
        [user("Weather?")], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert prompt_for(qwen, reasoning_effort="none").text == brief
    with pytest.raises(ApiError, match="no way to turn its reasoning off"):
        prompt_for(tokenizer_with("deepseek_r1_distill"), reasoning_effort="none")


def test_allowed_tools_narrow_the_choice():
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    grammar = prompt_for(tokenizer_with("qwen3"), tools=[*TOOLS, other], tool_choice=choice).grammar
    assert "other" in grammar and "weather" not in grammar


def tool_with(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


LARGE = {
    "zeros for messages": (lambda: {"messages": [0] * 690_000}, "the limit is 200000"),
    "messages": (lambda: {"messages": [{}] * 100_000}, "100000 items, and the limit is 4096"),
    "zeros for items": (lambda: {"input": [0] * 690_000, "instructions": ""}, "the limit is 200000"),
    "items": (lambda: {"input": [{}] * 100_000, "instructions": ""}, "100000 items, and the limit is 4096"),
    "wrong parts": (lambda: {"messages": [user([0] * 1000)] * 150}, "messages.0.content"),
    "unknown keys": (lambda: {"messages": HELLO, **dict.fromkeys(map(str, range(100_000)), 1)}, "not support 0"),
    "biases": (lambda: {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(100_000)), "")}, "limit is 1024"),
    "wrong tokens": (lambda: {"prompt": [0.5] * 400_000}, "prompt"),
    "tokens": (lambda: {"prompt": [0] * 690_000}, "room for 4095"),
    "logprobs": (lambda: {"prompt": [5] * 4000, "n": 128, "echo": True, "logprobs": 20}, "the limit is 2097152"),
    "deep tool": (lambda: {"messages": HELLO, "tools": tool_with(schemas.nested(400))}, "the limit is 128 levels"),
    "deep arguments": (lambda: {"messages": [calling("", '{"a":' * 900 + "1" + "}" * 900)]}, "128 levels"),
    "Python for arguments": (lambda: {"messages": [calling("", "{'a': [" + "0," * 900_000 + "]}")]}, "not valid JSON"),
    "half a character": (lambda: {"messages": [calling("", '{"a": "\\ud800"}')]}, "not valid JSON"),
    "variables": (lambda: {"messages": HELLO * 4000, "chat_template_kwargs": {"eos_token": "a" * 10**6}}, "too long"),
}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    "name", slow_except(LARGE.keys() - {"tokens", "wrong tokens", "unknown keys", "biases"}, LARGE)
)
def test_a_body_beyond_the_limits_gets_a_cheap_400(served, name):
    make, words = LARGE[name]
    body = make()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=words) as refusal:
            prepared(served, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal.value.status == 400 and peak < 100 * 2**20


def places_in(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


CHOICE = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}
SOUND = [
    *({name: own[0] for name, own in values.items()} for values in (CHAT, COMPLETION, EMBEDDING, RESPONSE)),
    {"input": ITEMS, "instructions": "Hi", "tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "weather"}},
    {"input": "Hi", "instructions": "", "text": {"format": {"type": "json_schema", "schema": schemas.chain(2)}}},
    {"messages": [*HELLO, calling("", "{}"), result("Snow")], "tools": TOOLS, "chat_template_kwargs": {"a": 1}},
    {"messages": MESSAGES, "tools": TOOLS, "tool_choice": CHOICE},
    {"messages": [*HELLO, assistant("It")], "continue_final_message": True},
    {"messages": HELLO, **schemas.response_format(schemas.chain(2))},
]


@pytest.mark.parametrize("examples", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_any_change_to_a_request_gives_work_or_a_400(served, examples):
    @settings(deadline=None, derandomize=True, max_examples=examples)
    @given(st.sampled_from(SOUND), st.data())
    def check(sound, data):
        body = json.loads(json.dumps(sound))
        for _ in range(data.draw(st.integers(1, 2))):
            places = list(places_in(body))
            container, key = places[data.draw(st.integers(0, len(places) - 1))]
            container[key] = data.draw(schemas.JSON | schemas.SCHEMAS)
        began = time.thread_time()
        try:
            prepared(served, body)
        except ApiError as error:
            assert error.status in (400, 404)
        assert time.thread_time() - began < 2

    check()


def test_a_large_request_holds_up_no_ordinary_one_and_has_a_deadline(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_SECONDS", 0.1)
    long_chat = [*HELLO, *[calling("", "{}"), result("Snow")] * 2000]  # for a template of quadratic time
    tokenizer, may_start = tokenizer_with("gemma4"), threading.Event()

    def render():
        may_start.wait()
        return prompt_for(tokenizer, messages=long_chat)

    async def both():
        own = lanes.Lanes(4)
        large = asyncio.create_task(own.prepare(True, render))
        await own.prepare(False, may_start.set)
        with pytest.raises(ApiError, match="takes too long to prepare"):
            await large

    asyncio.run(both())
