"""Reasoning and tool calls are read back from the text that real chat templates write for them."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from oslo.serving import protocol
from oslo.serving.answer import Answer, Delta
from oslo.serving.chat import ChatFormat
from oslo.serving.errors import ApiError
from oslo.serving.replies import ChatReply, usage
from oslo.serving.request import Output
from oslo.serving.text import StopStrings, TokenDecoder
from tests.support.chats import TOOLS, assistant, tokenizer_with, user

JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n</function>\n</tool_call>"
KEYED_CALL = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Tromsø</arg_value>\n</tool_call>"
BARE_CALL = '{"name": "weather", "parameters": {"city": "Tromsø"}}'


def prompt_for(tokenizer, **body):
    request = protocol.ChatRequest.parse(json.dumps({"messages": [user("Weather?")], **body}).encode())
    return ChatFormat(tokenizer).prompt(request)


def deltas_from(tokenizer, text, reason="stop", stops_at_call=False, **body):
    """The answer's pieces, if the model writes this text token by token."""
    parser = prompt_for(tokenizer, **body).new_parser(body.get("tools", []))
    answer = Answer(TokenDecoder(tokenizer, ()), StopStrings([]), parser, stops_at_call)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    for place, token in enumerate(tokens, 1):
        delta = answer.add(Output(0, token, reason if place == len(tokens) else None))
        yield delta
        if delta.finish_reason:
            return


def answer_from(*args, **kwargs):
    whole = Delta()
    for delta in deltas_from(*args, **kwargs):
        whole.extend(delta)
    return whole


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content", "calls"),
    [
        ("qwen2_5", f"One moment.\n{JSON_CALL}\n{JSON_CALL}", "", "One moment.", 2),
        ("qwen3", f"<think>\nIt may snow.\n</think>\n\n{JSON_CALL}", "It may snow.", "", 1),
        ("qwen3_5_think", f"It may snow.\n</think>\n\nOne moment.\n\n{XML_CALL}", "It may snow.", "One moment.", 1),
        ("glm4moe", f"<think>It may snow.</think>\n{KEYED_CALL}", "It may snow.", "", 1),
        ("llama3_1", BARE_CALL, "", "", 1),
        ("qwen3", " a < b,  and\n\n{c} \n", "", " a < b,  and\n\n{c} \n", 0),
    ],
)
def test_an_answer_is_split_into_reasoning_content_and_calls(template, text, reasoning, content, calls):
    found = answer_from(tokenizer_with(template), text, tools=TOOLS)
    assert (found.reasoning, found.text, found.finish_reason) == (reasoning, content, "tool_calls" if calls else "stop")
    assert [(call.name, call.arguments) for call in found.tool_calls] == [("weather", '{"city": "Tromsø"}')] * calls
    assert len({call.id for call in found.tool_calls}) == calls


def test_the_openai_client_reads_the_same_reasoning_and_calls_whole_and_streamed():
    tokenizer = tokenizer_with("qwen3")
    text = f"<think>\nIt may snow.\n</think>\n\nOne moment.\n{JSON_CALL}\n{JSON_CALL}"
    whole = ChatReply("a", None).whole([answer_from(tokenizer, text, tools=TOOLS)], usage(1, 1))
    reply, stream = ChatReply("a", None), ChatCompletionStreamState()
    for delta in deltas_from(tokenizer, text, tools=TOOLS):
        stream.handle_chunk(ChatCompletionChunk.model_validate_json(reply.chunk(0, delta).removeprefix("data: ")))
    for completion in (ChatCompletion.model_validate(whole), stream.get_final_completion()):
        (choice,) = completion.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("It may snow.", "One moment.")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weather", '{"city": "Tromsø"}')] * 2, "tool_calls")


@pytest.mark.parametrize("text", ["So. " + JSON_CALL[:-20], JSON_CALL.replace("}}", "}") + " Done.", "<tool_call>3"])
def test_a_call_that_cannot_be_parsed_is_left_as_content(text):
    found = answer_from(tokenizer_with("qwen2_5"), text, "length", tools=TOOLS)
    assert (found.text, found.tool_calls, found.finish_reason) == (text, [], "length")


def test_calls_are_parsed_only_as_far_as_they_are_asked_for():
    tokenizer = tokenizer_with("qwen3")
    assert answer_from(tokenizer, JSON_CALL, tools=TOOLS, tool_choice="none").text == JSON_CALL
    assert len(answer_from(tokenizer, JSON_CALL * 2, stops_at_call=True, tools=TOOLS).tool_calls) == 1
    with pytest.raises(ApiError, match="does not know how this model writes tool calls"):
        prompt_for(tokenizer_with("gptoss"), tools=TOOLS)


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = tokenizer_with("qwen2_5")
    call = {"open": "[[", "close": "]]", "content": "json", "transform": {"function": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    found = answer_from(tokenizer, '((Hm.)) Wait. [[{"name": "weather", "arguments": {}}]]', tools=TOOLS)
    assert (found.reasoning, found.text, [call.name for call in found.tool_calls]) == ("Hm.", "Wait.", ["weather"])


def test_the_prompt_is_that_of_apply_chat_template():
    tokenizer, messages = tokenizer_with("qwen3"), [user("Weather?"), assistant("It is")]
    continued = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert prompt_for(tokenizer, messages=messages, continue_final_message=True).text == continued
    assert answer_from(tokenizer, " cold.", messages=messages, continue_final_message=True).text == " cold."
    brief = tokenizer.apply_chat_template(
        messages[:1], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert prompt_for(tokenizer, chat_template_kwargs={"enable_thinking": False}).text == brief
    assert prompt_for(tokenizer).text != brief
