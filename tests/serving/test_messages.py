"""Reasoning and tool calls are read back from the text that real chat templates write for them."""

import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from oslo.data.chat_template import ChatTemplate, TemplateRefusal
from oslo.inference.request import Output
from oslo.serving import protocol
from oslo.serving.answer import AnswerWriter, Delta
from oslo.serving.chat import ChatFormat
from oslo.serving.errors import ApiError
from oslo.serving.replies import ChatReply, Usage
from oslo.serving.text import StopStrings, TokenDecoder
from tests.support.chats import TEMPLATES, TOOLS, assistant, calling, tokenizer_with, user

JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n</function>\n</tool_call>"
KEYED_CALL = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Tromsø</arg_value>\n</tool_call>"
BARE_CALL = '{"name": "weather", "parameters": {"city": "Tromsø"}}'
ANALYSIS = "<|channel|>analysis<|message|>It may snow.<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Tromsø"}<|call|>'
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Tromsø<|"|>}<tool_call|>'
MISTRAL_CALL = '[TOOL_CALLS]weather[ARGS]{"city": "Tromsø"}'
LISTED_CALL = "<|tool_call_start|>[weather(city='Tromsø')]<|tool_call_end|>"
CALLS = {
    "qwen2_5": JSON_CALL,
    "qwen3_5_nothink": XML_CALL,
    "glm4moe": KEYED_CALL,
    "llama3_1": BARE_CALL,
    "gptoss": HARMONY_CALL,
    "gemma4": GEMMA_CALL,
    "mistral_medium_3_5": MISTRAL_CALL + "</s>",
    "lfm2_2_5": LISTED_CALL,
}
# Pieces of all formats, from which a text that is nearly a call is likely.
PIECES = sorted({piece for call in CALLS.values() for piece in re.findall(r"<[^<>]*>|\[\w+\]|\w+|.", call, re.DOTALL)})


def prompt_for(tokenizer, **body):
    request = protocol.ChatRequest.parse(json.dumps({"messages": [user("Weather?")], **body}).encode())
    return ChatFormat(tokenizer).prompt(request)


def deltas_from(tokenizer, text, reason="stop", stops_at_call=False, **body):
    """The answer's pieces, if the model writes this text token by token."""
    parser = prompt_for(tokenizer, **body).new_parser(body.get("tools", []))
    answer = AnswerWriter(TokenDecoder(tokenizer, ()), StopStrings(body.get("stop", [])), parser, stops_at_call)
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
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Cold.", "It may snow.", "Cold.", 0),
        ("gptoss", ANALYSIS + HARMONY_CALL.removesuffix("<|call|>"), "It may snow.", "", 1),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}", "", "Wait.", 1),
        ("gemma4", f"<|channel>thought\nIt may snow.\n<channel|>{GEMMA_CALL * 2}", "It may snow.", "", 2),
        ("mistral_medium_3_5", f"[THINK]It may snow.[/THINK]Wait.{MISTRAL_CALL * 2}", "It may snow.", "Wait.", 2),
        ("lfm2_2_5", LISTED_CALL, "", "", 1),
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
    collected, reply = (ChatReply("a", protocol.GenerationRequest(), None, []) for _ in range(2))
    stream = ChatCompletionStreamState()
    for delta in deltas_from(tokenizer, text, tools=TOOLS):
        collected.collect(0, delta)
        stream.handle_chunk(ChatCompletionChunk.model_validate_json(reply.chunk(0, delta).removeprefix("data: ")))
    for completion in (ChatCompletion.model_validate(collected.whole(Usage(1, 1))), stream.get_final_completion()):
        (choice,) = completion.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("It may snow.", "One moment.")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weather", '{"city": "Tromsø"}')] * 2, "tool_calls")


@pytest.mark.parametrize("text", ["So. " + JSON_CALL[:-20], JSON_CALL.replace("}}", "}") + " Done.", "<tool_call>3"])
def test_a_call_that_cannot_be_parsed_is_left_as_content(text):
    found = answer_from(tokenizer_with("qwen2_5"), text, "length", tools=TOOLS)
    assert (found.text, found.tool_calls, found.finish_reason) == (text, [], "length")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_cut_anywhere_is_no_call(name):
    tokenizer = tokenizer_with(name)
    tokens = tokenizer.encode(CALLS[name], add_special_tokens=False)
    for count in range(1, len(tokens)):
        text = tokenizer.decode(tokens[:count])
        found = answer_from(tokenizer, text, "length", tools=TOOLS)
        assert (found.tool_calls, found.finish_reason) == ([], "length") and found.text in (text, "")


def test_an_argument_gets_the_type_that_its_schema_refers_to():
    place = {"$ref": "#/$defs/Place"}
    for city in (place, {"anyOf": [place, {"type": "null"}]}):
        parameters = {"properties": {"city": city}, "$defs": {"Place": {"type": "object"}}}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
        found = answer_from(tokenizer_with("qwen3_5_nothink"), XML_CALL.replace("Tromsø", '{"zip": 1}'), tools=tools)
        assert json.loads(found.tool_calls[0].arguments) == {"city": {"zip": 1}}


