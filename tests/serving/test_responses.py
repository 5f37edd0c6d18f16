"""/v1/responses without a model: its requests come to a chat's, and its replies have the openai package's types."""

import json

import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from oslo.inference.request import Logprob, Output
from oslo.serving import DeployConfig
from oslo.serving.errors import ApiError
from oslo.serving.replies import Usage
from oslo.serving.served import Served
from tests.serving import schemas
from tests.serving.test_messages import JSON_CALL
from tests.serving.test_requests import FLAT_TOOLS, ITEMS, PART, prepared
from tests.support.chats import FOLDER, TOOLS, assistant, calling, result, user

EVENT = TypeAdapter(ResponseStreamEvent)
CHOICE = {"type": "function", "name": "weather"}
SCHEMA = {"format": {"type": "json_schema", "name": "a", "schema": schemas.nested(2), "strict": True}}
TEXT_EVENTS = [
    "output_item.added",
    "content_part.added",
    "{}.delta",
    "{}.done",
    "content_part.done",
    "output_item.done",
]
CALL_EVENTS = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]


@pytest.fixture(scope="module")
def served(chatty):
    return Served(DeployConfig(model=chatty, chat_template=FOLDER / "qwen3.jinja"))


def generation_for(served, **body):
    return prepared(served, {"input": "Weather?", "instructions": None} | body)


def events_in(stream):
    """Each has exactly the fields of its type, its place as its number, and passes through the client's own state."""
    state, events = ResponseStreamState(input_tools=omit, text_format=omit), []
    for number, text in enumerate(stream.removesuffix("\n\n").split("\n\n")):
        name, data = text.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "), strict=True, extra="forbid")
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        state.handle_event(event)
        events.append(event)
    return events


def replies_to(served, text, reason="stop", /, **body):
    """The events and the whole response, if the model writes this text."""
    streamed, collected = (generation_for(served, **body) for _ in range(2))
    ((request, answer),) = streamed.choices
    tokens = served.tokenizer.encode(text, add_special_tokens=False) + [2] * (reason == "stop")
    stream = ""
    for place, token in enumerate(tokens, 1):
        logprob = None if request.top_logprobs is None else Logprob(token, -0.5, [(token, -0.5)])
        delta = answer.add(Output(0, token, reason if place == len(tokens) else None, logprob))
        stream += streamed.reply.chunk(0, delta)
        collected.reply.collect(0, delta)
    usage = Usage(len(request.prompt), answer.tokens, 0, answer.reasoning_tokens)
    whole = Response.model_validate_json(json.dumps(collected.reply.whole(usage)), strict=True, extra="forbid")
    return events_in(stream + streamed.reply.ending(usage)), whole


def without_ids(response):
    items = {"__all__": {"id", "call_id"}}
    return response.model_dump(exclude={"id": True, "created_at": True, "completed_at": True, "output": items})


def test_reasoning_text_and_calls_are_items_whole_and_streamed(served):
    text = f"<think>\nIt may snow.\n</think>\n\nOne moment.\n{JSON_CALL}\n{JSON_CALL}"
    events, whole = replies_to(served, text, tools=FLAT_TOOLS, top_logprobs=1, metadata={"a": "b"})
    reasoning, message, *calls = whole.output
    assert (whole.status, reasoning.content[0].text, whole.output_text) == ("completed", "It may snow.", "One moment.")
    assert [(call.name, call.arguments) for call in calls] == [("weather", '{"city": "Tromsø"}')] * 2
    assert "".join(one.token for one in message.content[0].logprobs).endswith("\n\nOne moment.")
    assert whole.usage.output_tokens_details.reasoning_tokens == len("<think>\nIt may snow.")
    assert (whole.metadata, whole.tools[0].name) == ({"a": "b"}, "weather")

    kinds = [event.type.removeprefix("response.") for event in events]
    of_texts = [kind.format(part) for part in ("reasoning_text", "output_text") for kind in TEXT_EVENTS]
    expected = ["created", "in_progress", *of_texts, *CALL_EVENTS * 2, "completed"]
    assert [kind for kind, after in zip(kinds, [*kinds[1:], None], strict=True) if kind != after] == expected
    final = events[-1].response
    assert without_ids(final) == without_ids(whole) and events[0].response.output == []
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {item.id}
        assert "".join(event.delta for event in deltas) == (item.arguments if index > 1 else item.content[0].text)