def test_a_call_that_a_stop_string_cuts_is_no_call():
    tokenizer = tokenizer_with("qwen3_5_nothink")
    found = answer_from(tokenizer, XML_CALL, tools=TOOLS, stop=["</parameter>"])
    assert (found.text, found.tool_calls, found.finish_reason) == (XML_CALL.partition("</parameter>")[0], [], "stop")


@pytest.mark.parametrize("name", [*CALLS, "TRL's"])
def test_a_call_with_a_closing_tag_in_an_argument_is_whole_or_content(name):
    tokenizer = tokenizer_with(name if name in CALLS else "qwen3_5_nothink")
    if name not in CALLS:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(tokenizer)
    for tag in ("</tool_call>", "</function></tool_call>", "</parameter>", "</arg_value>", "<tool_call|>", "<|call|>"):
        for city in (f"a {tag} b", f"a{tag}"):
            text = CALLS.get(name, XML_CALL).replace("Tromsø", city)
            found = answer_from(tokenizer, f"So. {text}", tools=TOOLS)
            arguments = [json.loads(call.arguments) for call in found.tool_calls]
            assert (found.text, arguments) in (("So.", [{"city": city}]), (f"So. {text}", []))


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_what_a_published_template_writes_is_read_back_or_refused(name):
    tokenizer = tokenizer_with(name)

    def read_back(message, **body):
        template = ChatTemplate(tokenizer, has_tools=bool(body))
        written = template.render([user("Weather?"), message], body.get("tools", ()))
        prompt = prompt_for(tokenizer, **body).text
        return answer_from(tokenizer, written.removeprefix(prompt), **body) if written.startswith(prompt) else None

    answer = read_back(assistant("Cold.", reasoning_content="Hm."))
    assert answer is None or (answer.text.lstrip().startswith("Cold.") and answer.reasoning in ("Hm.", ""))
    try:
        called = read_back(calling("", reasoning_content="Hm."), tools=TOOLS)
    except (ApiError, TemplateRefusal):
        assert not name.startswith(("gptoss", "gemma4", "qwen3", "glm"))
    else:
        assert called is None or [call.arguments for call in called.tool_calls] == ['{"city": "Tromsø"}']


@pytest.fixture(scope="module")
def prompts():
    return {name: prompt_for(tokenizer_with(name), tools=TOOLS) for name in CALLS}


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.sampled_from(list(CALLS)), st.data())
def test_any_text_parses_and_a_text_with_no_call_is_kept(prompts, name, data):
    pieces = re.findall(r"<[^<>]*>|\w+|.", CALLS[name] * 2, re.DOTALL)
    for _ in range(data.draw(st.integers(0, 3))):
        place = data.draw(st.integers(0, len(pieces)))
        pieces[place : place + data.draw(st.integers(0, 4))] = data.draw(st.lists(st.sampled_from(PIECES), max_size=3))
    parser = prompts[name].new_parser(TOOLS)
    parts = [parser.add(piece, is_last=False) for piece in pieces] + [parser.add("", is_last=True)]
    calls = [call for part in parts for call in part.tool_calls]
    assert all(isinstance(json.loads(call.arguments), dict) for call in calls)
    if not calls and name != "gptoss":  # whose markers between messages are dropped
        assert "".join(part.content for part in parts) == "".join(pieces)


@pytest.mark.parametrize(
    ("name", "opening", "repeated", "closing"),
    [
        ("glm4moe", "<tool_call>f", "<arg_key>a</arg_key><arg_value>", "</tool_call>"),
        ("qwen3_5_nothink", "<tool_call><function=f>", "<parameter=a>", "</function></tool_call>"),
        ("qwen2_5", "<tool_call>", "[", "</tool_call>"),
        ("gemma4", "<|tool_call>call:f", "{a:", "<tool_call|>"),
        ("lfm2_2_5", "<|tool_call_start|>[f(a=", "[", "<|tool_call_end|>"),
    ],
)
def test_a_long_broken_call_is_content_without_delay(prompts, name, opening, repeated, closing):
    text, began = opening + repeated * 20_000 + closing, time.thread_time()
    assert prompts[name].new_parser(TOOLS).add(text, is_last=True).content == text
    assert time.thread_time() - began < 2


def test_calls_are_parsed_only_as_far_as_they_are_asked_for():
    tokenizer = tokenizer_with("qwen3")
    assert answer_from(tokenizer, JSON_CALL, tools=TOOLS, tool_choice="none").text == JSON_CALL
    assert len(answer_from(tokenizer, JSON_CALL * 2, stops_at_call=True, tools=TOOLS).tool_calls) == 1
    with pytest.raises(ApiError, match="does not know how this model writes tool calls"):
        prompt_for(tokenizer_with("olmo3_instruct"), tools=TOOLS)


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