@pytest.mark.parametrize(
    ("text", "reason", "items"),
    [
        ("<think>\nIt may", "length", [("reasoning", "incomplete")]),
        ("<think>Hm.</think>Cold", "length", [("reasoning", "completed"), ("message", "incomplete")]),
        (JSON_CALL[:-20], "length", [("message", "incomplete")]),
        ("", "stop", [("message", "completed")]),
    ],
    ids=["in reasoning", "in text", "in a call", "empty"],
)
def test_an_answer_that_is_cut_is_incomplete(served, text, reason, items):
    events, whole = replies_to(served, text, reason, tools=FLAT_TOOLS)
    assert [(item.type, item.status) for item in whole.output] == items
    assert (whole.status, events[-1].type) == (items[-1][1], f"response.{items[-1][1]}")
    assert (whole.incomplete_details and whole.incomplete_details.reason) == {"length": "max_output_tokens"}.get(reason)


def test_a_stream_that_fails_says_so_and_keeps_its_text(served):
    generation = generation_for(served, text=SCHEMA)
    delta = generation.choices[0][1].add(Output(0, served.tokenizer.convert_tokens_to_ids("{")))
    failure = ApiError("A worker has ended.", status=503, code="worker_failed")
    *_, error, failed = events_in(generation.reply.chunk(0, delta) + generation.reply.failure(failure))
    assert (error.type, error.code, failed.type) == ("error", "worker_failed", "response.failed")
    assert (failed.response.error.message, failed.response.output_text) == ("A worker has ended.", "{")


@pytest.mark.parametrize(
    ("asked", "chat"),
    [
        (
            {"input": [{"role": "developer", "content": "In English."}, *ITEMS], "instructions": "Be brief."},
            {
                "messages": [
                    {"role": "system", "content": "Be brief.\n\nIn English."},
                    user("Hello"),
                    calling("Wait.", "{}", reasoning_content="Hm."),
                    result("Snow"),
                ]
            },
        ),
        (
            {
                "input": [
                    user("a"),
                    assistant("b"),
                    assistant([{"type": "refusal", "refusal": "No."}]),
                    user([PART] * 2),
                ]
            },
            {"messages": [user("a"), assistant("b"), assistant("No."), user("Hello\nHello")]},
        ),
        ({"tools": FLAT_TOOLS, "tool_choice": CHOICE}, {"tools": TOOLS, "tool_choice": "required"}),
        (
            {
                "tools": [*FLAT_TOOLS, CHOICE | {"name": "other"}],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CHOICE]},
            },
            {"tools": TOOLS},
        ),
        ({"text": SCHEMA, "max_output_tokens": 5}, {"max_tokens": 5, **schemas.response_format(schemas.nested(2))}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"reasoning": {"effort": "none"}, "top_p": 0.5}, {"reasoning_effort": "none", "top_p": 0.5}),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
    ],
    ids=["items", "messages", "forced", "allowed", "schema", "object", "effort", "logprobs"],
)
def test_a_request_gives_the_model_what_its_chat_does(served, asked, chat):
    expected = prepared(served, {"messages": [user("Weather?")], "seed": 1} | chat).choices[0][0]
    assert generation_for(served, seed=1, **asked).choices[0][0] == expected
    assert replies_to(served, "{", "length", **asked)[1].status == "incomplete"  # whose settings have the right types


REFUSED = [
    *(({name: "id_1"}, name, "stores nothing") for name in ("previous_response_id", "conversation", "prompt")),
    *(({name: True}, name, "stores nothing") for name in ("store", "background")),
    ({"input": [{"id": "msg_1"}]}, "input", "stores no items"),
    ({"input": ITEMS[-1:]}, "input", "send the call too"),
    ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input", "one of the types"),
    ({"input": [user([{"type": "input_image"}])]}, "input.0.message.content.0.type", "input_text"),
    ({"input": [ITEMS[3] | {"arguments": "{"}]}, "input", "not valid JSON"),
    ({"input": []}, "input", "Give input or instructions"),
    ({"tools": [{"type": "web_search"}]}, "tools", "no web_search tool"),
    ({"tool_choice": CHOICE}, "tool_choice", "not among the tools"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "tool_choice: Input"),
    ({"tools": FLAT_TOOLS, "text": SCHEMA}, "text.format", "text.format would rule out"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "has a schema"),
    ({"text": {"format": {"type": "json_schema", "schema": schemas.chain(1000)}}}, "text.format", "128 levels"),
    ({"text": {"verbosity": "low"}}, "text.verbosity", "does not support"),
    ({"reasoning": {"effort": "high"}}, "reasoning.effort", "template has no reasoning"),
    ({"max_output_tokens": 4096}, "max_output_tokens", "exceed the context"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "does not support"),
    ({"n": 2}, "n", "does not support"),
]


def test_what_needs_stored_state_or_a_hosted_tool_is_refused_by_its_own_name(served):
    for body, param, words in REFUSED:
        with pytest.raises(ApiError, match=words) as refusal:
            generation_for(served, **body)
        assert (refusal.value.status, refusal.value.param) == (400, param)
